"""What plain torch needs to match our two lines, for the benchmarks of a whole step."""

import torch


class MasterAdamW:
    """Autograd adds each bf16 gradient to an fp32 `.grad`, and frees it at once."""

    def __init__(self, weights, **options):
        self.weights, self.masters = weights, [weight.detach().float() for weight in weights]
        self.inner = torch.optim.AdamW(self.masters, **options, fused=True)
        for weight in weights:
            weight.grad_dtype = torch.float32

    def step(self, max_norm):
        for weight, master in zip(self.weights, self.masters, strict=True):
            master.grad, weight.grad = weight.grad, None
        torch.nn.utils.clip_grad_norm_(self.masters, max_norm, foreach=True)
        self.inner.step()
        self.inner.zero_grad()
        with torch.no_grad():
            torch._foreach_copy_(self.weights, self.masters)
