"""twofold.moe, as its users call it."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

import twofold
from tests.support import launches, same_bits
from twofold.common.device import CARDS
from twofold.common.dtypes import E4M3
from twofold.common.kernel.moe.testing import exact_moe, random_layer, token_errors, with_tokens
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.moe.kernel import HopperMoe
from twofold.ops.moe import MoeOp, layer_moe, programs
from twofold.precompile.programs import moe_programs

GPT_OSS = {"gate": "interleaved", "limit": 1.5, "alpha": 1.702, "up_offset": 1.0, "biased": True}
STATIC = {"input_scale_up": 0.01, "input_scale_down": 0.03}
# (experts, H, I, recipe), and options
LAYERS = {
    "block": ((24, 528, 384, "block"), {}),
    "block-narrow": ((24, 384, 128, "block"), {}),
    "block-straddled": ((24, 256, 192, "block"), {}),
    "block-gpt-oss": ((24, 320, 320, "block"), GPT_OSS),
    "block-no-gate": ((24, 256, 272, "block"), {"gate": None, "activation": "relu2"}),
    "row-fp16": ((24, 272, 208, "row"), {"dtype": torch.float16, "activation": "gelu_tanh"}),
    "row-gpt-oss": ((24, 320, 320, "row"), GPT_OSS),
    "tensor": ((24, 272, 208, "tensor"), {"biased": True, "activation": "gelu"}),
    "tensor-static": ((24, 272, 208, "tensor"), STATIC),
}
RARE = "block-narrow", "row-gpt-oss"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def layer(name="block", device="cuda"):
    sizes, options = LAYERS[name]
    return random_layer(*sizes, device=device, **options)


def moe(args, **changes):
    return twofold.moe(**args._replace(**changes).keywords())


def assert_right(result, args):
    """Each token is the float64 result on quantised activations, but for a few flipped roundings.

    Where the tensor cores' last bit tips the rounding of one of a token's largest activations,
    that token moves by several percent. So the tight bound is on the typical token.
    """
    ways = (E4M3,), (E4M3, args.x.dtype)
    errors = min((token_errors(result, exact_moe(args, way)) for way in ways), key=torch.sum)
    assert result.dtype == args.x.dtype
    assert errors.max() < 0.08, f"token {errors.argmax()} is off by {errors.max()}"
    assert len(live := errors[errors > 0]) < 15 or live.median() < 0.006


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"x": meta(5, 528)}, TypeError, "x must be one of torch.bfloat16, torch.float16"),
        ({"x": meta(1, 5, 528).half()}, ValueError, r"x must have shape \(T, H\)"),
        ({"x": meta(5, 512).half()}, ValueError, r"x must have shape \(T, 528\)"),
        ({"w_up": meta(24, 768, 528)}, TypeError, "w_up must be one of torch.float8"),
        ({"w_up": meta(24, 528, 768, dtype=E4M3)}, ValueError, r"shape \(24, 768, 528\)"),
        ({"gate": None}, ValueError, r"shape \(24, 384, 528\).*gate=None"),
        ({"scale_up": meta(24, 5, 6)}, ValueError, "scale_up of shape .* fits no rule"),
        ({"scale_down": meta(5, 3)}, ValueError, r"scale_down must have shape \(24, N/128"),
        ({"scale_down": 1.0}, TypeError, "scale_down must be a torch.Tensor"),
        ({"topk_ids": meta(5, 2)}, TypeError, "topk_ids must be one of torch.int32"),
        ({"topk_ids": meta(10).int()}, ValueError, r"topk_ids must have shape \(5, top-k\)"),
        ({"topk_weights": meta(5, 3)}, ValueError, r"topk_weights must have shape \(5, 2\)"),
        ({"bias_up": meta(24, 384)}, ValueError, r"bias_up must have shape \(24, 768\)"),
        ({"input_scale_down": meta(24)}, ValueError, "input_scale_down must be one value"),
        ({"expert_map": meta(4).long()}, TypeError, "expert_map must be one of torch.int32"),
        ({"expert_map": meta(4, 2).int()}, ValueError, "expert_map must have one entry"),
        ({"activation": "swish"}, ValueError, "activation must be one of"),
        ({"gate": True}, ValueError, "gate must be one of"),
        ({"granularity": "block"}, ValueError, "granularity must be one of"),
        ({"alpha": 0}, ValueError, "alpha must be finite and positive"),
        ({"limit": "7"}, TypeError, "limit must be a number"),
        ({"granularity": "tensor", "batch_invariant": True}, ValueError, "the other tokens"),
        ({"out": meta(5, 528)}, TypeError, "out must be one of torch.bfloat16"),
        ({"out": meta(4, 528).bfloat16()}, ValueError, r"out must have shape \(5, 528\)"),
        ({"out": meta(1, 528).bfloat16().expand(5, -1)}, ValueError, "out overlaps itself"),
    ],
)
def test_bad_arguments(changes, error, words):
    with pytest.raises(error, match=words):
        moe(with_tokens(layer(device="meta"), 5, 2), **changes)


@pytest.mark.parametrize(
    ("sizes", "tokens", "words"),
    [
        ((1025, 128, 128), 1, "1 to 1024 experts"),
        ((8, 136, 128), 1, "multiples of 16"),
        ((8, 128, 128), 2**30, "too large"),
    ],
)
def test_limits(sizes, tokens, words):
    with pytest.raises(ValueError, match=words):
        moe(with_tokens(random_layer(*sizes, device="meta"), tokens, 2))


@pytest.mark.parametrize("name", ["block", "block-gpt-oss", "tensor", "tensor-static"])
def test_any_count_of_tokens_runs_on_the_programs_that_are_listed(name, fake_gpu):
    experts, counts = layer(name, "cpu"), (*range(1, 40), 100, 300, 1500)
    for tokens in counts:
        moe(with_tokens(experts, tokens, 3))
    listed = programs(CARDS["H100"], *with_tokens(layer(name, "meta"), 1, 1))
    assert {launched.program for launched in fake_gpu.launched} <= set(listed)
    assert fake_gpu.recordings <= 10


@pytest.mark.filterwarnings("error")
def test_blocks_that_may_be_the_gates_and_ups_own_are_refused(fake_gpu):
    args = with_tokens(random_layer(4, 128, 208, device="cpu"), 5, 2)
    layer_moe(**args._asdict())
    moe(args, scale_up=torch.ones(4, 416, 1))
    moe(args, gate="interleaved")
    with pytest.raises(ValueError, match=r"scale_up of shape \(4, 4, 1\).*shape \(4, 416, 1\)"):
        moe(args)

    args = with_tokens(random_layer(4, 128, 192, device="cpu"), 5, 2)
    moe(args)
    with pytest.raises(ValueError, match=r"gate and for up apart.*shape \(4, 384, 1\)"):
        moe(args, scale_up=torch.ones(4, 4, 1))


def test_twofold_compile_covers_any_type_of_routing(fake_gpu):
    experts = layer(device="cpu")
    for tokens, kind in itertools.product((1, 40, 900), (torch.int32, torch.int64)):
        args = with_tokens(experts, tokens, 2)
        moe(args, topk_ids=args.topk_ids.to(kind), topk_weights=args.topk_weights.bfloat16())
    listed = moe_programs(CARDS["H100"], "block", (24, 528, 384), torch.bfloat16)
    assert {launched.program for launched in fake_gpu.launched} <= set(listed)


def test_few_tokens_skip_the_sort(fake_gpu):
    for tokens, sorts in ((1, False), (500, True)):
        fake_gpu.launched.clear()
        moe(with_tokens(layer(device="cpu"), tokens, 3))
        assert ("SortProgram" in {type(x.program).__name__ for x in fake_gpu.launched}) == sorts


def test_a_subclass_chooses_its_own_tiles(fake_gpu):
    class Narrow(HopperMoe):
        def plan(self, problem, card):
            return replace(super().plan(problem, card), down=Config((64, 96)))

    MoeOp({"moe": Narrow})(*with_tokens(layer(device="cpu"), 50, 3))
    assert fake_gpu.launched[-2].program.traits.config.tile == (64, 96)


def test_workspace_grows_with_the_slots_alone(fake_gpu):
    moe(with_tokens(random_layer(1024, 32, 32, device="cpu"), 1000, 2))
    assert sum(x.nbytes for x in fake_gpu.allocated) < 2000 * 32 * 8


def test_one_graph_takes_any_count_of_tokens(fake_gpu):
    graphs, experts = [], layer("block-gpt-oss", "cpu")

    def call(x, ids, weights):
        return moe(experts, x=x, topk_ids=ids, topk_weights=weights)

    compiled = torch.compile(call, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for tokens in (4, 5, 300):
        args = with_tokens(experts, tokens, 3)
        assert compiled(args.x, args.topk_ids, args.topk_weights).shape == args.x.shape
    assert len(graphs) == 2  # Dynamo first takes the size for a constant.


@pytest.mark.L1
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.wide] * (x in RARE)) for x in LAYERS]
)
def test_every_form(name):
    experts = layer(name)
    for tokens in (2, 19, 1500):
        args = with_tokens(experts, tokens, 3)
        args.topk_ids[-1, 1] = -1
        assert_right(moe(args), args)


@pytest.mark.L1
@pytest.mark.smoke
def test_random_routings():
    rng, experts = random.Random(0), layer()
    for _ in range(40):
        tokens, top_k = int(2 ** rng.uniform(0, 11)), rng.choice([1, 2, 3, 8, 10])
        args = with_tokens(experts, tokens, top_k)
        # From one expert for all, with repeats within a token, to mostly no expert.
        low, high = rng.choice([(0, 24), (23, 24), (0, 3), (-3, 27), (-200, 200), (24, 25)])
        ids = torch.randint_like(args.topk_ids, low, high).to(
            rng.choice([torch.int32, torch.int64])
        )
        args = args._replace(topk_ids=ids, topk_weights=args.topk_weights + 0.1)
        if rng.random() < 0.3:
            args = args._replace(expert_map=torch.randint(-9, 30, (26,), device="cuda").int())
        assert_right(moe(args), args)


@pytest.mark.L1
@pytest.mark.parametrize("name", ["block", "tensor"])
@pytest.mark.parametrize("mapped", [False, True])
def test_a_slot_with_no_expert_adds_exactly_zero(name, mapped):
    args = with_tokens(layer(name), 3, 2)
    table = torch.tensor([0, 1, -1, -1], dtype=torch.int32, device="cuda") if mapped else None
    ids = torch.tensor([[0, -1], [-1, -1], [3 if mapped else 24, 2**32]], device="cuda")
    weights = torch.tensor([[1, torch.nan], [torch.inf, 1], [1, 1]], device="cuda")
    args = args._replace(topk_ids=ids, topk_weights=weights, expert_map=table)
    for size in (2**8, 2**16):  # Workspace that is reused holds NaN.
        [torch.full((size,), torch.nan, device="cuda").bfloat16() for _ in range(16)]
    result = moe(args)
    assert_right(result, args)
    assert same_bits(result[1:], torch.zeros_like(result[1:]))


@pytest.mark.L1
@pytest.mark.parametrize("tokens", [2, 300])
def test_a_nan_stays_in_its_token(tokens):
    args = with_tokens(layer(), tokens, 3)
    clean = moe(args)
    args.x[0, 7] = torch.nan
    result = moe(args)
    assert result[0].isnan().all()
    assert same_bits(result[1:], clean[1:])


@pytest.mark.L1
@pytest.mark.parametrize("tokens", [2, 40, 2000])
def test_repeats_have_the_same_bits(tokens):
    args = with_tokens(layer(), tokens, 8)
    first = moe(args)
    assert all(same_bits(moe(args), first) for _ in range(20))


@pytest.mark.L1
@pytest.mark.parametrize("name", ["block", "row-fp16"])
def test_batch_invariance(name):
    args = with_tokens(layer(name), 2000, 3)._replace(batch_invariant=True)
    whole = moe(args)
    for tokens in (1, 2, 31, 32, 200, 512):
        some = {name: getattr(args, name)[-tokens:] for name in ("x", "topk_ids", "topk_weights")}
        assert same_bits(moe(args, **some), whole[-tokens:])


@pytest.mark.L1
@pytest.mark.parametrize("tokens", [1, 200])
def test_a_cuda_graph_follows_new_routing(tokens):
    args = with_tokens(layer(), tokens, 3)
    moe(args)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(3):  # Each call reuses the last one's workspace while that may still run.
            args.topk_ids.add_(5).remainder_(24)
            result = moe(args)
    for _ in range(3):
        args.x.normal_()
        graph.replay()
        assert_right(result, args)


@pytest.mark.L1
def test_layers_back_to_back_equal_layers_run_one_by_one():
    experts = layer()
    routings = [with_tokens(experts, tokens, 3) for tokens in (1, 1, 40, 40, 40, 700, 700)]
    expected = [(moe(args), torch.cuda.synchronize())[0] for args in routings]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [moe(args) for args in routings]
    for _ in range(50):
        graph.replay()
        assert all(map(same_bits, results, expected))


@pytest.mark.L1
def test_compiled():
    def call(x, ids, weights):
        return moe(experts, x=x + 1, topk_ids=ids, topk_weights=weights)

    experts, compiled = layer(), torch.compile(call, fullgraph=True, dynamic=True)
    for tokens in (5, 300):
        args = with_tokens(experts, tokens, 3)
        routed = args.x, args.topk_ids, args.topk_weights
        assert same_bits(compiled(*routed), call(*routed))


@pytest.mark.L1
@pytest.mark.parametrize("tokens", [2, 150])
def test_views_and_out(tokens):
    args = with_tokens(layer(), tokens, 3)
    args = args._replace(scale_up=args.scale_up.bfloat16())
    expected = moe(args, scale_up=args.scale_up.float())

    def inside(x, start):
        buffer = x.new_ones(*x.shape[:-1], x.shape[-1] + 32)
        return buffer, buffer[..., start : start + x.shape[-1]].copy_(x)

    for start in (16, 1):  # in place, and through copies
        names = "x", "w_up", "w_down", "scale_down", "topk_ids", "topk_weights"
        buffer, out = inside(torch.ones_like(args.x), start)
        moe(args, out=out, **{name: inside(getattr(args, name), start)[1] for name in names})
        assert same_bits(buffer, inside(expected, start)[0])
    assert same_bits(moe(args, out=args.x), expected)


@pytest.mark.L1
def test_nothing_to_do():
    assert moe(with_tokens(layer(), 0, 3)).shape == (0, 528)
    assert not moe(with_tokens(layer(), 4, 0)).any()


@pytest.mark.L1
def test_100_000_tokens():
    args = with_tokens(random_layer(24, 2816, 128), 100_000, 8)  # y has over 2^31 elements
    some = {name: getattr(args, name)[::97] for name in ("x", "topk_ids", "topk_weights")}
    assert_right(moe(args)[::97], args._replace(**some))


@pytest.mark.L1
@pytest.mark.alone
def test_five_launches_and_no_copy():
    args = with_tokens(layer(), 1500, 3)
    assert len(launches(lambda: moe(args))) == 5
