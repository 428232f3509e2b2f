class MTPProposer:
    def _run_impl(self, hidden_states, metadata, shared):
        logits = self.model.compute_logits(hidden_states, forward_meta=None)
        return self.sampler(logits, metadata, 0, shared)
