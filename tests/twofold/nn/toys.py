"""Models that need only torch. model-v1.pt pickles these classes, so their names must stay."""

import torch


class Stacks(torch.nn.Module):
    """Four experts, marked as transformers marks its own."""

    has_gate, has_bias, is_transposed = True, False, False

    def __init__(self):
        super().__init__()
        self.gate_up_proj = torch.nn.Parameter(torch.randn(4, 32, 32) / 6)
        self.down_proj = torch.nn.Parameter(torch.randn(4, 32, 16) / 4)

    def _apply_gate(self, x):
        gate, up = x.chunk(2, -1)
        return torch.nn.functional.silu(gate) * up

    def forward(self, x, ids, weights):
        y = torch.zeros_like(x)
        for expert, (up, down) in enumerate(zip(self.gate_up_proj, self.down_proj, strict=True)):
            share = torch.where(ids == expert, weights, 0).sum(1, keepdim=True)
            y += share * (self._apply_gate(x @ up.T) @ down.T)
        return y


class Mixture(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.experts = torch.nn.Linear(32, 32), Stacks()
        self.last = torch.nn.Linear(32, 16, bias=False)

    def forward(self, x):
        ids = torch.arange(2 * len(x), device=x.device).view(-1, 2) % 4
        return self.last(self.experts(self.first(x), ids, torch.full_like(x[:, :2], 0.5)))


def mixture():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Mixture().eval(), torch.randn(6, 32)
