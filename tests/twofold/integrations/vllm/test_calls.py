"""The second half: on the GPU, the calls that the first half saw inside vLLM."""

import pytest
import torch

import twofold
from tests.emulation import emulated_kernels
from tests.packed import KINDS, drawn
from tests.support import CUDA, randn, same_bits
from tests.twofold.integrations.vllm import emulation, recording
from twofold import precompile
from twofold.common import program
from twofold.common.device import CARDS, card_of
from twofold.common.gemm.problem import Problem, Variant
from twofold.common.reference import relative_error
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.hopper.kernel.gemm.driver import Gemm
from twofold.integrations.vllm import calls
from twofold.ops import moe

LINES = [line.partition(" ") for line in recording.FILE.read_text().splitlines()]
CASES = {name: [call for case, _, call in LINES if case == name] for name, _, _ in LINES}
USUAL = [name for name in CASES if any(x in name for x in ("two_ranks", "invariant", "fbgemm"))]


def filled(text, seed=0, device=CUDA):
    function, args = recording.rebuilt(text, device)
    fill(function, args, seed)
    return function, args


def fill(function, args, seed):
    torch.manual_seed(seed)
    if function == "dense":
        x, stacks = args[0], [calls.Stack(*args[1:5])]
    elif function == "dense_of_quantized":
        x, stacks = args[0], [calls.Stack(args[2], args[3], args[1], args[4])]
    else:
        _, x, *stacks, ids, shares, expert_map, _, _ = args
        held = len(stacks[0].weight)
        every = held if expert_map is None else len(expert_map)
        ids.copy_(torch.rand(len(ids), every).argsort()[:, : ids.shape[1]])
        ids[0, 0] = every - 1  # so that a lone token has an expert on this rank
        shares.uniform_(0.2, 1)
        if expert_map is not None:  # as on the last rank
            expert_map.copy_((torch.arange(every) - (every - held)).clamp(-1))
    x.copy_(torch.randn(x.shape))
    for weight, scale, input_scale, bias in stacks:
        weight.copy_(torch.randn(weight.shape))
        scale.uniform_(0.03, 0.09)
        if input_scale is not None:
            input_scale.fill_(0.05)
        if bias is not None:
            bias.normal_()


def call(function, args):
    return getattr(calls, function)(*args)


def assert_right(result, function, args):
    result = result.clone()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls, "linear", emulation.linear)
        patch.setattr(calls, "scaled_mm", emulation.scaled_mm)
        patch.setattr(moe, "moe", emulation.moe)
        expected = call(function, args).double()
    # Between the experts' GEMMs, a value near a tie may be rounded to the next FP8 number.
    assert relative_error(result, expected) < (3e-2 if function == "experts" else 4e-3)


def test_a_dense_call_is_right_on_emulated_kernels():
    text = next(x for x in CASES["test_batch_invariant_mode"] if x.startswith('["dense"'))
    with emulated_kernels():
        function, args = filled(text, device=torch.device("cpu"))
        assert_right(call(function, args), function, args)


@pytest.mark.L1
@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=() if x in USUAL else pytest.mark.wide) for x in CASES]
)
def test_eagerly_in_a_graph_and_compiled(case):
    for text in CASES[case]:
        function, args = filled(text)
        eager = call(function, args).clone()
        assert_right(eager, function, args)

        torch.compiler.reset()
        assert same_bits(
            torch.compile(call, fullgraph=True, backend="aot_eager")(function, args), eager
        )

        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = call(function, args)
        fill(function, args, seed=1)
        graph.replay()
        assert_right(result, function, args)


@pytest.mark.L1
@pytest.mark.parametrize("function", ["dense", "experts"])
def test_under_inductor_with_any_number_of_tokens(function):
    texts = [
        x for x in CASES["test_two_ranks[qwen3_moe-fp8-False]"] if x.startswith(f'["{function}')
    ]
    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    for text in texts:
        assert_right(compiled(*(both := filled(text))), *both)


@pytest.mark.L1
@pytest.mark.parametrize(
    "layout", ["mxfp4", pytest.param("int4-128-bfloat16", marks=pytest.mark.wide)]
)
def test_packed_weights(layout):
    torch.manual_seed(0)
    scaling, x = calls.Scaling(layout.split("-")[0], False, False), randn(24, 256)
    shapes = (768, 256), (4, 512, 256), (4, 256, 256)
    dense, up, down = (twofold.pack(**drawn(each, **KINDS[layout])).to(CUDA) for each in shapes)
    rounded = twofold.dequantize(*twofold.quantize(x, "1x128")).double()
    expected = rounded @ dense.dequantize(torch.float64).T
    assert relative_error(calls.packed_dense(x, dense, None, scaling), expected) < 4e-3

    shares, ids = torch.rand(24, 4, device=CUDA).topk(2)
    stacks = (calls.Stack(each, None, None, None) for each in (up, down))
    found = calls.experts(None, x, *stacks, ids.int(), shares, None, scaling, {})
    hidden = emulation.activate(
        torch.einsum("th,tknh->tkn", rounded, up.dequantize().double()[ids])
    )
    expected = torch.einsum(
        "tk,tki,tkhi->th", shares.double(), hidden, down.dequantize().double()[ids]
    )
    assert relative_error(found, expected) < 4e-2  # The hidden values are rounded to FP8.


@pytest.mark.parametrize("weights", ["tensor", "row", "block"])
def test_activations_that_vllm_quantises_have_their_kernels_listed(weights):
    scaling, card = calls.Scaling(weights, weights == "tensor", False), CARDS["H100"]
    found = calls.dense_programs(card, (768, 256), torch.bfloat16, False, scaling)
    problem = Problem.packed(1, 768, 256, 1, Variant().with_recipe(weights))
    plain = {x for x in found if isinstance(x, Gemm) and not x.traits.variant.prologue}
    assert plain == set(HopperGemm().programs(card, problem))


@pytest.mark.L1
@pytest.mark.wide
def test_nothing_compiles_after_start_up(monkeypatch):
    scaling, card = calls.Scaling("tensor", False, False), card_of(0)
    precompile.load_all(calls.dense_programs(card, (768, 256), torch.bfloat16, False, scaling), 0)
    monkeypatch.setattr(program, "build", lambda *_: pytest.fail("a kernel was not loaded"))
    weight = torch.ones(768, 256, device=CUDA).to(torch.float8_e4m3fn).t()
    for rows in (1, 17, 100, 1000, 5000):
        x = torch.ones(rows, 256, dtype=torch.bfloat16, device=CUDA)
        assert (
            calls.dense(x, weight, torch.ones((), device=CUDA), None, None, scaling) == 256
        ).all()
