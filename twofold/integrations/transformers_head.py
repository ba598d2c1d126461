"""Gives a causal language model of transformers its training loss from `linear_cross_entropy`.

The model's own `forward` runs, but its head returns `LazyLogits`, and its loss function takes those
as they are. Whatever else the code does with them makes them real, so no result can change.
"""

import functools
import inspect
import itertools
import math
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers.loss.loss_utils import ForCausalLMLoss

from twofold.common.device import HOPPER, get_sm_version
from twofold.integrations.patches import extends
from twofold.nn.analysis.guards import Mismatch, has_backward_hooks, is_plain
from twofold.nn.analysis.twins import on_meta
from twofold.nn.convert.swapping import float_class
from twofold.nn.fusion.override import NAME, Overlay, Override, Result
from twofold.nn.linear import is_placeholder
from twofold.ops.checks import version_of
from twofold.precompile.programs import Rehearsal, rehearse, train_step
from twofold.training.cross_entropy import linear_cross_entropy
from twofold.training.operands import result_dtype

Tensor = torch.Tensor

_REHEARSED_TOKENS = 2, *(2**n for n in range(8, 17))  # Each may cut the vocabulary in another way.
_OPERATORS = "getitem setitem len iter neg add radd sub rsub pow matmul lt le gt ge eq ne"

_patched: weakref.WeakSet[type] = weakref.WeakSet()


def fuse_head(model: Any, name: str) -> None:
    """Fuses the model's child of that name with its loss, or raises `Mismatch`."""
    code = getattr(inspect.unwrap(type(model).forward), "__code__", None)
    if code is None or not {name, "loss_function"} <= set(code.co_names):
        raise Mismatch("the model's forward does not pass its result to self.loss_function")
    if "forward" in vars(model):
        raise Mismatch("the model's forward has been replaced: fuse before accelerate prepares it")
    if (get_sm_version() or HOPPER) != HOPPER:
        raise Mismatch("linear_cross_entropy runs only on Hopper")
    if why := _obstacle(model, model._modules[name]):
        raise Mismatch(why)
    FusedHead(model, name).install()


def _obstacle(model: Any, head: Any) -> str | None:
    if float_class(head) is not torch.nn.Linear or head.bias is not None:
        return "it is not a float nn.Linear with no bias and no adapter"
    if not is_plain(head) or has_backward_hooks(head):
        return "it has a hook, which would be skipped"
    if model.loss_function is not ForCausalLMLoss:
        return "the model's loss is not transformers' ForCausalLMLoss"
    return None


class FusedHead(Override):
    """Marks a model. Its class is patched, as accelerate and peft need `forward` to be a method."""

    def __init__(self, owner: torch.nn.Module, name: str) -> None:
        super().__init__(owner, {False: ()})
        self.skipped = (name,)

    def overrides(self) -> dict[str, Callable[..., Any]]:
        return {}

    def take_over(self) -> None:
        kind = next(x for x in type(self.owner()).__mro__ if "forward" in vars(x))
        if kind not in _patched:
            _patched.add(kind)
            extends(kind, "forward")(_forward)


@rehearse.register
def _(fused: FusedHead, calls: Rehearsal) -> None:
    model: Any = fused.owner()
    weight = on_meta(model._modules[fused.skipped[0]]).weight
    softcap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    loss = functools.partial(linear_cross_entropy, softcap=softcap)
    for dtype, tokens in itertools.product({calls.dtype, weight.dtype}, _REHEARSED_TOKENS):
        x = calls.empty(tokens, weight.shape[1], dtype=dtype).requires_grad_()
        train_step(loss, x, weight, calls.empty(tokens, dtype=torch.int64))


