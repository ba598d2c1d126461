"""How an op gets its kernels. Defaults and overrides take one path, and fail in the same way."""

import contextlib
import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch

from twofold.common.device import DeviceInfo, get_sm_version
from twofold.common.kernel_base import Kernel, current_listing, listing_for

KernelMap = Mapping[str, type[Kernel]]
AnOp = TypeVar("AnOp", bound="Op")


@dataclass(frozen=True, eq=False)
class _Block:
    """The `use_kernels` blocks that we are inside, outermost first."""

    overrides: tuple[tuple[type["Op"], KernelMap], ...]
    twins: "WeakKeyDictionary[Op, Op]" = field(default_factory=WeakKeyDictionary)
    shared: dict[tuple[object, ...], Any] = field(default_factory=dict)

    def map_for(self, op_class: type["Op"]) -> dict[str, type[Kernel]]:
        maps = (kernel_map for target, kernel_map in self.overrides if issubclass(op_class, target))
        return {key: cls for kernel_map in maps for key, cls in kernel_map.items()}


_OUTSIDE = _Block(())
_block = ContextVar("twofold_use_kernels", default=_OUTSIDE)
_open_blocks: list[None] = []  # of all threads. Dynamo can guard on this, but not on a ContextVar.


class Op(ABC):
    """Checks its arguments, and hands them to a kernel.

    A subclass passes its static arguments to this constructor, which gives them to each kernel's.
    """

    tune = False
    _static: tuple[Any, ...] = ()

    def __init__(
        self, *static: Any, kernel_map: KernelMap | None = None, tune: bool = False
    ) -> None:
        self._static, self.tune = static, tune
        self.dispatch_kernel(kernel_map)

    @property
    @abstractmethod
    def default_kernel_map(self) -> KernelMap:
        """The class that suits the current device, for each role. A class attribute will do."""

    @classmethod
    def serves(cls, card: DeviceInfo) -> bool:
        """Whether its default kernels run on that card."""
        with listing_for(card):
            kernels = object.__new__(cls).default_kernel_map.values()
        return all(card.arch in (each.supported_archs or [card.arch]) for each in kernels)

    def dispatch_kernel(self, kernel_map: KernelMap | None = None) -> None:
        """Installs the default kernels, with those of `kernel_map` in their places."""
        self._install_kernel_map(kernel_map)

    @property
    def kernel_map(self) -> dict[str, type[Kernel]]:
        return {key: type(kernel) for key, kernel in self.kernels.items()}

    @property
    def kernels(self) -> dict[str, Kernel]:
        """An instance for each role. Inside `use_kernels`, those of that block."""
        if (block := _block.get()) is _OUTSIDE:
            return self._kernels
        if self not in block.twins:
            own = {key: type(kernel) for key, kernel in self._kernels.items()}
            twin = copy.copy(self)
            twin._install_kernel_map(own | block.map_for(type(self)), reuse=self._kernels)
            block.twins[self] = twin
        return block.twins[self]._kernels

    @property
    def kernel(self) -> Kernel:
        """The instance, of an op that has one role."""
        kernels = self.kernels
        if len(kernels) != 1:
            raise AttributeError(
                f"{type(self).__name__} has the roles {list(kernels)}: use .kernels"
            )
        return next(iter(kernels.values()))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        vars(self).pop("_identity", None)  # Its recorded calls have the old value built in.

    @functools.cached_property
    def _identity(self) -> object:
        """Equal for ops that can share recordings. Users' classes and tuned kernels hold state."""
        classes = [type(self), *map(type, self._kernels.values())]
        if self.tune or not all(cls.__module__.startswith("twofold.") for cls in classes):
            return object()
        return repr((classes, {name: x for name, x in vars(self).items() if name[0] != "_"}))

    def _install_kernel_map(
        self, kernel_map: KernelMap | None, reuse: Mapping[str, Kernel] | None = None
    ) -> None:
        kernels = {}
        for key, cls in _resolve(self, kernel_map).items():
            old = (reuse or {}).get(key)
            make: Callable[..., Kernel] = cls
            kernels[key] = old if type(old) is cls else make(*self._static, tune=self.tune)
        self._kernels = kernels


def target_arch() -> int | None:
    """That of the card whose programs are being listed, or else of the current GPU, if any."""
    return listing.card.arch if (listing := current_listing()) else get_sm_version()


def _resolve(op: Op, kernel_map: KernelMap | None) -> dict[str, type[Kernel]]:
    if not isinstance(kernel_map, Mapping | None):
        raise TypeError(
            f"kernel_map must be a dict from role to Kernel subclass; got {kernel_map!r}"
        )
    resolved = dict(op.default_kernel_map)
    for key in kernel_map or {}:
        if key not in resolved:
            raise ValueError(
                f"{type(op).__name__} has no kernel {key!r}; its keys are {list(resolved)}"
            )
    resolved |= kernel_map or {}
    arch = target_arch()
    for key, cls in resolved.items():
        if not (isinstance(cls, type) and issubclass(cls, Kernel)):
            raise TypeError(f"the kernel for {key!r} must be a subclass of Kernel; got {cls!r}")
        if arch is not None:
            cls.require_arch(arch)
    return resolved


def scope_of(op: Op | None) -> object:
    """What decides the kernels that a call reaches. None stands for the shared op."""
    block = _block.get()
    if op is None:
        return block
    return op._identity if block is _OUTSIDE else (op, op._identity, block)


def shared_op(op_class: type[AnOp], x: object) -> AnOp:
    """The op behind a plain function, built on first use for the device of `x`."""
    block = _block.get()
    device = x.device.index if isinstance(x, torch.Tensor) and x.is_cuda else -1
    key = op_class, device, (listing := current_listing()) and listing.card
    op: AnOp | None = block.shared.get(key)
    if op is None:
        with torch.cuda.device(device):
            op = block.shared[key] = op_class(kernel_map=block.map_for(op_class))
    return op


def is_replaced(*op_classes: type[Op]) -> bool:
    """Whether `use_kernels` may be overriding one of these ops, which must then not be fused."""
    if not _open_blocks:
        return False
    return torch.compiler.is_compiling() or any(map(_block.get().map_for, op_classes))


@contextlib.contextmanager
def use_kernels(op_class: type[Op], kernel_map: KernelMap) -> Iterator[None]:
    """Overrides an op's kernels wherever this thread or task uses it inside the block."""
    if not (isinstance(op_class, type) and issubclass(op_class, Op)):
        raise TypeError(f"use_kernels takes a subclass of Op, such as ScaledMmOp; got {op_class!r}")
    # Defaults that depend on an op's static arguments can be checked only when it is used.
    with contextlib.suppress(AttributeError):
        _resolve(object.__new__(op_class), kernel_map)
    token = _block.set(_Block((*_block.get().overrides, (op_class, dict(kernel_map)))))
    _open_blocks.append(None)
    try:
        yield
    finally:
        _open_blocks.pop()
        _block.reset(token)
