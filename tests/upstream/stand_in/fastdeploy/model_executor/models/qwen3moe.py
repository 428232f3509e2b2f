import paddle


class Qwen3MoeForCausalLM(paddle.nn.Layer):
    def __init__(self, fd_config=None):
        super().__init__()

    def compute_logits(self, hidden_states, forward_meta=None):
        logits = self.lm_head(hidden_states)
        logits = logits.astype(paddle.float32)
        logits[:, self.ori_vocab_size :] = -float("inf")
        return logits
