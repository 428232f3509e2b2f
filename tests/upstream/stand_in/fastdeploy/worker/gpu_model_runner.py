class GPUModelRunner:
    def execute_model(self, hidden_states, metadata):
        logits = self.model.compute_logits(hidden_states)
        return self.sampler(logits, metadata)
