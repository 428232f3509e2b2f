class GPUModelRunner:
    def __init__(self, fd_config, device, device_id, rank, local_rank):
        raise NotImplementedError("the tests give it a model and a sampler themselves")

    def execute_model(self, model_forward_batch, num_running_requests):
        """Under upstream's names, it takes the hidden states and the sampling metadata."""
        logits = self.model.compute_logits(model_forward_batch)
        return self.sampler(logits, num_running_requests)
