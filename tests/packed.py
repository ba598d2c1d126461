"""Checkpoints' 4-bit and MX tensors, and their values by the formats' definitions."""

import itertools

import torch

import twofold

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
INT4 = torch.tensor([*range(8), *range(-8, 0)]).double()

# The arguments of `drawn`, by the layout that `pack` should choose.
KINDS = {
    "mxfp4": {"format": "mxfp4"},
    "mxfp4-wide": {"format": "mxfp4", "spread": 40},
    "mxfp8": {"format": "mxfp8"},
} | {
    f"int4-{group}-{dtype}{'-zero-points' * zeros}": {
        "format": "int4",
        "group": group,
        "dtype": getattr(torch, dtype),
        "zeros": zeros,
    }
    for group, dtype, zeros in itertools.product(
        (32, 64, 128), ("bfloat16", "float16", "float32"), (False, True)
    )
}


def drawn(shape, format, group=32, dtype=None, zeros=False, spread=3, seed=0):
    """`pack`'s arguments for a weight of that shape, as a dict."""
    rng, (*lead, k) = torch.Generator().manual_seed(seed), shape
    groups = *lead, k // group
    data = torch.randint(256, (*lead, k // 2), generator=rng).to(torch.uint8)
    if format == "mxfp8":
        data = (2 * torch.randn(shape, generator=rng)).to(torch.float8_e4m3fn)
    if format == "int4":
        scale = (torch.randn(groups, generator=rng) / 64).to(dtype)
    else:
        scale = (122 - torch.randint(spread + 1, groups, generator=rng)).to(torch.uint8)
        scale[..., 0], scale[..., -1] = 122 - spread, 122
    zero_point = torch.randint(-8, 9, groups, generator=rng).to(torch.int8) if zeros else None
    return {"data": data, "scale": scale, "format": format, "zero_point": zero_point}


def by_definition(data, scale, format, zero_point=None):
    if format == "mxfp8":
        values = data.double()
    else:
        codes = torch.stack([data % 16, data // 16], -1).flatten(-2).long()
        values = (INT4 if format == "int4" else E2M1)[codes]
    scale = scale.double() if format == "int4" else 2 ** (scale.view(torch.uint8).double() - 127)
    values = values.unflatten(-1, (scale.shape[-1], -1))
    values = values if zero_point is None else values - zero_point[..., None]
    return (values * scale[..., None]).flatten(-2)


def packed_and_exact(shape, layout, device="cpu", seed=0):
    given = drawn(shape, **KINDS[layout], seed=seed)
    return twofold.pack(**given).to(device), by_definition(**given).to(device)
