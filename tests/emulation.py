"""The kernels in plain PyTorch, so that ops and layers run their own host code with no GPU.

Each stands in for a `Kernel`'s `__call__`, and reads its tensors as that kernel does: a GEMM only
through its `Problem`'s strides. New tensors start as NaN, so reading what no kernel wrote shows.
"""

import contextlib
import itertools
from functools import partial

import pytest
import torch
from torch.nn import functional

from tests.fake_gpu import FakeGpu
from tests.support import quantised_by_definition
from twofold.common import reference
from twofold.common.attention.cache_write import WriteKvKernel
from twofold.common.dtypes import E4M3, FP8
from twofold.common.gemm.kernel import GemmKernel
from twofold.common.gemm.problem import Extras, GemmType
from twofold.common.jit.replay import defer
from twofold.common.kernel.k_groups import FillKGroups, PadKGroups
from twofold.common.kernel.moe.arguments import MoeArguments
from twofold.common.kernel.moe.router import Router
from twofold.common.kernel.moe.testing import exact_moe
from twofold.common.kernel.quantize import Quantize, empty_scale
from twofold.common.kernel.quantize.layer_norm_program import LayerNormQuantize
from twofold.common.kernel.quantize.rms_norm_program import RmsNormQuantize
from twofold.common.kernel.quantize.transposing import QuantizeTransposing
from twofold.common.kernel.repack import Repack
from twofold.common.kernel.rope import Rope
from twofold.common.kernel.stream.mapping import Elementwise
from twofold.common.kernel.stream.reduction import Reduction
from twofold.common.kernel.stream.task import FACTOR, POOLED
from twofold.common.kernel_base import Kernel, current_listing
from twofold.common.packing.weight import PackedWeight
from twofold.hopper.kernel.attention.kernel import HopperAttention
from twofold.hopper.kernel.attention.paged.kernel import HopperPagedAttention
from twofold.hopper.kernel.attention.paged.testing import PagedInputs, exact_paged_attention
from twofold.hopper.kernel.attention.testing import exact_with_lse
from twofold.hopper.kernel.cross_entropy.epilogue import Logits
from twofold.hopper.kernel.cross_entropy.kernel import (
    Refine,
    block_softmax_reference,
    refine_reference,
)
from twofold.hopper.kernel.glu_gemm.kernel import GluGemm, glu_reference
from twofold.hopper.kernel.moe.kernel import HopperMoe

NAN_BYTE = 0xFF  # in every float type


@contextlib.contextmanager
def emulated_kernels(note_launches=False):
    """Inside, ops and layers take CPU tensors. Gives the pretended card.

    With `note_launches`, each kernel's host code runs too, so the card lists the programs.
    """
    with pytest.MonkeyPatch.context() as patch:
        gpu = FakeGpu(patch)
        patch.setattr("twofold.common.jit.torch_internals.empty_strided_cuda", _poisoned)
        patch.setattr("twofold.nn.weights._on_gpu", lambda weight: weight)
        patch.setattr("twofold.ops.routing.sort_by_expert", _deferred_sort)
        patch.setattr("twofold.ops.routing.combine", partial(defer, _combine))
        for kind in (Kernel, GemmKernel):
            patch.setattr(kind, "is_recordable", lambda _: bool(current_listing()))
        for kind, call in {
            Quantize: _quantize,
            QuantizeTransposing: _transposing,
            RmsNormQuantize: _norm,
            LayerNormQuantize: _layer_norm,
            GluGemm: _glu_gemm,
            GemmKernel: _gemm,
            Refine: lambda _, task: refine_reference(task),
            PadKGroups: _pad,
            FillKGroups: _fill,
            HopperMoe: _moe,
            Router: _router,
            HopperAttention: _attention,
            Rope: _rope,
            HopperPagedAttention: _paged_attention,
            WriteKvKernel: _write_kv,
            Repack: lambda _, source, target: target.copy_(source.sum(1)),
            Elementwise: _elementwise,
            Reduction: _reduction,
        }.items():
            steps = _in_place_of(kind.__call__, call, note_launches)
            patch.setattr(kind, "__call__", torch.autocast("cpu", enabled=False)(steps))
        try:
            yield gpu
        finally:
            gpu.forget()


