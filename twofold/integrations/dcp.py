"""Lets `torch.distributed.checkpoint` restore static scales into a freshly converted model.

It reads only the keys that the given state has, and a dynamic layer's has no `input_scale`. So its
planner is extended, to add that key wherever the checkpoint has it.
"""

from collections.abc import Container, MutableMapping
from typing import Any

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

from twofold.integrations.patches import extends
from twofold.nn.layer import FORMAT, add_input_scale


@extends(DefaultLoadPlanner, "set_up_planner")
def _with_static_scales(
    original: Any, planner: Any, state_dict: Any, metadata: Any = None, is_coordinator: bool = False
) -> None:
    # The first call gives tensors on "meta" a device, which the scales then share.
    original(planner, state_dict, metadata, is_coordinator)
    stored = {} if metadata is None else metadata.state_dict_metadata
    if any(key.endswith("input_scale") for key in stored):
        _add_scales(state_dict, "", stored)
        original(planner, state_dict, metadata, is_coordinator)


def _add_scales(state: Any, path: str, stored: Container[str]) -> None:
    """`stored` has the checkpoint's keys, in which dots join the keys of nested states."""
    for key, value in list(
        state.items() if isinstance(state, MutableMapping) else enumerate(state)
    ):
        if isinstance(value, MutableMapping | list):
            _add_scales(value, f"{path}{key}.", stored)
        elif isinstance(key, str) and key.endswith(FORMAT):
            prefix = key.removesuffix(FORMAT)
            dynamic = f"{prefix}weight_scale" in state and f"{prefix}input_scale" not in state
            if dynamic and f"{path}{prefix}input_scale" in stored:
                add_input_scale(state, prefix)
