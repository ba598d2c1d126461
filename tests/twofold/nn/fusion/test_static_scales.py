"""q, k and v share one GEMM only while their static scales are equal, however those change."""

import contextlib
import copy
from unittest.mock import patch

import pytest
import torch

from tests.support import CUDA, same_bits
from tests.twofold.nn.emulation import emulated_kernels
from tests.twofold.nn.fusion.test_fuse import ATTENTION, MLP, assert_alike, pair
from tests.twofold.nn.models import tokens, typical_error
from twofold.nn import Linear
from twofold.nn.fusion import modules, scales


def loads(model, name):
    state = copy.deepcopy(model.state_dict())
    state[f"{name}.input_scale"] /= 30
    model.load_state_dict(state)


EDITS = {
    "in place": lambda model, name: model.get_submodule(name).input_scale.div_(30),
    "through data": lambda model, name: model.get_submodule(name).input_scale.data.div_(30),
    "by loading": loads,
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_scales_that_come_to_differ_are_followed(place, edit, mode):
    with mode():
        plain, fused = pair(device=place, static=True)
        for name in (f"{ATTENTION}.v_proj", f"{MLP}.gate_proj"):
            assert_alike(fused, plain, place)
            for model in (plain, fused):
                EDITS[edit](model, name)
        assert_alike(fused, plain, place)


@torch.no_grad()
def test_copying_into_the_state_keeps_it_fused(place):
    (_, fused), (other, _) = (pair(device=place, static=True, seed=seed) for seed in (0, 1))
    fused(tokens(place))
    for x, new in zip(fused.state_dict().values(), other.state_dict().values(), strict=True):
        x.copy_(new)
    assert_alike(fused, other, place)
    with contextlib.ExitStack() as stack:
        spies = [
            stack.enter_context(patch.object(owner, name, wraps=getattr(owner, name)))
            for owner, name in ((modules, "norm_linear"), (modules, "gated_mlp"), (scales, "watch"))
        ]
        fused(tokens(place))
    assert [spy.call_count for spy in spies] == [1, 1, 0]  # and the scales are not read again


@torch.no_grad()
def test_compiled_code_gives_each_layer_its_own_scale(fake_gpu):
    with emulated_kernels():
        _, model = pair(static=True)
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        model.model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    compiled(tokens("cpu"), use_cache=False)
    assert graphs[0].count("twofold.linear.") == 7


def captured(function):
    function()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function()
    return lambda: graph.replay() or result


@pytest.mark.L1
@torch.no_grad()
def test_a_graph_follows_scales_that_come_to_differ():
    plain, fused = (model.get_submodule(MLP) for model in pair(device=CUDA, static=True))
    x = torch.randn(8, 256, dtype=torch.bfloat16, device=CUDA)
    replay = captured(lambda: fused(x))
    for mlp in (plain, fused):
        mlp.up_proj.input_scale /= 30
    assert typical_error(replay(), plain(x)) < 0.01


def test_a_static_scale_keeps_its_memory_through_a_dynamic_state():
    weight = torch.ones(16, 16).to(torch.float8_e4m3fn)
    layer, dynamic, other = (
        Linear.from_quantized(weight, 1.0, input_scale=scale) for scale in (0.5, None, 2.0)
    )
    address = layer.input_scale.data_ptr()
    layer.load_state_dict(dynamic.state_dict())
    assert layer.state_dict().keys() == dynamic.state_dict().keys()
    assert address not in [x.data_ptr() for x in [torch.zeros(()) for _ in range(64)]]
    layer.load_state_dict(other.state_dict())
    assert layer.input_scale.data_ptr() == address
    assert same_bits(layer.input_scale, other.input_scale)
