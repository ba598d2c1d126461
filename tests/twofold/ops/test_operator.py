"""The way from a call to a launch, on a pretended card."""

import gc
import random
import tracemalloc
import warnings
import weakref

import numpy as np
import pytest
import torch

import twofold
from tests.fake_gpu import FakeGpu
from tests.support import FORMS
from twofold import ops
from twofold.common.device import CARDS
from twofold.common.dtypes import E4M3
from twofold.common.formats import RECIPES, QuantizedWeight
from twofold.common.gemm.problem import Operands, Problem
from twofold.common.kernel.quantize import Quantize, Task
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.ops import operator
from twofold.ops.linear import linear
from twofold.precompile import model_programs

N, K = 256, 256
MEMORY = torch.zeros(2**24, dtype=torch.uint8)


def fp8(*shape):
    return torch.empty(shape, dtype=E4M3)


def somewhere(rng, shape, dtype):
    """A view of `MEMORY`: usually a plain one, but at times padded, transposed or misaligned."""
    kind, shape = rng.choice(["plain"] * 9 + ["padded", "columns", "odd", "repeated"]), list(shape)
    start = rng.randrange(12) * 2**20 // dtype.itemsize + (kind == "odd")
    if kind == "columns" and len(shape) > 1:
        order = [len(shape) - 1, *range(len(shape) - 1)]
        strides = torch.empty([shape[i] for i in order], device="meta").movedim(0, -1).stride()
    else:
        padded = [size + 16 * (kind == "padded") for size in shape[-2:]]
        strides = torch.empty(shape[:-2] + padded, device="meta").stride()
    if kind == "repeated" and shape:
        strides = 0, *strides[1:]
    return MEMORY.view(dtype).as_strided(shape, strides, start)


def random_call(rng):
    """Few kinds of call, so that most meet a recording, at sizes where the rules change."""
    sizes = [0, 1, 2, 2, 3, 5, 16, 127, 128, 129, 256, 257]
    m, batch = rng.choice(sizes), rng.choice([(), (), (rng.choice([1, 2, 3]),)])

    def rows():
        return m if rng.random() < 0.93 else rng.choice(sizes)

    def new(*shape, dtype=torch.float32):
        return somewhere(rng, shape, dtype)

    kind = rng.choice(["dense"] * 4 + ["grouped", "linear", "quantize", "matmul", "norm"])
    x, granularity = new(*batch, m, K, dtype=torch.bfloat16), rng.choice(["row", "1x128", "tensor"])
    if kind == "linear":
        layer = QuantizedWeight(rng.choice(list(RECIPES)), new(N, K, dtype=E4M3), new(N, 1))
        return linear, (x, layer, None, False), {}
    if kind == "quantize":
        return twofold.quantize, (x, granularity, E4M3, rng.choice([None, new(rows(), 1)])), {}
    if kind == "matmul":
        return ops.MatmulOp(), (x, new(*rng.choice([(), batch]), K, 24, dtype=x.dtype)), {}
    if kind == "norm":
        return ops.LayerNormOp(K), (x, new(K)), {}
    form = FORMS[rng.choice(["row", "row", "1x128", "band"])](rows(), K)
    scale = rng.choice([new(*batch, *form), new(*form), new(form[0]), rng.random()])
    options = rng.choice([{}, {}, {"out": 0}, {"residual": 0}, {"out": 0, "residual": 0}])
    options = {name: new(*batch, rows() or 1, N, dtype=torch.bfloat16) for name in options}
    a = new(*batch, m, K, dtype=E4M3)
    if kind == "dense":
        return twofold.scaled_mm, (a, new(N, K, dtype=E4M3).t(), scale, 2.0), options
    b, offs = new(2, N, K, dtype=E4M3).mT, None if batch else new(2, dtype=torch.int32)
    return twofold.scaled_grouped_mm, (a, b, scale, new(2, 1, N), offs), options


