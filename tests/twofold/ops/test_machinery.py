"""The ops under PyTorch's dispatch modes, tracers, transforms and lazy views."""

import copy
import functools
import gc

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import twofold
from tests.support import same_bits
from tests.twofold.nn.models import small
from twofold import ops
from twofold.common.dtypes import E4M3

K, N, ROWS = 128, 256, 6
pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


def calls(on):
    """Functions of bf16 x (6, 128), each with the flops of its matrix products."""
    weight, scale = twofold.quantize(torch.randn(2, N, K, device=on), "row")
    square, norm = weight[:, :, :K], torch.randn(K, device=on).bfloat16()
    layer = twofold.nn.Linear.from_quantized(weight[0], scale[0])
    offs, ids = torch.tensor([2, 6], device=on).int(), torch.arange(12, device=on).view(6, 2) % 2
    down, of_down, gemm = square[:, :K].contiguous(), scale[:, :K], 2 * ROWS * N * K

    def multiply(function, x, which=0, *others, **options):
        a, scale_a = twofold.quantize(x, "row")
        return function(a, weight[which].mT, scale_a, scale[which].mT, *others, **options)

    def attend(x):
        heads = x.view(1, 2, ROWS, 64)
        return twofold.attention(heads, heads, heads)

    return {
        "layer": (layer, gemm),
        "scaled_mm": (lambda x: multiply(twofold.scaled_mm, x), gemm),
        "out": (lambda x: multiply(twofold.scaled_mm, x, out=x.new_empty(ROWS, N)), gemm),
        "grouped": (lambda x: multiply(twofold.scaled_grouped_mm, x, slice(2), offs), gemm),
        "gated": (lambda x: multiply(twofold.gated_mm, x), gemm),
        "norm": (lambda x: twofold.rms_norm_quantize(x, norm, "row", eps=0.1)[0], 0),
        "both": (lambda x: twofold.quantize_both(x, "row").data_t, 0),
        "moe": (
            lambda x: twofold.moe(x, weight, down, scale, of_down, ids, ids + 0.5),
            2 * (gemm + gemm // 2),
        ),
        "attention": (attend, 4 * 2 * ROWS * ROWS * 64),
        "matmul": (lambda x: ops.MatmulOp()(x, x.t()), 2 * ROWS * ROWS * K),
        "matvec": (lambda x: ops.MatvecOp()(x, norm), 2 * ROWS * K),
        "softmax": (lambda x: ops.SoftmaxOp()(x), 0),
        "layer_norm": (lambda x: ops.LayerNormOp(K)(x, norm), 0),
        "elu": (lambda x: ops.ElementwiseOp("elu")(x, 0.5), 0),
        "relu": (lambda x: ops.ReluFwdOp(ROWS * K, x.dtype)(x), 0),
    }


NAMES = "layer scaled_mm out grouped gated norm both moe attention matmul matvec softmax"
every_op = pytest.mark.parametrize("name", [*NAMES.split(), "layer_norm", "elu", "relu"])
TRACERS = {
    "make_fx": lambda call, x: make_fx(lambda x: call(x))(x),
    "pre_dispatch": lambda call, x: make_fx(lambda x: call(x), pre_dispatch=True)(x),
    "jit.trace": lambda call, x: torch.jit.trace(lambda x: call(x), x, check_trace=False),
}


def warmed(name, on):
    """The call, once it has been recorded, and two inputs."""
    call, (x, other) = calls(on)[name][0], torch.randn(2, ROWS, K, device=on).bfloat16()
    call(x)
    return call, x, other


@every_op
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_call_follows_its_input(name, tracer, device):
    call, x, other = warmed(name, device)
    traced = TRACERS[tracer](call, x)
    assert same_bits(traced(other), call(other)) and not same_bits(call(x), call(other))


@pytest.mark.parametrize(
    ("convert", "tracer"),
    [
        (twofold.convert, "make_fx"),
        (twofold.convert, "jit.trace"),  # which a training layer refuses
        (twofold.convert_for_training, "make_fx"),
    ],
)
@torch.no_grad()
def test_a_traced_model_follows_its_input(convert, tracer, device):
    convert(model := torch.nn.Sequential(torch.nn.Linear(K, N)).to(device).bfloat16())
    x, other = torch.randn(2, 3, ROWS, K, device=device).bfloat16()
    traced = make_fx(model)(x) if tracer == "make_fx" else torch.jit.trace(model, x)
    assert same_bits(traced(other), model(other))


def test_a_traced_graph_keeps_its_op(device):
    call, x, other = warmed("softmax", device)
    traced = make_fx(call)(x)
    gc.collect()
    assert same_bits(traced(other), call(other))


@every_op
def test_flops_are_counted(name, device):
    (call, flops), x = calls(device)[name], torch.randn(ROWS, K, device=device).bfloat16()
    wanted = call(x)
    with FlopCounterMode(display=False) as counter:
        assert same_bits(call(x), wanted)
    assert counter.get_total_flops() == flops


@pytest.mark.parametrize("form", ["converted", "fused", "frozen", "training"])
def test_a_model_has_the_flops_of_its_float_form(form, device):
    # torch 2.11 cannot count the flops of its own attention with grouped heads.
    plain = small(
        "llama", device, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2
    )
    ids = torch.arange(8, device=device)[None]
    ours, learns = copy.deepcopy(plain), form in ("frozen", "training")
    (twofold.convert_for_training if form == "training" else twofold.convert)(ours)
    if form == "fused":
        twofold.fuse(ours)

    def flops(model):
        if form == "frozen":
            model.requires_grad_(False).get_input_embeddings().requires_grad_()
        with torch.set_grad_enabled(learns), FlopCounterMode(display=False) as counter:
            logits = model(ids).logits
            if learns:
                logits.sum().backward()
        return counter.get_total_flops()

    assert flops(ours) == flops(plain)


@pytest.mark.parametrize("training", [False, True])
def test_a_checkpointing_policy_can_save_a_gemm(training, device):
    model = torch.nn.Sequential(torch.nn.Linear(K, N), torch.nn.GELU(), torch.nn.Linear(N, K))
    (twofold.convert_for_training if training else twofold.convert)(model.to(device).bfloat16())
    x = torch.randn(ROWS, K, device=device).bfloat16().requires_grad_()
    gemms = [torch.ops.twofold.linear.default, torch.ops.twofold.scaled_mm.default]

    def step(saved):
        context = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
        with FlopCounterMode(display=False) as counter:
            y = checkpoint.checkpoint(model, x, use_reentrant=False, context_fn=context)
            x.grad = None
            y.square().sum().backward()
        return x.grad, counter.get_total_flops()

    (dx, saving), (same, recomputing) = step(gemms), step([])
    assert same_bits(dx, same) and recomputing - saving >= 2 * ROWS * N * K


@every_op
def test_a_tangent_is_refused_and_not_lost(name, device):
    call, x, tangent = warmed(name, device)
    wanted, traced = call(x), make_fx(lambda x: call(x))(x)
    with forward_ad.dual_level():
        assert same_bits(call(x), wanted)
        for each in (call, traced):
            with pytest.raises(RuntimeError, match="no forward-mode derivative"):
                each(forward_ad.make_dual(x, tangent))


@every_op
@pytest.mark.parametrize("transform", ["vmap", "jvp", "grad"])
def test_torch_funcs_transforms_are_refused(name, transform, device):
    call, x, other = warmed(name, device)
    with pytest.raises(RuntimeError, match=r"does not work under torch\.func's transforms"):
        if transform == "vmap":
            torch.vmap(call)(torch.stack([x, other]))
        elif transform == "jvp":
            torch.func.jvp(call, (x,), (other,))
        else:
            torch.func.grad(lambda x: call(x).float().sum())(x)


@every_op
def test_negated_views_and_lazy_zeros_are_read_as_their_values(name, device):
    call, x, _ = warmed(name, device)
    negated, traced = torch._neg_view(x), make_fx(lambda x: call(x))(x)
    assert same_bits(call(negated), call(-x)) and same_bits(traced(negated), call(-x))
    zeros = torch._efficientzerotensor(x.shape, dtype=x.dtype, device=device)
    assert same_bits(call(zeros), call(torch.zeros_like(x)))


def test_a_negated_scale_is_read_and_a_negated_out_is_refused(device):
    a, out = torch.ones(16, 16, device=device).to(E4M3), torch.zeros(16, 16, device=device)
    scale = torch.tensor(2j, device=device).conj().imag
    assert (twofold.scaled_mm(a, a.t(), scale.resolve_neg(), 1.0, out=out) == -32).all()
    assert (twofold.scaled_mm(a, a.t(), scale, 1.0, out=out) == -32).all()
    with pytest.raises(ValueError, match="out is written to"), FlopCounterMode(display=False):
        twofold.scaled_mm(a, a.t(), 1.0, 1.0, out=torch._neg_view(out))


def test_a_dtensor_is_refused_by_its_own_name(device):
    from torch import distributed as dist
    from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        x = distribute_tensor(torch.ones(4, K), init_device_mesh(device, (1,)), [Replicate()])
        with pytest.raises(NotImplementedError, match=r"twofold\.softmax.*sharding strategy"):
            ops.SoftmaxOp()(x)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("built_inside", [False, True])
def test_the_other_ops_compile(built_inside, device):
    def make():
        return ops.SoftmaxOp(), ops.BatchNormOp(), ops.ElementwiseOp("mul"), ops.MatmulOp()

    def chain(x, mean, variance, given):
        softmax, norm, times, matmul = given or make()
        return matmul(times(norm(softmax(x), None, None, mean, variance), 3.0), x.t())

    torch.compiler.reset()
    backend, given = (
        "inductor" if device == "cuda" else "aot_eager",
        None if built_inside else make(),
    )
    compiled = torch.compile(chain, fullgraph=not built_inside, backend=backend)
    for rows in (4, 8, 8):
        x, (ours, wanted) = torch.randn(rows, K, device=device), torch.ones(2, 2, K, device=device)
        found = compiled(x, *(running := [each.clone() for each in ours]), given)
        assert same_bits(found, chain(x, *wanted, given))
        assert same_bits(torch.stack(running), wanted) and (wanted != 1).all()
