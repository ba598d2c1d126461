"""The classes of converted modules: each is its float class with another `forward`.

A module changes its class and nothing else. So its parameters, keys and hooks stay, and code that
looks for a `torch.nn.Linear`, as peft and initialisers do, still finds one.
"""

import functools
from typing import Any, ClassVar

import torch

from twofold.nn.transforms import refuse_transforms
from twofold.training.experts import batched_experts, experts, served_experts
from twofold.training.linear import linear
from twofold.training.operands import Options, result_dtype

Tensor = torch.Tensor


class Fp8Module(torch.nn.Module):
    float_class: ClassVar[type[torch.nn.Module]]
    mixin: ClassVar[type["Fp8Module"]]
    recipe: str
    batch_invariant: bool
    transposed_weights: bool

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), f"recipe={self.recipe!r}")))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle cannot find a class that was made at run time by its name."""
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        return _new_module, (self.mixin, self.float_class), state

    def _options(self, x: Tensor) -> Options:
        if not isinstance(x, Tensor):
            raise TypeError(f"the input must be a tensor; got {type(x).__name__}")
        refuse_transforms(input=x)
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise RuntimeError(
                "torch.jit.trace cannot record a layer from twofold.convert_for_training: use "
                "torch.compile, or call twofold.convert first"
            )
        return Options(self.recipe, self.transposed_weights, result_dtype(x), self.batch_invariant)


class Fp8Linear(Fp8Module):
    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, self._options(input))


class Fp8Experts(Fp8Module):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        run = served_experts if self.batch_invariant else experts
        return run(self, hidden_states, top_k_index, top_k_weights, self._options(hidden_states))


class Fp8BatchedExperts(Fp8Module):
    """Llama-4's experts, which each take an equal run of the rows."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return batched_experts(self, hidden_states, self._options(hidden_states))


# For each method that does a float layer's arithmetic, the mixin that replaces it. Integrations add
# their own.
LINEAR_MIXINS: dict[Any, type[Fp8Linear]] = {torch.nn.Linear.forward: Fp8Linear}


def linear_mixin(kind: type) -> type[Fp8Linear] | None:
    """That for a subclass of `torch.nn.Linear`, if the subclass keeps its base's arithmetic."""
    found = (
        x for method, x in LINEAR_MIXINS.items() if getattr(kind, method.__name__, 0) is method
    )
    return next(found, None)


@functools.cache
def fp8_class(mixin: type[Fp8Module], float_class: type[torch.nn.Module]) -> Any:
    members = {"float_class": float_class, "mixin": mixin, "__module__": __name__}
    return type(f"Fp8{float_class.__name__}", (mixin, float_class), members)


def _new_module(mixin: Any, float_class: Any) -> Any:
    """Pickled models name this function, so it keeps its name and place."""
    return object.__new__(fp8_class(mixin, float_class))
