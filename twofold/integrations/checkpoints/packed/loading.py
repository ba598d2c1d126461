"""Loading packed weights into a model that transformers is loading. It never sees them itself."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from transformers.core_model_loading import WeightConverter

from twofold.common.dtypes import E4M3
from twofold.common.packing.base import UNIT_ROWS
from twofold.common.packing.weight import PackedWeight, pack
from twofold.integrations.checkpoints.converters import moved_rows
from twofold.integrations.checkpoints.matching import require_shape, sources_of
from twofold.integrations.checkpoints.packed.reading import COMPANIONS, Codes, Matrix

Tensor = torch.Tensor


class Source(NamedTuple):
    """The matrices on disk that make up one parameter."""

    parts: list[Matrix]
    shape: tuple[int, ...]  # (..., N, K)
    # (..., N): each row's place among those of all parts. None if the one part is the parameter.
    rows: Tensor | None = None

    @property
    def key(self) -> str:
        return self.parts[0].key

    def load(self, device: torch.device | str) -> PackedWeight:
        return self._packed(self._codes(device))

    def dequantized(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """For a module that stays float, and so may have any count of rows."""
        n = self.shape[-2]
        padding = 0, 0, 0, -n % UNIT_ROWS
        codes = (x if x is None else functional.pad(x, padding) for x in self._codes(device))
        return self._packed(Codes._make(codes)).dequantize(dtype)[..., :n, :].contiguous()

    def _codes(self, device: torch.device | str) -> Codes:
        """A part at a time, so that only the parameter's own codes are held whole."""
        if self.rows is None:
            return self.parts[0].read(device)
        like = self.parts[0].read("meta")
        whole = [
            x if x is None else x.new_empty((*self.rows.shape, x.shape[-1]), device=device)
            for x in like
        ]
        if torch.device(device).type == "meta":
            return Codes._make(whole)
        numbers, places = self.rows.flatten().sort()
        start = 0
        for part in self.parts:
            codes = part.read(device)
            stop = start + codes.data.shape[:-1].numel()
            taken = slice(*torch.searchsorted(numbers, torch.tensor([start, stop])).tolist())
            for target, x in zip(whole, codes, strict=True):
                if target is not None and x is not None:
                    target.flatten(0, -2)[places[taken]] = x.flatten(0, -2)[numbers[taken] - start]
            start = stop
        return Codes._make(whole)

    def _packed(self, codes: Codes) -> PackedWeight:
        (data, scale, zero_point), packing = codes, self.parts[0].packing
        if zero_point is not None and not (
            packing.zero_points if zero_point.is_meta else zero_point.any()
        ):
            zero_point = None
        data = data.view(E4M3) if packing.format == "mxfp8" else data
        try:
            return pack(data, scale, packing.format, zero_point=zero_point)
        except ValueError as error:
            raise ValueError(f"{self.key} cannot be loaded: {error}") from None


def match(
    model: Any, matrices: Mapping[str, Matrix], transforms: Sequence[Any]
) -> dict[str, Source]:
    """An entry for each parameter that is stored packed. Checks all but the values."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    owners = {pattern: each for each in converters for pattern in each.source_patterns}
    found = {}
    for target, runs in sources_of(model, matrices, transforms).items():
        keys = list(itertools.chain(*runs.values()))
        parts = [matrices[key] for key in keys]
        shapes = dict(zip(keys, _shapes(parts), strict=True))
        if None not in runs:
            by_pattern = {pattern: {x: shapes[x] for x in run} for pattern, run in runs.items()}
            moved = moved_rows(owners[next(iter(runs))], target, by_pattern, model)
            for name, rows in moved.items():
                found[name] = Source(parts, (*rows.shape, shapes[keys[0]][-1]), rows)
        elif len(keys) > 1:
            raise ValueError(
                f"the checkpoint holds two versions of {target}, as {parts[0].key} and "
                f"{parts[1].key}: take out the one that is out of date"
            )
        else:
            found[target] = Source(parts, shapes[keys[0]])
    for target, source in found.items():
        if target not in parameters or target in model.all_tied_weights_keys.values():
            raise ValueError(f"{source.key} is packed, but {target} is a buffer, or is tied")
        require_shape(model, target, parameters[target], source, "packed")
    return found


def _shapes(parts: Sequence[Matrix]) -> list[tuple[int, ...]]:
    """In elements, of parts that must be alike."""
    shapes, kinds = [], set()
    for part in parts:
        data, scale, _ = part.read("meta")
        k = data.shape[-1] * (1 if part.packing.format == "mxfp8" else 2)
        shapes.append((*data.shape[:-1], k))
        kinds.add((part.packing.format, k, scale.shape[-1], scale.dtype))
        if len(kinds) > 1:
            raise ValueError(
                f"{part.key} and {parts[0].key} go into one layer, but differ in shape, type or "
                "scheme"
            )
    return shapes


def hide(model: Any, target: str, source: Source, stays_float: bool) -> None:
    """Makes the parameter a buffer of its final size, which transformers places but never fills."""
    path, _, name = target.rpartition(".")
    module = model.get_submodule(path)
    stand_in = module._parameters.pop(name).detach()
    if not stays_float:
        size = source.load("meta").nbytes // stand_in.element_size()
        stand_in = stand_in.new_empty(1, size)
    module.register_buffer(name, stand_in, persistent=False)
    module._is_hf_initialized = True
    ignored = COMPANIONS, re.escape(target.removeprefix(f"{model.base_model_prefix}.")) + "$"
    model._keys_to_ignore_on_load_unexpected = {*model._keys_to_ignore_on_load_unexpected, *ignored}


def reveal(model: Any, target: str, parameter: Tensor) -> torch.device:
    """Undoes `hide`, and returns the device that transformers chose."""
    path, _, name = target.rpartition(".")
    module = model.get_submodule(path)
    device: torch.device = getattr(module, name).device
    delattr(module, name)
    module.register_parameter(name, parameter)
    return device
