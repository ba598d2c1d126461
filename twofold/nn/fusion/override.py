"""How a fused pass takes a module's `forward` over, and still runs parts of the module's code."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from twofold.nn.analysis.guards import Guard, check_guards
from twofold.ops.fused import end_to_end

Tensor = torch.Tensor
Modes = Mapping[bool, Sequence[Guard]]  # for each value of `training` for which a probe held

NAME = "twofold_fused"  # of the child


class Override(torch.nn.Module):
    """A fused pass, as the last child of its owner. It holds no tensors."""

    def __init__(self, owner: torch.nn.Module, modes: Modes) -> None:
        super().__init__()
        self.owner = weakref.ref(owner)  # A cycle would keep a deleted model on the GPU.
        self.training = owner.training
        self.guards = [tuple(modes[x]) if x in modes else None for x in (False, True)]
        self.skipped = tuple(dict.fromkeys(x.name for x in modes[False] if x.skipped))

    def overrides(self) -> dict[str, Callable[..., Any]]:
        """Our methods, by the names of the owner's that they replace."""
        return {"forward": self.forward, "__getstate__": self.state_of_owner}

    def install(self) -> None:
        owner: Any = self.owner()
        owner.add_module(NAME, self)
        self.take_over()

    def take_over(self) -> None:
        vars(self.owner()).update(self.overrides())

    def state_of_owner(self) -> dict[str, Any]:
        """Without our methods, through which a shallow copy would run the original.

        A deep copy has a child of its own, which takes over again.
        """
        owner: Any = self.owner()
        ours = self.overrides()
        kind: Any = type(owner)
        state = kind.__getstate__(owner)
        return {name: x for name, x in state.items() if name not in ours or x != ours[name]}

    def applies(self, owner: Any, x: object) -> bool:
        """Whether the fused pass computes what the owner's own forward would for this input."""
        guards = self.guards[1 if owner.training else 0]
        return isinstance(x, Tensor) and guards is not None and check_guards(guards, owner)

    def _settle(self) -> None:
        """Runs whenever torch may have replaced the owner's tensors."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._settle()
        return self

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self._settle()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"owner": self.owner(), "static": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, owner=weakref.ref(state["owner"]))
        if "premises" in state:  # as 0.1.0 pickled them
            self.guards = vars(self).pop("premises")
        self.take_over()
        self._settle()

    def extra_repr(self) -> str:
        return ", ".join(self.skipped)


def remove_override(module: torch.nn.Module) -> None:
    fused = module._modules.get(NAME)
    if not isinstance(fused, Override):
        return
    ours = fused.overrides()
    if "forward" not in ours or vars(module).get("forward") in (ours["forward"], None):
        # A new dict, as a shallow copy of the module shares the old one.
        module._modules = {name: x for name, x in module._modules.items() if name != NAME}
        for name in ours:
            vars(module).pop(name, None)


class Result:
    """Stands for a layer that has run already on that input."""

    def __init__(self, layer: Any, given: Any, value: Tensor) -> None:
        self._layer, self._given, self._value = layer, given, value

    def __call__(self, x: Tensor) -> Any:
        return self._value if x is self._given else self._layer(x)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


class Overlay:
    """A module as its forward sees it, with some children replaced, for this call only.

    The forward may hand it to a user's attention function, which must find the module in it.
    """

    _module: Any = None  # torch's compiler inspects an instance that has no attributes.
    _children: Mapping[str, Any] = {}

    def __init__(self, module: torch.nn.Module, children: dict[str, Any]) -> None:
        object.__setattr__(self, "_module", module)
        object.__setattr__(self, "_children", children)

    def __getattr__(self, name: str) -> Any:
        return self._children[name] if name in self._children else getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(other == self._module)

    def __hash__(self) -> int:
        return hash(self._module)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return Overlay if self._module is None else type(self._module)


def place_end_to_end(parts: Sequence[Tensor]) -> None:
    """Moves the tensors into one buffer. Each stays the same object, and none is held twice."""
    if end_to_end(parts):
        return
    with torch.inference_mode(parts[0].is_inference()), torch.no_grad():
        views = torch.cat(list(parts)).split([len(x) for x in parts])
        for x, view in zip(parts, views, strict=True):
            x.data = view
