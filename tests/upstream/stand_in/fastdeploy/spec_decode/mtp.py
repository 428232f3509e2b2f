class MTPProposer:
    def __init__(self, fd_config, main_model, local_rank, device_id, target_model_inputs):
        raise NotImplementedError("the tests give it a model and a sampler themselves")

    def _run_impl(self, hidden_states, metadata, shared):
        logits = self.model.compute_logits(hidden_states, forward_meta=None)
        return self.sampler(logits, metadata, 0, shared)