def random_layer_call(rng):
    """Likewise, for the ops that layers and training are made of."""
    sizes, bf16 = [0, 1, 2, 2, 3, 5, 16, 127, 128, 129, 256, 257], torch.bfloat16
    m, batch = rng.choice(sizes), rng.choice([(), (), (rng.choice([1, 2]),)])

    def rows():
        return m if rng.random() < 0.93 else rng.choice(sizes)

    def new(*shape, dtype=torch.float32):
        return somewhere(rng, shape, dtype)

    def heads(count, length):
        return new(2, length, count, 64, dtype=bf16).transpose(1, 2)

    kind = rng.choice(["attention", "moe", "gated", "norm", "both", "along K"])
    x, granularity = new(*batch, m, K, dtype=bf16), rng.choice(["row", "1x128", "tensor"])
    groups = rng.choice([1, 2, 3])
    if kind == "attention":
        keys, causal = rng.choice(sizes), rng.random() < 0.5
        options = {"is_causal": causal, "enable_gqa": True, "scale": rng.random()}
        return twofold.attention, (heads(groups + 1, m), heads(2, keys), heads(2, keys)), options
    if kind == "moe":
        weights = MEMORY[-4 * N * K :].view(E4M3).view(4, N, K)
        scaled = weights, weights[:, :, :128], new(4, 2, 2), new(4, 2, 1)
        routing = new(rows(), groups, dtype=I32), new(rows(), groups)
        options = rng.choice([{}, {"out": new(rows(), K, dtype=bf16)}, {"input_scale_up": m + 0.5}])
        return twofold.moe, (new(m, K, dtype=bf16), *scaled, *routing), options
    if kind == "gated":
        operands = new(*batch, m, K, dtype=E4M3), new(N, K, dtype=E4M3).t()
        options = {"out_granularity": rng.choice([None, granularity])}
        return twofold.gated_mm, (*operands, new(*batch, rows(), 2), new(2, 2)), options
    if kind == "norm":
        residual = rng.choice([None, new(*batch, rows(), K, dtype=bf16)])
        options = {"eps": rng.random(), "residual": residual}
        return twofold.rms_norm_quantize, (x, new(K), granularity), options
    offs = new(groups, dtype=I32)
    if kind == "both":
        return twofold.quantize_both, (x, granularity), {"offs": rng.choice([None, offs])}
    k = 128 * rng.randrange(4)
    operands = new(64, k, dtype=E4M3), new(N, k, dtype=E4M3).t()
    scales = rng.choice([((64, k // 128), (k // 128, N)), ((groups * 64,), (groups * N,))])
    return twofold.scaled_grouped_mm, (*operands, *(new(*shape) for shape in scales), offs), {}


def fresh(self, op, *args):
    """In place of `Operator.__call__`: the op's function on the real tensors, with no recording."""
    return self.run(op or (self.op_class and self.op_class()), *args)


def outcome(gpu, function, args, options):
    def known(x):  # The address of a new tensor differs from call to call.
        if isinstance(x, tuple):
            return tuple(map(known, x))
        is_address = isinstance(x, int) and x > 2**22
        return "new" if is_address and not 0 <= x - MEMORY.data_ptr() < len(MEMORY) else x

    gpu.launched.clear()
    try:
        result = function(*args, **options)
    except (ValueError, TypeError) as error:
        assert not gpu.launched
        return str(error)
    results = [x for x in result if x is not None] if isinstance(result, tuple) else [result]
    layouts = [(x.shape, x.dtype, x.numel() and x.is_contiguous()) for x in results]
    return layouts, [(launch.program, known(launch.args)) for launch in gpu.launched]


@pytest.mark.parametrize("draw", [random_call, random_layer_call])
def test_remembered_and_fresh_calls_agree(fake_gpu, monkeypatch, draw):
    rng, replayed, refused = random.Random(0), 0, 0
    for _ in range(1000):
        call, before = draw(rng), fake_gpu.recordings
        remembered = outcome(fake_gpu, *call)
        replayed += fake_gpu.recordings == before
        refused += isinstance(remembered, str)
        with monkeypatch.context() as patch:
            patch.setattr(operator.Operator, "__call__", fresh)
            assert remembered == outcome(fake_gpu, *call)
    assert replayed > 150 and 50 < refused < 500


@pytest.mark.parametrize("recipe", RECIPES)
def test_one_recording_serves_every_m_and_batch_count(fake_gpu, recipe):
    layer, x = twofold.nn.Linear(K, N, recipe=recipe), torch.empty(3000, K)
    weight, scales = layer.weight.t(), layer.weight_scale.t()
    for batches, m in zip(range(2, 20), range(21, 150, 7), strict=False):
        rows = x[: batches * m].view(batches, m, K)
        assert layer(rows).shape == (batches, m, N)
        a, scale = twofold.quantize(rows, RECIPES[recipe][0])
        twofold.scaled_mm(a, weight, scale, scales)
        twofold.scaled_mm(a, weight.expand(batches, K, N), 0.5 * m, 1.0)
        ops.MatmulOp()(rows, x[:K])
        ops.SoftmaxOp()(rows)
    assert fake_gpu.recordings <= 8  # The matmul may or may not cut K.


def test_many_ms_keep_little_memory(fake_gpu):
    a, b, out = fp8(20_000, 16), fp8(16, 16), torch.empty(20_000, 16)
    for m in range(2, 20_000, 250):  # loads the kernels
        twofold.scaled_mm(a[:m], b.t(), 1.0, 1.0, out=out[:m])
    tracemalloc.start()
    for m in range(2, 20_000, 4):
        twofold.scaled_mm(a[:m], b.t(), 1.0, 1.0, out=out[:m])
        fake_gpu.launched.clear()
    gc.collect()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 1e6  # That is 20 MB for 100,000.


def test_a_first_call_does_not_keep_its_tensors(fake_gpu):
    gc.disable()
    try:
        x = torch.empty(8, K)
        seen = weakref.ref(x)
        twofold.quantize(x, "row")
        del x
        assert seen() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("card", ["H100", "B200"])
def test_a_subclass_gets_real_tensors_and_the_plan_of_its_base(monkeypatch, card):
    gpu, seen = FakeGpu(monkeypatch, card), []
    monkeypatch.setattr("twofold.blackwell.kernel.dense_gemm.first_use._passes", lambda *_: True)

    class Mine(ops.ScaledMmOp().kernel_map["gemm"]):
        def __call__(self, problem, operands):
            seen.append((problem, operands))
            super().__call__(problem, operands)

    mine, b = ops.ScaledMmOp({"gemm": Mine}), fp8(1024, 4096).t()
    for m in (3, 17, 100, 300, 9000):
        a, out = fp8(m, 4096), torch.empty(m, 1024)
        with warnings.catch_warnings(action="ignore"):
            mine(a, b, 2.0, np.float32(3), out=out), twofold.scaled_mm(a, b, 2.0, 3.0, out=out)
        problem, operands = seen.pop()
        assert (type(problem), type(problem.m), problem.m) == (Problem, int, m)
        assert type(operands) is Operands and operands.a is a and operands.d is out
        assert (type(operands.scale_b), operands.scale_b) == (float, 3.0)
        assert gpu.launched[-1] == gpu.launched[-2]
    gpu.forget()


def test_use_kernels_reaches_a_layer_that_has_been_recorded(fake_gpu):
    seen = []

    class Gemm(HopperGemm):
        def __call__(self, problem, operands):
            seen.append([tuple(x.shape) for x in operands[:3]])

    class Cast(Quantize):
        def __call__(self, task, *tensors):
            seen.append((type(task), task.layout.rows, *(x.shape for x in tensors)))

    layer, x = twofold.nn.Linear(K, 64), torch.empty(2, 5, K)
    layer(x)
    gemm, cast = (ops.ScaledMmOp, {"gemm": Gemm}), (ops.QuantizeOp, {"quantize": Cast})
    with ops.use_kernels(*gemm), ops.use_kernels(*cast):
        layer(x)
    layer(x)
    assert seen == [(Task, 10, (10, K), (10, K), (10, 1)), [(10, K), (K, 64), (10, 64)]]
    assert len(fake_gpu.launched) == 4


@pytest.mark.filterwarnings("error")
def test_a_layers_own_scales_have_one_reading_with_a_row_for_each_expert(fake_gpu):
    offs, scale = torch.zeros(4, dtype=torch.int32), torch.ones(4, N, 1)
    layer = QuantizedWeight("row", fp8(4, N, K), scale)
    assert linear(torch.ones(4, K), layer, offs, False).shape == (4, N)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


E8M0, I32 = torch.float8_e8m0fnu, torch.int32
CORNERS = [
    (ops.ElementwiseOp("mul"), ones(2, 3, 8), ones(3, 1)),
    (ops.ElementwiseOp("mul"), ones(), ones()),
    (ops.ElementwiseOp("elu"), ones(8, 3).t(), 2),
    (ops.ElementwiseOp("leaky_relu"), ones(0, 3)),
    (ops.ReluFwdOp(6, torch.float32), ones(2, 3).t()),
    (ops.SoftmaxOp(0), ones()),
    (ops.SoftmaxOp(1, log=True), ones(2, 3, 4).mT),
    (ops.MatvecOp(), ones(8, 4).t(), ones(8, 1)),
    (ops.MatvecOp(), ones(4, 0), ones(0)),
    (ops.LayerNormOp((3, 4)), ones(2, 3, 4), ones(4, 3).t(), ones(3, 4)),
    (ops.GroupNormOp(2), ones(2, 4, 5), ones(4), None),
    (ops.InstanceNormOp(), ones(2, 4, 5)),
    (ops.BatchNormOp(), ones(2, 4, 300), ones(4), ones(4), *ones(4, 2).t().contiguous()),
    (ops.NormalizeOp("l2"), ones(2, 4, 5)),
    (ops.MatmulOp(), ones(2, 1, 3, 5), ones(4, 5, 7)),
    (ops.MatmulOp(), ones(3, 0), ones(0, 7)),
    (ops.MatmulOp(), ones(9001, 9).t(), ones(9001, 9)),
    (ops.MatmulOp("upper"), ones(2, 40, 40), ones(40, 40)),
    (twofold.quantize, ones(7), "1x128"),
    (twofold.quantize, ones(3, 0), "row"),
    (twofold.quantize, ones(2, 3, 1, 200), "mx"),
    (twofold.quantize, ones(4, 3, 5, 8).transpose(0, 1), "128x128"),
    (twofold.quantize, ones(3, 8), "row", E4M3, ones(3, 1, dtype=torch.bfloat16)),
    (twofold.scaled_mm, fp8(3, 0), fp8(0, 5), ones(3, 1), 1, ones(1, 5)),
    (twofold.scaled_mm, fp8(2, 3, 9), fp8(2, 9, 5), ones(3, 1).to(E8M0), ones(5), ones(10)[::2]),
    (twofold.scaled_mm, fp8(0, 3, 16), fp8(0, 16, 8), 1.0, 1.0),
    (twofold.scaled_mm, fp8(3, 16), fp8(16, 8), 1.0, 1.0, None, ones(1, dtype=torch.half), E4M3),
    (twofold.scaled_grouped_mm, fp8(3, 16), fp8(0, 16, 8), 1.0, 1.0, ones(0, dtype=I32)),
    (twofold.scaled_grouped_mm, fp8(2, 3, 9), fp8(2, 9, 5), ones(2, 3), ones(2, 5)),
]


def test_every_op_is_recorded_as_it_runs(fake_gpu, monkeypatch):
    remembered = [outcome(fake_gpu, function, args, {}) for function, *args in CORNERS]
    assert not [found for found in remembered if isinstance(found, str)]
    monkeypatch.setattr(operator.Operator, "__call__", fresh)
    assert remembered == [outcome(fake_gpu, function, args, {}) for function, *args in CORNERS]


def test_each_replay_reads_the_stream_and_the_ops_attributes(fake_gpu):
    op, x = ops.LayerNormOp(K), torch.empty(4, K)
    for op.eps, fake_gpu.stream in ((0.5, 7), (0.25, 8)):
        op(x), twofold.quantize(x, "row")
        norm, cast = fake_gpu.launched[-2:]
        assert op.eps in norm.args[1]
        assert norm.args[-1] == cast.args[-1] == fake_gpu.stream


@pytest.mark.parametrize("offset", [0, 4])
@pytest.mark.parametrize("name", ["a", "scale_a", "scale_b", "bias", "out"])
def test_freed_storage_is_refused(fake_gpu, name, offset):
    shapes = {"scale_a": (8, 1), "scale_b": (1,), "bias": (N,), "out": (8, N)}
    given = {key: torch.ones(shape) for key, shape in shapes.items()} | {"a": fp8(8, K)}
    like = given[name]
    given[name] = like.new_empty(offset + like.numel())[offset:].view(like.shape)
    twofold.scaled_mm(b=fp8(N, K).t(), **given)
    given[name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"^{name} has shape .* freed"):
        twofold.scaled_mm(b=fp8(N, K).t(), **given)


def test_tensors_that_cannot_be_recorded_are_named(fake_gpu):
    x, a = torch.ones(4, K), fp8(16, K)
    twofold.quantize(x, "tensor")
    with pytest.raises(TypeError, match=r"^dtype cannot be a tensor"):
        twofold.quantize(x, "tensor", torch.ones(()))
    with pytest.raises(TypeError, match=r"^out_dtype cannot be a tensor"):
        twofold.scaled_mm(a, a.t(), 1.0, 1.0, None, None, torch.empty(16, 16))
    with pytest.raises(TypeError, match=r"^x must be a dense tensor"):
        twofold.quantize(x.to_sparse(), "row")


def test_a_remembered_call_still_refuses_gradients(fake_gpu):
    x = torch.ones(4, K)
    twofold.quantize(x, "row")
    with pytest.raises(RuntimeError, match="x requires a gradient"):
        twofold.quantize(x.requires_grad_(), "row")
    with torch.no_grad():
        twofold.quantize(x, "row")
    assert len(fake_gpu.launched) == 2


def maybe_compiled(function, backend, fullgraph=True):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=fullgraph, backend=backend) if backend else function


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_numpy_scalars_are_scales(fake_gpu, backend):
    def call(a, x, scale):
        return twofold.scaled_mm(a, a.t(), scale, 1.0), twofold.quantize(x, "tensor", scale=scale)

    call = maybe_compiled(call, backend)
    for scale in (np.float32(0.5), np.float32(4), np.float64(0.25), np.int64(2)):
        assert call(fp8(16, K), torch.ones(4, K), scale)[1][1] == scale
    assert twofold.dequantize(torch.ones(2).to(E4M3), np.float16(3)).tolist() == [3, 3]


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(("m", "shape"), [(8, (0,)), (0, (0, N)), (0, (0,))])
def test_an_empty_out_is_resized(fake_gpu, backend, m, shape):
    def call(a, b, out):
        return twofold.scaled_mm(a, b.t(), 1.0, 1.0, out=out)

    out = torch.empty(shape)
    result = maybe_compiled(call, backend, fullgraph=shape == (m, N))(fp8(m, K), fp8(N, K), out)
    assert (result.shape, out.shape, result.dtype) == ((m, N), (m, N), torch.float32)
    assert result.data_ptr() == out.data_ptr()


@pytest.mark.parametrize(("card", "gemm"), [("H100", "Gemm"), ("B200", "Tcgen05Gemm")])
def test_programs_are_listed_for_a_card_that_is_not_here(card, gemm):
    layer = twofold.nn.Linear(K, N, device="meta")
    found = model_programs(layer, CARDS[card], torch.bfloat16)
    assert {type(program).__name__ for program in found} == {gemm, "QuantizeProgram"}
