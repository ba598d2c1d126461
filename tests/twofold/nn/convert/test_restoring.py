import copy
import io

import pytest
import torch

import twofold
from tests.support import ROOT, same_bits
from tests.twofold.nn.emulation import emulated_kernels
from tests.twofold.nn.models import small, tokens, typical_error
from tests.twofold.nn.toys import mixture
from twofold.common.formats import RECIPES
from twofold.nn import Linear


def assert_same_state(model, state):
    found = model.state_dict()
    assert found.keys() == state.keys()
    assert all(same_bits(found[key], state[key]) for key in state)


@pytest.mark.parametrize("recipe", RECIPES)
@torch.no_grad()
def test_a_pickle_of_the_first_release_runs(place, recipe):
    old = torch.load(ROOT / "tests/twofold/nn/model-v1.pt", weights_only=False)[recipe].to(place)
    model, x = (each.to(place) for each in mixture())
    assert typical_error(old(x), model(x)) < 0.15
    twofold.convert(model, recipe, batch_invariant=recipe == "row")
    model.load_state_dict(old.state_dict())
    assert same_bits(old(x), model(x))


@pytest.mark.parametrize(
    ("kind", "then", "now"),
    [
        ("falcon", {"skip": "*"}, {}),  # These two are as the first release left them.
        ("llama4_text", {"skip": "experts"}, {}),
        ("qwen3_moe", {"skip": ["experts", "q_proj"]}, {}),
        ("gpt_oss", {}, {"skip": ["experts", "q_proj"]}),
        ("gpt2", {"include": "lm_head"}, {"skip": "c_fc"}),
    ],
)
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.filterwarnings("ignore:.*were saved in float")
@torch.no_grad()
def test_the_state_decides_which_layers_are_fp8(kind, then, now, assign):
    saved, fresh = (small(kind, num_hidden_layers=1) for _ in range(2))
    for x in fresh.parameters():
        x.fill_(1)
    with emulated_kernels():
        twofold.convert(saved, **then)
        twofold.convert(fresh, **now)
        fresh = copy.deepcopy(fresh)
        fresh.load_state_dict(state := saved.state_dict(), assign=assign)
        assert_same_state(fresh, state)
        ids = tokens("cpu", 1, 4)
        assert same_bits(fresh(ids).logits, saved(ids).logits)


def test_a_layer_that_cannot_be_fp8_gets_its_values():
    saved, fresh, name = small("mamba"), small("mamba"), "backbone.layers.0.mixer.dt_proj"
    with emulated_kernels():
        twofold.convert(saved)
        saved.set_submodule(name, layer := Linear.from_float(saved.get_submodule(name)))
        twofold.convert(fresh)
    fresh.load_state_dict(saved.state_dict())
    expected = twofold.dequantize(layer.weight, layer.weight_scale, torch.bfloat16)
    assert same_bits(fresh.get_submodule(name).weight, expected)


def test_a_float_state_is_refused_and_a_float_layer_is_announced():
    (model, _), (partly, _) = mixture(), mixture()
    state = copy.deepcopy(model.state_dict())
    with emulated_kernels():
        twofold.convert(model)
        twofold.convert(partly, skip="last")
    torch.save(model, file := io.BytesIO())
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with pytest.raises(RuntimeError, match=r"load a float state before twofold\.convert"):
        model.load_state_dict(state)
    with pytest.warns(UserWarning, match="such as last, were saved in float"):
        model.load_state_dict(partly.state_dict())
    assert_same_state(model, partly.state_dict())