def _forward(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    fused = model._modules.get(NAME)
    if isinstance(fused, FusedHead) and model.training and kwargs.get("labels") is not None:
        head = model._modules[name := fused.skipped[0]]
        if not _obstacle(model, head) and type(head.weight) in (Tensor, torch.nn.Parameter):
            model = Overlay(model, {name: _LazyHead(head), "loss_function": _loss})
    return original(model, *args, **kwargs)


class _LazyHead(Result):
    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __call__(self, x: Tensor) -> Any:
        return LazyLogits(_Product(x, self._layer), ())


class _Product:
    """The head and its input, and whether the weight is still that of this forward pass."""

    def __init__(self, x: Tensor, head: Any) -> None:
        self.x, self.weight, self.dtype = x, head.weight, result_dtype(x)
        self.with_gradients = torch.is_grad_enabled()
        self.has_loss = self.is_past = False  # whether its loss has been taken, and differentiated
        self.version = None if torch.compiler.is_compiling() else version_of(head.weight)

    def compute(self) -> Tensor:
        if not torch.compiler.is_compiling() and (
            self.is_past
            or self.version not in (None, version_of(self.weight))
            or is_placeholder(self.weight)
        ):
            raise RuntimeError(
                "twofold.fuse computes a training step's logits only when they are read, but the "
                "head's weight may have been updated or resharded since: read them before the "
                "backward pass, or call twofold.fuse(model, head=False)"
            )
        with torch.set_grad_enabled(self.with_gradients):
            return functional.linear(self.x.to(self.dtype), self.weight.to(self.dtype))


class LazyLogits:
    """Stands for a tensor of logits, which is computed in floats if anything reads it.

    It is no `Tensor`, or accelerate would read every step's in order to widen it.

    Args:
        steps: What has been done to the product so far, as names of tensors' methods and arguments.
    """

    def __init__(self, product: _Product, steps: tuple[tuple[Any, ...], ...]) -> None:
        self._product, self._steps = product, steps
        self._value: Tensor | None = None

    def tensor(self) -> Tensor:
        if self._value is None:
            value = self._product.compute()
            with torch.set_grad_enabled(self._product.with_gradients):
                for name, *args in self._steps:
                    value = getattr(value, name)(*args)
            self._value = value
        return self._value

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._product.x.shape[:-1], self._product.weight.shape[0]))

    def _then(self, name: str, *args: Any) -> Any:
        """Until the loss is taken, widening, scaling and soft-capping stay lazy."""
        is_open = self._value is None and not self._product.has_loss
        if is_open and all(isinstance(x, int | float) and x > 0 for x in args):
            return LazyLogits(self._product, (*self._steps, (name, *args)))
        return getattr(self.tensor(), name)(*_real(args))

    def __mul__(self, factor: Any) -> Any:
        return self._then("mul", factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self._then("div", divisor)

    def tanh(self) -> Any:
        return self._then("tanh")

    def float(self) -> Any:
        return self._then("float")

    def contiguous(self) -> Any:
        return self._then("contiguous")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Such as what pickle and dataclasses look for.
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    def __repr__(self) -> str:
        return f"LazyLogits(shape={tuple(self.shape)})"

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tanh and not kwargs:
            return args[0].tanh()
        return func(*_real(args), **_real(kwargs or {}))


def _real(values: Any) -> Any:
    return tree_map_only(LazyLogits, LazyLogits.tensor, values)


def _delegate(name: str) -> None:
    """Python looks operators up on the class, past `__getattr__`."""
    setattr(LazyLogits, name, lambda self, *args: getattr(self.tensor(), name)(*_real(args)))


for _name in _OPERATORS.split():
    _delegate(f"__{_name}__")


def _scale_and_cap(logits: LazyLogits) -> tuple[float, float | None] | None:
    """The factor of x and the `softcap` that amount to the steps so far, if any do."""
    factors = [1.0]  # before the tanh, and after it
    for name, *args in logits._steps:
        if name == "tanh":
            factors.append(1.0)
        elif args:
            factors[-1] *= args[0] if name == "mul" else 1 / args[0]
    if len(factors) > 2:
        return None
    return math.prod(factors), factors[1] if len(factors) == 2 else None


def _loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """As `ForCausalLMLoss`."""
    is_lazy = isinstance(logits, LazyLogits) and logits._value is None
    form = _scale_and_cap(logits) if is_lazy and logits.shape[-1] == vocab_size else None
    if form is None:
        if not torch.compiler.is_compiling():
            warnings.warn(
                "the model's own code changes or reads its logits before the loss, so its head "
                "runs in floats: twofold.fuse(model, head=False) does the same with no warning",
                stacklevel=2,
            )
        rest = num_items_in_batch, ignore_index, shift_labels
        return ForCausalLMLoss(logits, labels, vocab_size, *rest, **kwargs)
    (scale, softcap), product = form, logits._product
    product.has_loss = True
    if shift_labels is None:
        shift_labels = functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    x = product.x.flatten(0, -2)
    loss = linear_cross_entropy(
        x if math.isclose(scale, 1) else x * scale,
        product.weight,
        shift_labels.flatten().to(x.device),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
        softcap=softcap,
    )
    if loss.requires_grad and not torch.compiler.is_compiling():
        # Not every optimiser's write shows in the weight's version. The graph must not hold x.
        loss.register_hook(functools.partial(_mark_past, weakref.ref(product)))
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def _mark_past(reference: Any, _: Tensor) -> None:
    if (product := reference()) is not None:
        product.is_past = True
