"""The kernels that training launches, in plain PyTorch. The host code above them is real."""

import itertools
from functools import partial

import pytest
import torch

from tests.support import quantised_by_definition
from twofold.common import reference
from twofold.common.gemm.kernel import GemmKernel
from twofold.common.gemm.problem import GemmType
from twofold.common.jit.replay import defer
from twofold.common.kernel.k_groups import FillKGroups, PadKGroups
from twofold.common.kernel.moe.arguments import MoeArguments
from twofold.common.kernel.moe.testing import exact_moe
from twofold.common.kernel.quantize import Quantize
from twofold.common.kernel.quantize.transposing import QuantizeTransposing
from twofold.common.kernel_base import Kernel
from twofold.hopper.kernel.moe.kernel import HopperMoe

NAN_BYTE = 0xFF  # in every float type


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.L1)])
def device(request, monkeypatch):
    """Runs a test twice: with the kernels emulated, and on the GPU."""
    if request.param == "cpu":
        emulate_kernels(monkeypatch, request.getfixturevalue("fake_gpu"))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # With tensors this small, more would only wait for each other.
    torch.manual_seed(0)
    yield request.param
    torch.set_num_threads(threads)


def emulate_kernels(monkeypatch, fake_gpu):
    """New tensors start as NaN, so that reading what no kernel wrote shows."""
    allocate = fake_gpu._allocate

    def poisoned(*form):
        x = allocate(*form)
        fake_gpu.allocated.clear()
        x.untyped_storage().fill_(NAN_BYTE)
        return x

    monkeypatch.setattr("twofold.common.jit.torch_internals.empty_strided_cuda", poisoned)
    monkeypatch.setattr("twofold.nn.weights._on_gpu", lambda weight: weight)
    monkeypatch.setattr("twofold.ops.routing.sort_by_expert", _deferred_sort)
    monkeypatch.setattr("twofold.ops.routing.combine", partial(defer, _combine))
    for kind in (Kernel, GemmKernel):
        monkeypatch.setattr(kind, "is_recordable", lambda _: False)
    for kind, call in {
        Quantize: _quantize,
        QuantizeTransposing: _transposing,
        GemmKernel: _gemm,
        PadKGroups: _pad,
        FillKGroups: _fill,
        HopperMoe: _moe,
    }.items():
        monkeypatch.setattr(kind, "__call__", call)


def spans(offs):
    return list(itertools.pairwise([0, *offs.tolist()]))


def padded_ends(offs):
    return torch.tensor([-(a - b) + (a - b) % 128 for a, b in spans(offs)]).cumsum(0)


def _cast(x, granularity, data, scale, given=False):
    if scale is None:
        data.copy_(x)
    elif given:
        data.copy_(reference.saturate(x.float() / reference.spread(scale, x.shape), data.dtype))
    elif granularity == "tensor" and scale.numel() > 1:
        for each in zip(x, data, scale[:, None], strict=True):
            _cast(each[0], granularity, *each[1:])
    else:
        found = quantised_by_definition(x, granularity, data.dtype)
        data.copy_(found[0])
        scale.copy_(found[1])


def _quantize(_, task, x, data, scale):
    _cast(x, task.granularity, data.view(x.shape), scale, task.given_scale)


def _transposing(_, task):
    granularity, x, plain, transposed, given, index, offs, ends, _ = task
    assert x.numel(), "CUDA refuses a launch with an empty grid"
    x = x if index is None else x[:, index]
    if offs is None:
        for output, source in ((plain, x), (transposed, x.mT)):
            if output:
                _cast(source, granularity, *output, given)
        return
    ends[1], live = padded_ends(offs), x[:, : offs[-1]]
    if plain and live.numel():
        _cast(live, granularity, *(each[:, : offs[-1]] for each in plain))
    if not transposed:
        return
    data, scale = transposed
    if granularity != "1x128":
        scale.fill_(torch.finfo().tiny)
    if granularity == "tensor" and live.numel():
        scale.copy_(quantised_by_definition(live, granularity, data.dtype)[1])
    for group, ((a, b), (c, d)) in enumerate(zip(spans(offs), spans(ends[1]), strict=True)):
        if b > a:
            part = torch.nn.functional.pad(x[:, a:b].mT, (0, (a - b) % 128))
            own = {"row": scale[group : group + 1], "1x128": scale[..., c // 128 : d // 128]}
            _cast(
                part,
                granularity,
                data[..., c:d],
                own.get(granularity, scale),
                granularity not in own,
            )


def _gemm(_, problem, operands):
    a, b, d, scale_a, scale_b, bias, _, offs = operands
    if (
        getattr(scale_a, "ndim", 0) == 1 and problem.variant.gemm_type is GemmType.K_GROUPED
    ):  # torch's flat form
        scale_a, scale_b = scale_a.view(len(d), -1, 1), scale_b.view(len(d), 1, -1)

    def values(x, scale, group):
        x, scale = x[group] if x.dim() == 3 else x, torch.as_tensor(scale)
        scale = scale[group % len(scale)] if scale.dim() == 3 else scale
        return x.double() * reference.spread(scale.double(), x.shape)

    if offs is None:
        d.copy_(values(a, scale_a, 0) @ values(b, scale_b, 0) + (0 if bias is None else bias))
        return
    for group, (start, stop) in enumerate(spans(offs)):
        left, right = values(a, scale_a, group), values(b, scale_b, group)
        if problem.variant.gemm_type is GemmType.K_GROUPED:
            start, stop = (end + -end % 128 for end in (start, stop))
            d[group] = left[:, start:stop] @ right[start:stop]
        else:
            d[start:stop] = left[start:stop] @ right + (0 if bias is None else bias[group])


def _moe(_, problem, t):
    glu = problem.up.variant.op.op
    args = MoeArguments(
        t.x, t.up.weight, t.down.weight, t.up.scale, t.down.scale, t.ids, t.weights,
        glu.activation.name, problem.up.variant.gate, glu.limit, glu.alpha, glu.up_offset,
        t.up.bias, t.down.bias, granularity=problem.up.granularity,
    )  # fmt: skip
    t.out.copy_(exact_moe(args, (torch.float8_e4m3fn, t.x.dtype)))


def _pad(_, x, padded, offs, ends):
    ends[1] = padded_ends(offs)
    for (a, b), (c, d) in zip(spans(offs), spans(ends[1]), strict=True):
        padded[:, c:d] = 0
        padded[:, c : c + b - a] = x[:, a:b]


def _fill(_, d, offs, k):
    for group, (start, stop) in enumerate(spans(offs)):
        if start == stop or start % 128 or (stop % 128 and stop < k):
            d[group] = 0 if start == stop else torch.nan


def _deferred_sort(ids, experts, _):
    found = [ids.new_empty(x, dtype=torch.int32) for x in (experts, ids.numel(), ids.shape)]
    defer(_sort, ids, *found)
    return found


def _sort(ids, ends, tokens, rows):
    known = (ids >= 0) & (ids < len(ends))
    slots = ids.where(known, len(ends)).flatten().argsort(stable=True)
    ends.copy_(ids[known].bincount(minlength=len(ends)).cumsum(0))
    tokens.copy_(slots // ids.shape[1])
    rows.copy_(slots.argsort().view(ids.shape).where(known, -1))


def _combine(y, rows, weights, out):
    out.copy_((y[rows] * weights[..., None]).where(rows[..., None] >= 0, 0).sum(1))