def _in_place_of(real, emulated, note_launches):
    def call(*args):
        if note_launches or current_listing():
            real(*args)
        if not current_listing():
            emulated(*args)

    return call


def _poisoned(shape, strides, dtype):
    x = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    x.untyped_storage().fill_(NAN_BYTE)
    return x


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
    granularity, x, plain, transposed, given, index, offs, ends, _, prologue, inputs = task
    assert x.numel(), "CUDA refuses a launch with an empty grid"
    x = x if index is None else x[:, index]
    if prologue:
        x = prologue.reference(x[0].float(), *(each.float() for each in inputs))[None].bfloat16()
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
            part = functional.pad(x[:, a:b].mT, (0, (a - b) % 128))
            own = {"row": scale[group : group + 1], "1x128": scale[..., c // 128 : d // 128]}
            _cast(
                part,
                granularity,
                data[..., c:d],
                own.get(granularity, scale),
                granularity not in own,
            )


def _glu_gemm(_, task):
    exact, others, offs = glu_reference(task.inputs), task.others, task.inputs.offs
    result = exact.pop("result")
    for name in exact.keys() & others.keys():
        others[name][: len(result)] = exact[name]
    if not len(result):
        return
    _cast(result, "1x128", task.data[: len(result)], task.scale[: len(result)])
    if "data_t" in others:
        if offs is not None:
            assert torch.equal(task.inputs.offs_t.long(), padded_ends(offs))
            groups = [functional.pad(result[a:b], (0, 0, 0, (a - b) % 128)) for a, b in spans(offs)]
            result = torch.cat(groups)
        ends = len(result), -(-len(result) // 128)
        _cast(result.T, "1x128", others["data_t"][:, : ends[0]], others["scale_t"][:, : ends[1]])


def _norm(_, task, operands):
    x, residual, weight, total, data, scale = operands
    if residual is not None:
        x = total.copy_(x + residual)
    unit = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + task.eps)
    normalized = (unit * (weight.float() + task.weight_offset)).to(x.dtype)
    _cast(normalized, task.granularity, data, scale, task.granularity == "tensor")


def _rope(_, program, streams, eps, positions=None):
    for x, out, weight, *tables in streams:
        if program.across_heads:
            whole = functional.rms_norm(x.double().flatten(2), weight.shape, weight.double(), eps)
            x, weight = whole.view(x.shape), None
        if program.table_dtype is None:
            tables = [x.new_full((*x.shape[:2], x.shape[3]), value) for value in (1, 0)]
        elif program.entries == "alternate":
            tables = [table[..., i::2] for i, table in enumerate(tables)]
        for sample, result, cos, sin in zip(x, out, *tables, strict=True):
            angles = cos, sin, positions, program.rotary_size, program.interleaved
            result.copy_(rotated(sample, angles, weight, eps))


def rotated(x, angles, weight, eps):
    """RoPE of x, after an RMSNorm if there is a weight, in float64."""
    cos, sin, positions, size, interleaved = angles
    rows, half = slice(len(x)) if positions is None else positions[: len(x)], size // 2
    first, second = slice(half), slice(half, size)
    if interleaved:
        first, second = slice(0, size, 2), slice(1, size, 2)
    places = [first, second] if cos.shape[1] == size else [slice(None)]
    cos, sin = ([table[rows, None, at].double() for at in places] for table in (cos, sin))
    y = x.to(torch.float64, copy=True)
    y = y if weight is None else functional.rms_norm(y, weight.shape, weight.double(), eps)
    a, b = y[..., first], y[..., second]
    y[..., first], y[..., second] = a * cos[0] - b * sin[0], b * cos[-1] + a * sin[-1]
    return y


def _layer_norm(_, task, operands):
    x, weight, bias, data, scale = operands
    unit = functional.layer_norm(x.float(), x.shape[-1:], eps=task.eps)
    y = (unit * (weight.float() + task.weight_offset) + bias).to(x.dtype).flatten(0, 1)
    _cast(y, task.granularity, data.view(y.shape), scale, task.granularity == "tensor")


def _gemm(kernel, p, operands, extras=None):
    a, b, d, scale_a, scale_b, _, _, counts = operands
    v, cuts_k = p.variant, p.variant.gemm_type is GemmType.K_GROUPED
    if isinstance(kernel, GluGemm):  # which is emulated as a whole
        return
    assert not (v.mx or v.gather_a) and 0 not in (p.m, p.n, p.k, p.batches)
    a = _matrices(a, 1 if cuts_k else p.batches, p.m, p.k, p.a, v.a_transposed)
    if v.prologue:
        a, scale_a = _prologue(p, a[0], scale_a, **dict(extras.side_tensors))
    if v.packed:
        b, scale_b = _decoded(p, b, scale_b), 1.0
    else:
        b = _matrices(b, p.groups or p.batches, p.n, p.k, p.b, v.b_transposed)
    d = _matrices(d, p.batches, p.m, p.n // v.n_per_output, p.d)
    for group in range(len(b)):
        batch, rows, k = 0 if p.offsets else group, slice(0, p.m), slice(0, p.k)
        if p.offsets:
            rows = slice(*spans(counts.clamp(0, p.m).cummax(0).values)[group])
        elif cuts_k:
            k = slice(*(end + -end % 128 for end in spans(counts)[group]))
        elif counts is not None:
            rows = slice(0, int(counts[group].clamp(0, p.m)))
        if rows.stop > rows.start:
            left = _scaled(a[batch % len(a)], scale_a, p.scale_a, group, rows, k)
            right = _scaled(b[group], scale_b, p.scale_b, group, slice(0, p.n), k)
            _epilogue(p, operands, extras or Extras(), left @ right.T, d, (batch, rows), group)


def _prologue(p, x, scale, weight=None, residual=None, total=None):
    how, data = p.variant.prologue, x.new_empty(x.shape, dtype=p.variant.a.dtype)
    scale = scale if how.is_static else empty_scale(x, how.granularity)
    if how.norm:
        _norm(None, how, (x, residual, weight, total, data, scale))
    else:
        _cast(x, how.granularity, data, scale, how.is_static)
    return data[None], scale


def _decoded(p, data, scale):
    count, form = p.groups or p.batches, p.variant.b
    data = _matrices(data, count, *form.shape_of(p.n, p.k), p.b)
    scale = _matrices(scale, count, p.n, 1, p.scale_b)
    return PackedWeight(data, scale, form.name, p.k).dequantize(torch.float64)


def _matrices(x, batches, rows, width, strides, transposed=False):
    inner = (1, strides.row) if transposed else (strides.row, 1)
    return x.as_strided((batches, rows, width), (strides.batch, *inner))


def _scaled(x, scale, strides, group, rows, k):
    """That part of one matrix, in float64 and times its scales."""
    values = x[rows, k].double()
    if not isinstance(scale, torch.Tensor):
        return values * float(torch.tensor(scale, dtype=torch.float32))
    assert scale.dtype == torch.float32
    shape = ((len(x) - 1) >> strides.shift) + 1, -(-x.shape[1] // 128)
    start = scale.storage_offset() + group * strides.batch
    scales = scale.as_strided(shape, (strides.row, strides.block), start).double()
    scales = scales[torch.arange(len(x))[rows] >> strides.shift]
    return values * (
        scales[:, torch.arange(x.shape[1])[k] // 128] if strides.block else scales[:, :1]
    )


def _epilogue(p, operands, extras, acc, d, place, group):
    v = p.variant
    if operands.bias is not None:
        acc = acc + operands.bias.view(-1, p.n)[group if p.groups else 0]
    if v.op:
        halves = {None: [acc], "stacked": acc.chunk(2, 1)}[v.gate]
        inputs = (x.expand(d.shape)[place].double() for x in extras.op_inputs)
        acc = v.op.op.reference(*halves, *inputs)
    if v.residual:
        acc = acc + extras.residual.expand(d.shape)[place]
    if v.op and isinstance(v.op.op, Logits):
        softmax, extras.scale_d[place] = block_softmax_reference(acc.float(), extras.op_inputs[1])
        return d[place].copy_(softmax[:, : p.n])
    if v.d.granularity == "1x128":
        return _cast(acc.float(), "1x128", d[place], extras.scale_d[place])
    if d.dtype in FP8 and operands.scale_result is not None:
        factor = float(operands.scale_result)
        acc = acc / factor if v.d.granularity else acc * factor
    d[place] = reference.saturate(acc + d[place].double() if v.accumulate else acc, d.dtype)


def _moe(_, p, t):
    op, gate = p.up.variant.op.op, p.up.variant.gate
    options = vars(op) | {"activation": op.activation.name} if gate else {"activation": op.name}
    for name, variant in (("up", p.up.variant), ("down", p.down.variant)):
        options = options | {f"layout_{name}": variant.b.name if variant.packed else None}
    args = MoeArguments(
        t.x, t.up.weight, t.down.weight, t.up.scale, t.down.scale, t.ids, t.weights,
        gate=gate, bias_up=t.up.bias, bias_down=t.down.bias, expert_map=t.expert_map,
        input_scale_up=t.up.input_scale, input_scale_down=t.down.input_scale,
        granularity=(p.down if p.up.static else p.up).granularity, **options,
    )  # fmt: skip
    t.out.copy_(exact_moe(args, (E4M3, t.x.dtype)))


def _router(_, task, t, eps):
    total = t.total.copy_(t.x + t.residual).float()
    t.normalized.copy_(functional.rms_norm(total, [task.hidden], t.norm_weight.float(), eps))
    logits = t.normalized.double() @ t.gate.double().T
    weights, ids = logits.softmax(-1).topk(task.top_k)
    t.weights.copy_(weights / weights.sum(-1, keepdim=True) if task.renormalize else weights)
    t.ids.copy_(ids if t.is_padding is None else ids.where(~t.is_padding[: len(ids), None], -1))


def _attention(_, task, operands):
    """Exact. `hopper/kernel/attention/emulation.py` has the kernel's rounding."""
    output, lse = exact_with_lse(
        operands.query,
        operands.key,
        operands.value,
        is_causal=task.config.is_causal,
        scale=task.scale,
        window=task.window,
        query_offset=task.query_offset,
        key_mask=None if operands.key_mask is None else operands.key_mask[:, 0, 0],
        block_mask=operands.block_mask,
    )
    operands.output.copy_(output)
    if operands.lse is not None:
        operands.lse.copy_(lse)


def _paged_attention(_, task, operands):
    query, cache, requests, sinks, output, lse = operands
    inputs = PagedInputs(query, cache.key_cache, cache.value_cache, *requests)
    exact = exact_paged_attention(
        inputs, cache.k_scale, cache.v_scale, task.scale, task.window, task.softcap, sinks
    )
    written = slice(None if task.zeroes_padding else int(requests.cu_seqlens_q[-1]))
    for target, source in zip((output, lse), exact, strict=True):
        if target is not None:
            target[written] = source[written].to(target.dtype)


def _write_kv(_, task, key, value, cache, slots):
    (tokens,), page_size = (slots >= 0).nonzero(as_tuple=True), cache.key_cache.shape[1]
    place = slots[tokens] // page_size, slots[tokens] % page_size
    for x, target, scale in (
        (key, cache.key_cache, cache.k_scale),
        (value, cache.value_cache, cache.v_scale),
    ):
        rounded = x[tokens].float() / torch.as_tensor(scale).reshape(-1, 1)
        rounded = reference.saturate(rounded, target.dtype) if task.quantizes else x[tokens]
        target.view(torch.uint8)[place] = rounded.view(torch.uint8)


def _elementwise(kernel, task, x, y, operand=0.0):
    function = torch.mul if kernel.function == "mul" else getattr(functional, kernel.function)
    takes_operand = kernel.function in ("mul", "elu", "leaky_relu")
    y.copy_(function(x.float(), *[operand] * takes_operand))


def _reduction(_, task, t):
    """Softmax, matvec, LayerNorm and BatchNorm."""
    x = t.x.float().view(task.outer, task.length, task.inner)
    weight, bias = (each if each is None else each.float().flatten() for each in (t.weight, t.bias))
    if task.weights == FACTOR:
        y = (x * weight[:, None]).sum(1)
    elif task.weights == POOLED:
        running = t.running_mean, t.running_var
        y = functional.batch_norm(t.x, *running, weight, bias, True, task.momentum, task.eps)
    elif task.summary == "moments":
        y = functional.layer_norm(x[..., 0], [task.length], weight, bias, task.eps)
    else:
        y = getattr(torch, task.summary)(x, 1)
    t.y.copy_(y.reshape(t.y.shape))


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
