"""`pack`, and the weight that it returns. Plain PyTorch, on any device."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from twofold.common.arith import ceil_div
from twofold.common.dtypes import E4M3, E8M0, FLOATS, require_tensor
from twofold.common.packing.base import MMA_K, UNIT_K, UNIT_ROWS, PackedFormat, Scales
from twofold.common.packing.int4 import GROUPS, ZERO_POINTS, Int4
from twofold.common.packing.mx import NAN_SCALE, Mxfp4, Mxfp8, WideMxfp4

_INT4 = (Int4(E4M3, "row", *x) for x in itertools.product(GROUPS, FLOATS, (False, True)))
LAYOUTS: dict[str, PackedFormat] = {x.name: x for x in (Mxfp4(), WideMxfp4(), Mxfp8(), *_INT4)}
_DATA_DTYPES = {
    "mxfp4": (torch.uint8, torch.float4_e2m1fn_x2),
    "int4": (torch.uint8,),
    "mxfp8": (E4M3,),
}
FORMATS = tuple(_DATA_DTYPES)

_CHUNK = 1 << 24  # elements that are rearranged at once, which bounds the memory needed
_QUAD = 4  # lanes that share a row of an MMA


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A weight (N, K) or (E, N, K) as `pack` returns it, or that weight's transpose.

    Its tensors are in an order of our own. Weights with one `layout` and K may be cut and joined
    along E, and along N in steps of 8, by doing so to both tensors.
    """

    data: torch.Tensor  # uint8 (..., N / 8, bytes): codes and group scales
    scale: torch.Tensor  # fp32 (..., N, 1)
    layout: str  # one of LAYOUTS
    k: int
    transposed: bool = False  # Both tensors then are too.

    @property
    def format(self) -> str:
        return LAYOUTS[self.layout].family

    @property
    def shape(self) -> torch.Size:
        *experts, rows, columns = self.scale.shape
        return torch.Size((*experts, *((self.k, columns) if self.transposed else (rows, self.k))))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scale.nbytes

    @property
    def mT(self) -> "PackedWeight":
        return PackedWeight(self.data.mT, self.scale.mT, self.layout, self.k, not self.transposed)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "PackedWeight":
        if isinstance(device, torch.dtype):
            raise TypeError(f"a packed weight moves to a device; for {device}, use dequantize()")
        data, scale = (x.to(device, non_blocking=non_blocking) for x in (self.data, self.scale))
        return PackedWeight(data, scale, self.layout, self.k, self.transposed)

    def unpack(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """The data, scale and zero point that `pack` was given. E8M0 scales come as uint8."""
        if self.transposed:
            return self.mT.unpack()
        form, (*lead, k) = LAYOUTS[self.layout], self.shape
        shape = *lead, k // form.group
        data = self.data.new_empty((*lead, form.bytes(k)))
        scale = self.data.new_empty(shape, dtype=form.side_dtypes[0])
        zero_point = self.data.new_empty(shape, dtype=torch.int8) if form.side_dtypes[1:] else None
        for rows, codes, scales in self._pieces():
            data[rows], scale[rows] = _to_bytes(codes, form), scales.scale
            if zero_point is not None and scales.zero_point is not None:
                zero_point[rows] = scales.zero_point
        return data.view(E4M3) if form.bits == 8 else data, scale, zero_point

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values, in a tensor of our shape. In float64 they are exact."""
        if self.transposed:
            return self.mT.dequantize(dtype).mT
        form, values = LAYOUTS[self.layout], self.data.new_empty(self.shape, dtype=dtype)
        for rows, codes, scales in self._pieces():
            values[rows] = form.reference(codes.unflatten(1, (-1, form.group)), scales).flatten(1)
        return values

    def _pieces(self) -> Iterator[tuple[Any, torch.Tensor, Scales]]:
        """Some rows at a time: their index, and their codes and scales."""
        form = LAYOUTS[self.layout]
        for rows, units in _chunks(self.shape, self.device):
            codes, side = _from_units(self.data[units], form)
            side = [x[:, : self.k // form.group] for x in side]
            yield rows, codes[:, : self.k], form.from_side(side, self.scale[rows])


def pack(
    data: torch.Tensor, scale: torch.Tensor, format: str, *, zero_point: torch.Tensor | None = None
) -> PackedWeight:
    """Reorders a quantised weight (N, K) or (E, N, K) for the GEMMs. No value is rounded.

    N is a multiple of 8, and K of the group. It reads the scales on the host, so call it at load.

    Args:
        data: uint8 (..., N, K/2), with even k in the low nibble. For "mxfp8", E4M3 (..., N, K).
        scale: (..., N, K/group). For "mxfp4" and "mxfp8", uint8 or E8M0, with groups of 32. For
            "int4", floats of either sign, with groups of 32, 64 or 128.
        format: "mxfp4" (E2M1 codes), "int4" (two's complement) or "mxfp8".
        zero_point: For "int4": int8, like `scale`, from -8 to 8. It is subtracted from the codes.
    """
    form = _format_of(data, scale, format, zero_point)
    data, scale = data.view(torch.uint8), scale.detach().resolve_neg().view(form.side_dtypes[0])
    if scale.numel() and not scale.is_meta:
        _check_values(scale, zero_point)
    if isinstance(form, Mxfp4):
        chunks = _chunks((*data.shape[:-1], 2 * data.shape[-1]), data.device)
        folds = (form.can_fold(_to_codes(data[rows], form), scale[rows]) for rows, _ in chunks)
        form = form if all(folds) else WideMxfp4()
    return pack_as(form, data, scale, zero_point)


def pack_as(
    form: PackedFormat, data: torch.Tensor, scale: torch.Tensor, zero_point: Any = None
) -> PackedWeight:
    """As `pack`, for arguments that are known to suit that layout."""
    data, (*lead, n, width) = data.detach().view(torch.uint8), data.shape
    k = width * 8 // form.bits
    packed = data.new_empty((*lead, *form.shape_of(n, k)))
    row_scale = data.new_empty((*lead, n, 1), dtype=torch.float32)
    for rows, units in _chunks((*lead, n, k), data.device):
        codes = _padded(_to_codes(data[rows], form), UNIT_K)
        given = (x[rows] for x in (scale, zero_point) if x is not None)
        scales = Scales(*(_padded(x, UNIT_K // form.group) for x in given))
        side, row_scale[rows] = form.to_side(codes, scales)
        packed[units] = _to_units(codes, side, form)
    return PackedWeight(packed, row_scale, form.name, k)


def shape_of_parts(name: str, data: Any, scale: Any, layout: str, k: int) -> tuple[int, ...]:
    """Checks that these are the tensors of a `PackedWeight` with that K, and returns its shape."""
    if layout not in LAYOUTS:
        raise ValueError(f"{name} has the layout {layout!r}, which is none of {list(LAYOUTS)}")
    require_tensor(f"packed {name}", data, (torch.uint8,))
    require_tensor(f"the scale of packed {name}", scale, (torch.float32,))
    form, shape = LAYOUTS[layout], tuple(scale.shape)
    if not (
        len(shape) >= 2
        and (shape[-2] % UNIT_ROWS, shape[-1], k % form.group) == (0, 1, 0)
        and tuple(data.shape) == (*shape[:-2], *form.shape_of(shape[-2], k))
    ):
        raise ValueError(
            f"{name} is not a weight that pack() made for K={k} in {layout}: its data has shape "
            f"{tuple(data.shape)}, and its scale {shape}"
        )
    return *shape[:-1], k


def _format_of(data: Any, scale: Any, name: str, zero_point: Any) -> PackedFormat:
    """Checks `pack`'s arguments, all but their values."""
    if name not in FORMATS:
        why = ", whose groups of 16 are shorter than an FP8 MMA" if name == "nvfp4" else ""
        raise ValueError(f"format must be one of {FORMATS}; got {name!r}{why}")
    require_tensor(f"for {name}, data", data, _DATA_DTYPES[name])
    require_tensor(f"for {name}, scale", scale, FLOATS if name == "int4" else (torch.uint8, E8M0))
    shapes = f"got data of shape {tuple(data.shape)} and scale of shape {tuple(scale.shape)}"
    if data.dim() not in (2, 3) or scale.shape[:-1] != data.shape[:-1]:
        raise ValueError(f"data and scale must both start with (N,) or with (E, N); {shapes}")
    k, groups = (
        data.shape[-1] * (1 if name == "mxfp8" else 2),
        GROUPS if name == "int4" else (MMA_K,),
    )
    group = next((x for x in groups if k and x * scale.shape[-1] == k), None)
    if group is None:
        sizes = " or ".join(map(str, groups))
        raise ValueError(f"{name} needs a scale for each {sizes} of K={k}, unpadded; {shapes}")
    if data.shape[-2] % UNIT_ROWS:
        raise ValueError(f"N must be a multiple of {UNIT_ROWS}; {shapes}")
    if zero_point is not None:
        if name != "int4":
            raise ValueError(f"{name} has no zero points")
        require_tensor("zero_point", zero_point, (torch.int8,))
        if zero_point.shape != scale.shape:
            raise ValueError(
                f"zero_point has shape {tuple(zero_point.shape)}, not scale's; {shapes}"
            )
    if any(x is not None and x.device != data.device for x in (scale, zero_point)):
        raise ValueError(f"data is on {data.device}, so scale and zero_point must be there too")
    if name != "int4":
        return LAYOUTS[name]
    return Int4(group=group, scale_dtype=scale.dtype, has_zero_points=zero_point is not None)


def _check_values(scale: torch.Tensor, zero_point: torch.Tensor | None) -> None:
    if scale.dtype == torch.uint8 and scale.max() == NAN_SCALE:
        raise ValueError(f"scale holds the byte {NAN_SCALE}, which is NaN in E8M0")
    if scale.dtype != torch.uint8 and not scale.isfinite().all():
        raise ValueError("scale holds an infinity or a NaN")
    if zero_point is not None:
        least, most = map(int, zero_point.aminmax())
        if least not in ZERO_POINTS or most not in ZERO_POINTS:
            raise ValueError(
                f"zero_point must be signed like the codes, from -8 to 8; got {least} to {most}. "
                "If a checkpoint stores both plus 8, subtract that."
            )


def _chunks(shape: tuple[int, ...], device: torch.device) -> Iterator[tuple[Any, Any]]:
    """Indices of some rows of one matrix, and of their units. A meta tensor has nothing to move."""
    *lead, n, k = shape
    step = UNIT_ROWS * ceil_div(_CHUNK, UNIT_ROWS * k)
    for *expert, top in itertools.product(*map(range, lead), range(0, n, step)):
        if device.type != "meta":
            units = slice(top // UNIT_ROWS, (top + step) // UNIT_ROWS)
            yield (*expert, slice(top, top + step)), (*expert, units)


def _padded(x: torch.Tensor, multiple: int) -> torch.Tensor:
    return functional.pad(x, (0, -x.shape[-1] % multiple))


def _to_codes(data: torch.Tensor, form: PackedFormat) -> torch.Tensor:
    return data if form.bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)


def _to_bytes(codes: torch.Tensor, form: PackedFormat) -> torch.Tensor:
    return codes if form.bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4


def _to_units(codes: torch.Tensor, side: list[torch.Tensor], form: PackedFormat) -> torch.Tensor:
    """From (rows, K) and (rows, groups), with K in whole units, to (rows / 8, bytes)."""
    rows, units = len(codes), codes.shape[1] // UNIT_K
    # From (MMA, half, lane, 4 neighbours) to (lane, MMA, 8 codes).
    by_lane = codes.reshape(rows, units, UNIT_K // MMA_K, 2, _QUAD, 4).movedim(4, 2).flatten(-2)
    as_bytes = [x.flatten().contiguous().view(torch.uint8).view(rows, units, -1) for x in side]
    parts = (
        _to_bytes(form.shuffle(by_lane), form).flatten(2),
        _padded(torch.cat(as_bytes, 2), form.side_bytes),
    )
    by_unit = [x.unflatten(0, (-1, UNIT_ROWS)).transpose(1, 2).flatten(2) for x in parts]
    return torch.cat(by_unit, 2).flatten(1)


def _from_units(data: torch.Tensor, form: PackedFormat) -> tuple[torch.Tensor, list[torch.Tensor]]:
    by_unit = data.unflatten(1, (-1, form.unit_bytes))
    as_bytes, side = (
        x.unflatten(2, (UNIT_ROWS, -1)).transpose(1, 2).flatten(0, 1)
        for x in by_unit.tensor_split([form.bytes(UNIT_ROWS * UNIT_K)], 2)
    )
    by_lane = form.unshuffle(_to_codes(as_bytes, form).unflatten(2, (_QUAD, -1, 8)))
    sizes = (UNIT_K // form.group * dtype.itemsize for dtype in form.side_dtypes)
    parts = zip(
        side.tensor_split([*itertools.accumulate(sizes)], 2), form.side_dtypes, strict=False
    )
    codes = by_lane.unflatten(-1, (2, 4)).movedim(2, 4).flatten(1)
    return codes, [x.reshape(-1).clone().view(dtype).view(len(x), -1) for x, dtype in parts]
