"""The set `train`: forward and backward with every cast, in bf16, on torchao's FP8 and on ours.

Contenders run under torch.compile, but for those named "eager". torchao and the experts, which are
transformers', take part where those packages are installed.
"""

import copy
import importlib
import importlib.util
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from twofold.benchmark import layers
from twofold.benchmark.report import Row, weight_bytes
from twofold.common import reference
from twofold.training import convert_for_training

_LIMIT = 0.15  # of the error in the worst result. In an MLP, a gradient passes three FP8 GEMMs.
_EXPERTS, _TOP_K = 32, 4

Change = Callable[[nn.Module], object]


class Mlp(nn.Module):
    """Llama's, with its norm and residual."""

    def __init__(self, tokens: int, inner: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(hidden)
        self.gate, self.up = (nn.Linear(hidden, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, hidden, bias=False)

    def forward(self, x: torch.Tensor) -> Any:
        h = self.norm(x)
        return x + self.down(nn.functional.silu(self.gate(h)) * self.up(h))


class Routed(nn.Module):
    """Qwen3's experts with a fixed routing. In bf16 they run on `torch._grouped_mm`."""

    def __init__(self, tokens: int, inner: int, hidden: int) -> None:
        super().__init__()
        qwen = importlib.import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")
        config = qwen.Qwen3MoeConfig(
            hidden_size=hidden, moe_intermediate_size=inner, num_experts=_EXPERTS
        )
        config._experts_implementation = "grouped_mm"
        self.experts = qwen.Qwen3MoeExperts(config)
        for weight in self.parameters():
            nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
        logits, self.ids = torch.randn(tokens, _EXPERTS).topk(_TOP_K)
        self.shares = logits.softmax(-1).bfloat16()

    def forward(self, x: torch.Tensor) -> Any:
        return self.experts(x, self.ids, self.shares)


def _linear(tokens: int, n: int, k: int) -> nn.Module:
    return nn.Sequential(nn.Linear(k, n, bias=False))


class Case(NamedTuple):
    make: Callable[[int, int, int], nn.Module]
    sizes: tuple[int, int, int]  # tokens, N and K
    gemms: int  # of that size, in the forward pass


CASES = {
    "linear 8192x4096x4096": Case(_linear, (8192, 4096, 4096), 1),
    "linear 16384x8192x8192": Case(_linear, (16384, 8192, 8192), 1),
    "mlp 8192x14336x4096": Case(Mlp, (8192, 14336, 4096), 3),
}
if importlib.util.find_spec("transformers"):
    CASES["experts 8192x2048x7168"] = Case(Routed, (8192, 2048, 7168), 3 * _TOP_K)


def _on_torchao(model: nn.Module, recipe: str) -> None:
    if recipe != "block":
        float8 = importlib.import_module("torchao.float8")
        config = float8.Float8LinearConfig.from_recipe_name(f"{recipe}wise")
        float8.convert_to_float8_training(model, config=config)
        return
    blockwise = importlib.import_module("torchao.prototype.blockwise_fp8_training.linear")
    for name, child in model.named_children():
        if isinstance(child, nn.Linear):
            setattr(model, name, blockwise.Float8BlockwiseLinear.from_float(child))


def contenders(recipes: Collection[str], with_torchao: bool) -> dict[str, Change]:
    """What each does to a copy of the bf16 model."""
    field: dict[str, Change] = {"bf16": lambda model: None}
    for recipe in recipes:
        if with_torchao:
            field[f"torchao {recipe}"] = partial(_on_torchao, recipe=recipe)
        for name in (f"twofold {recipe}", f"twofold {recipe} eager"):
            field[name] = partial(convert_for_training, recipe=recipe)
    return field


def race(case: str, settings: layers.Settings) -> list[Row]:
    make, (tokens, n, k), gemms = CASES[case]
    with torch.random.fork_rng(), torch.device("cuda"):
        torch.manual_seed(0)
        source = make(tokens, n, k).bfloat16()
        x = torch.randn(tokens, k, dtype=torch.bfloat16, requires_grad=True)
        dy = torch.randn_like(source(x))

    def step(forward: Any) -> tuple[torch.Tensor, ...]:
        with torch.enable_grad():
            y = forward(x)
            return y.detach(), *torch.autograd.grad(y, [x, *forward.parameters()], dy)

    expected = step(source)
    shared = {id(parameter): parameter for parameter in source.parameters()}
    torch.compiler.reset()  # Every contender compiles one function again, and Dynamo limits that.

    def prepare(name: str, change: Change) -> layers.Ready:
        change(model := copy.deepcopy(source, dict(shared)))
        call = partial(step, model if "eager" in name else torch.compile(model, dynamic=False))
        errors = torch.tensor([*map(_error, call(), expected)])
        return layers.Ready([call], float(errors.max()), weight_bytes(model))

    with_torchao = make is not Routed and importlib.util.find_spec("torchao") is not None
    changes = contenders(settings.recipes, with_torchao)
    field = {name: partial(prepare, name, change) for name, change in changes.items()}
    flops = 3 * gemms * 2 * tokens * n * k
    return layers.race(case, field, settings, tokens=tokens, max_error=_LIMIT, flops=flops)


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Over every seventh element, as a stack of experts would take gigabytes in float64."""
    return reference.relative_error(found.flatten()[::7], expected.flatten()[::7].double())
