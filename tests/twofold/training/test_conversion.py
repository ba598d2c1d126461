import copy
import pickle

import pytest
import torch

import twofold
from tests.twofold.nn.models import small, tokens
from tests.twofold.nn.toys import mixture
from twofold.common.reference import relative_error
from twofold.training import convert_for_training


def test_parameters_keys_and_hooks_stay():
    model = small("qwen3_moe", "meta")
    before, modules = dict(model.named_parameters()), list(model.modules())
    served = twofold.convert(copy.deepcopy(model), skip="q_proj")
    assert convert_for_training(model, skip="q_proj") == served
    assert "model.layers.0.mlp.experts" in served.converted and "lm_head" in served.skipped
    assert list(model.state_dict()) == list(before) and list(model.modules()) == modules
    assert all(x is before[name] for name, x in model.named_parameters())
    layer = model.model.layers[0].self_attn.k_proj
    assert isinstance(layer, torch.nn.Linear) and "recipe='block'" in repr(layer)
    assert twofold.convert(model, skip="q_proj") == served


def test_a_second_call_changes_the_recipe():
    layer = torch.nn.Linear(4, 4)
    convert_for_training(layer)
    kind = type(layer)
    assert convert_for_training(layer, "row").converted == [""]
    assert (type(layer), layer.recipe) == (kind, "row")


def test_batch_invariant_experts_can_be_pickled():
    model, _ = mixture()
    convert_for_training(model, batch_invariant=True)
    assert pickle.loads(pickle.dumps(model)).experts._served[0].moe_arguments()


def test_copies_and_pickles_stay_converted():
    mlp = small("qwen3_moe").model.layers[0].mlp
    convert_for_training(mlp, "row")
    for twin in (copy.deepcopy(mlp), pickle.loads(pickle.dumps(mlp))):
        assert (type(twin.experts), twin.experts.recipe) == (type(mlp.experts), "row")
        assert torch.equal(twin.experts.down_proj, mlp.experts.down_proj)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"model": {}}, TypeError, "model must be a torch.nn.Module"),
        ({"recipe": "mx"}, ValueError, "recipe must be one of"),
        ({"skip": 3}, TypeError, "skip must be"),
        ({"recipe": "tensor", "batch_invariant": True}, ValueError, "depends on the whole batch"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        convert_for_training(**{"model": torch.nn.Linear(4, 4)} | arguments)


def test_a_model_that_would_stay_in_float_gets_a_warning():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    model[0].forward = lambda x: x
    with pytest.warns(UserWarning, match="no layer will train in FP8.*has been replaced"):
        convert_for_training(model)


def test_accelerates_hook_calls_the_new_forward(device):
    from accelerate.hooks import ModelHook, add_hook_to_module

    layer = torch.nn.Linear(384, 256, device=device).bfloat16()
    hooked = add_hook_to_module(copy.deepcopy(layer), ModelHook())
    convert_for_training(torch.nn.ModuleList([layer, hooked]))
    x = torch.randn(129, 384, device=device).bfloat16()
    assert torch.equal(hooked(x), layer(x))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_models_gradients_are_close_to_fp32s(kind, device):
    exact = small(kind, num_hidden_layers=1).to(device).float()
    convert_for_training(model := copy.deepcopy(exact))
    model.gradient_checkpointing_enable()
    for each in (exact, model):
        each(ids := tokens(device), labels=ids).loss.backward()
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert 0 < relative_error(ours.grad, theirs.grad.double()) < 0.15


def test_a_second_call_does_not_report_a_layer_in_fp8_as_left_in_float():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    convert_for_training(model)
    assert convert_for_training(model, "row", skip="0").skipped == {"0": "it trains in FP8 already"}
    assert model[0].recipe == "block"


def test_accelerates_hook_neither_hides_a_replaced_forward_nor_passes_for_one():
    from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module

    replaced, unhooked = model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    replaced.forward = torch.neg
    for layer in model:
        add_hook_to_module(layer, ModelHook())
    remove_hook_from_module(unhooked)
    assert convert_for_training(model) == (["1"], {"0": "its forward method has been replaced"})
    assert replaced(torch.ones(())) == -1
    assert unhooked.forward.__func__ is type(unhooked).forward


class Configured(torch.nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)

    def init_weights(self):
        torch.nn.init.eye_(self.weight)


class Capped(Configured):
    def forward(self, x):
        return super().forward(x).tanh()


def test_a_subclass_trains_in_fp8_if_it_inherits_its_forward(device):
    model = torch.nn.Sequential(Configured(128), Capped(128)).to(device)
    report = convert_for_training(model)
    assert (report.converted, list(report.skipped)) == (["0"], ["1"])
    (layer := pickle.loads(pickle.dumps(model[0]))).init_weights()
    x = torch.randn(9, 128, device=device)
    assert 0.001 < relative_error(layer(x) - layer.bias, x.double()) < 0.05
