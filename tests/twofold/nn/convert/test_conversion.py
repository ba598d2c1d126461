import gc
import re
import weakref

import pytest
import torch
from accelerate import init_empty_weights
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from safetensors.torch import load_file, save_file
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import twofold
from tests.support import CUDA, label, randn, same_bits
from tests.twofold.nn.emulation import emulated
from tests.twofold.nn.models import small, tokens, typical_error
from twofold.benchmark.generation import Decoding
from twofold.common.bench import timing
from twofold.common.formats import RECIPES
from twofold.common.reference import relative_error
from twofold.nn import Linear
from twofold.nn.convert.calibration import input_scales

L1 = pytest.mark.L1
HEAD = {"lm_head": "it is the output head"}


def chain(device="meta", width=256, depth=3):
    layers = (nn.Linear(width, width, device=device, dtype=torch.bfloat16) for _ in range(depth))
    return nn.Sequential(*layers)


@pytest.mark.parametrize(
    ("kind", "count"),
    [("llama", 14), ("qwen2", 14), ("qwen3_moe", 10), ("gpt_oss", 10), ("gpt2", 8), ("falcon", 8)],
)
@pytest.mark.filterwarnings("error:convert left")
def test_all_but_the_head_is_converted(kind, count):
    model = small(kind, "meta")
    converted, skipped = twofold.convert(model)
    assert (len(converted), skipped) == (count, HEAD)
    assert [name for name, x in model.named_modules() if type(x) is nn.Linear] == ["lm_head"]
    assert not any(x.training for x in model.modules())
    again = twofold.convert(model)
    assert again == ([], dict.fromkeys(converted, "it is FP8 already") | HEAD)


def test_skip_and_include():
    model = small("llama", "meta", num_hidden_layers=11)
    report = twofold.convert(model, skip=["layers.1", "[kv]_proj", "mlp.*"], include="lm_head")
    kept = {f"model.layers.{i}.self_attn.{x}_proj" for i in (0, *range(2, 11)) for x in "qo"}
    assert set(report.converted) == kept | {"lm_head"}
    assert report.skipped["model.layers.1.self_attn.q_proj"] == "it matches 'layers.1' in skip"
    with pytest.warns(UserWarning, match="'proj' in skip matches no module"):
        twofold.convert(model, skip="proj")


def test_each_reason_is_given():
    class Odd(nn.Linear):
        pass

    with torch.device("meta"):
        model = nn.ModuleDict({name: nn.Linear(16, 16) for name in ("a", "b", "c", "gate", "head")})
        model.update({"odd": Odd(16, 16), "wide": nn.Linear(16, 16).double(), "again": model.c})
        model.update({"encoder": nn.TransformerEncoderLayer(16, 2)})
        model["experts"] = nn.ParameterDict({"stack": torch.empty(2, 16, 16)})
    model.b.weight = model.a.weight
    with pytest.warns(UserWarning, match="left 100% .* TransformerEncoderLayer reads"):
        converted, skipped = twofold.convert(model)
    assert converted == ["c", "again"]
    assert isinstance(model.c, Linear)
    assert model.c is model.again
    reasons = {
        "a": "tied", "b": "tied", "gate": "router", "head": "head", "odd": "Odd", "wide": "float64",
        "encoder.self_attn.out_proj": "reads", "encoder.linear1": "reads",
        "encoder.linear2": "reads", "experts": "not known",
    }  # fmt: skip
    assert skipped.keys() == reasons.keys()
    assert all(word in skipped[name] for name, word in reasons.items())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"recipe": "mx"}, "recipe must be one of"),
        ({"skip": [3]}, "skip must be names or patterns"),
        ({"recipe": "tensor", "batch_invariant": True}, "depends on the whole batch"),
        ({"calibrate": []}, "calibrate has no batch"),
        ({"calibrate": torch.ones(2, 256)}, "such as [batch]"),
        ({"calibrate": [torch.ones(2, 256).bfloat16() / 0]}, "gives 0 an input that is not finite"),
    ],
)
def test_bad_options_change_nothing(options, words):
    model = chain("cpu")
    with pytest.raises((TypeError, ValueError), match=re.escape(words)):
        twofold.convert(model, **options)
    assert all(type(x) is nn.Linear and x.training and not x._forward_pre_hooks for x in model)


def test_a_lone_layer_is_refused():
    with pytest.raises(ValueError, match="from_float"):
        twofold.convert(nn.Linear(16, 16))


def test_real_weights_need_a_gpu(no_gpu):
    with pytest.raises(RuntimeError, match="quantising a weight needs a CUDA GPU"):
        twofold.convert(chain("cpu"))


def test_calibration_finds_the_largest_inputs():
    model, x = chain("cpu"), torch.randn(3, 5, 256).bfloat16()
    scales = input_scales(model, ["0", "1"], iter([x[0], (x[1],), {"input": x[2]}, x[:0]]))
    assert scales["0", 0] == x.float().abs().max() / 448
    assert scales["1", 0] == max(model[0](each).float().abs().max() for each in x) / 448


def test_calibration_sees_inside_experts():
    model, seen = small("qwen3_moe", num_hidden_layers=1), []
    name = "model.layers.0.mlp.experts"
    found = input_scales(model, [name], [tokens("cpu")])[name, 1]
    experts = model.get_submodule(name)
    gate = experts._apply_gate
    experts._apply_gate = lambda x: seen.append(gate(x)) or seen[-1]
    model.set_experts_implementation("batched_mm")
    model(tokens("cpu"))
    assert float(found) == pytest.approx(seen[0].abs().max().item() / 448, rel=0.02)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_nothing_keeps_a_float_weight(kind):
    model = small(kind, "meta")
    weights = [weakref.ref(x) for name, x in model.named_parameters() if "_proj" in name]
    gc.disable()
    try:
        twofold.convert(model)
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_a_state_fills_an_empty_model():
    with init_empty_weights():
        model = small("qwen3_moe")
    twofold.convert(model, "block")
    state = {
        key: torch.ones(x.shape).to(x.dtype) if x.is_meta else x
        for key, x in model.state_dict().items()
    }
    model.load_state_dict(state, assign=True)
    assert not any(x.is_meta for x in (*model.parameters(), *model.buffers()))
    assert model.model.layers[1].mlp.experts.up.weight_scale.tolist() == [[[1, 1], [1, 1]]] * 12


@pytest.mark.parametrize("grad", [False, True])
def test_layers_and_experts_trace_as_one_graph(grad):
    torch.compiler.reset()
    block, graphs = small("qwen3_moe", "meta").model.layers[0].mlp, []
    twofold.convert(model := nn.Sequential(chain(depth=1), block))
    compiled = torch.compile(
        model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or (lambda *_: [None])
    )
    with torch.set_grad_enabled(grad):
        compiled(torch.empty(2, 5, 256, dtype=torch.bfloat16, device="meta", requires_grad=grad))
    nodes = [graphs[0].print_readable(False).count(f"twofold.{x}") for x in ("linear", "moe")]
    assert nodes == ([3, 0] if grad else [1, 1])


@L1
@pytest.mark.parametrize(
    ("kind", "recipe", "static"),
    [
        *((kind, recipe, False) for kind in ("llama", "qwen3_moe") for recipe in RECIPES),
        ("llama", "tensor", True),
        ("qwen3_moe", "row", True),
        ("gpt_oss", "row", False),
    ],
    ids=label,
)
@torch.no_grad()  # With a gradient, experts run step by step and round once more.
def test_logits_match_an_emulation(kind, recipe, static):
    source, model, ids = small(kind, CUDA), small(kind, CUDA), tokens(CUDA)
    batches = [tokens(CUDA, length=40), {"input_ids": ids}] if static else None
    names = twofold.convert(model, recipe, calibrate=batches).converted
    twin = emulated(source, names, recipe, static and input_scales(source, names, batches))

    def compare(name):
        def hook(module, args, y):
            assert relative_error(y, twin.get_submodule(name)(*args).double()) < limit, name

        limit = 0.02 if name.endswith("experts") else 0.002  # Experts round to FP8 once more.
        return hook

    for name in names:
        model.get_submodule(name).register_forward_hook(compare(name))
    ours, emulation, plain = (each(ids).logits for each in (model, twin, source))
    # A last bit can tip a rounding to FP8, so over many layers the two drift apart.
    drift, effect = typical_error(ours, emulation), typical_error(plain, emulation)
    print(f"{kind} {recipe}: {drift:.3f} from the emulation, where bf16 is {effect:.3f} from it")
    assert drift < 0.7 * effect


@L1
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt2"])
def test_generate(kind):
    model, ids = small(kind, CUDA), tokens(CUDA)
    before = model(ids).logits
    twofold.convert(model)
    logits = model(ids).logits
    assert typical_error(logits, before) < 0.1
    made = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4)
    assert made.shape == (2, 28)
    assert logits[:, -1].gather(1, made[:, 24:25]).allclose(logits[:, -1].amax(1, True), atol=0.02)
    logits.sum().backward()
    assert model.get_input_embeddings().weight.grad.isfinite().all()


@L1
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_graph_decodes_as_eager_does(kind):
    twofold.convert(model := small(kind, CUDA))
    eager, captured, logits = Decoding(model, 3), Decoding(model, 3), []
    graph = timing.capture([lambda: logits.append(captured())])
    assert same_bits(logits[0], eager())
    for _ in range(4):
        graph.replay()
        assert same_bits(logits[-1], eager())


@L1
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@torch.no_grad()
def test_a_model_compiles_as_one_graph(kind):
    torch.compiler.reset()
    twofold.convert(model := small(kind, CUDA, num_hidden_layers=1))
    backend = CompileCounterWithBackend("inductor")
    compiled = torch.compile(lambda ids: model(ids).logits, fullgraph=True, backend=backend)
    for length in (24, 9):
        torch._dynamo.maybe_mark_dynamic(ids := tokens(CUDA, length=length), 1)
        # Inductor keeps more bits between operators, which tips some roundings to FP8.
        assert typical_error(compiled(ids), model(ids).logits) < 0.06
    assert backend.frame_count == 1


@L1
def test_a_converted_model_is_stored_and_restored(tmp_path):
    model, fresh, ids = small("qwen3_moe", CUDA), small("qwen3_moe", CUDA), tokens(CUDA)
    twofold.convert(model, calibrate=[ids])
    save_file(model.state_dict(), tmp_path / "x")
    twofold.convert(fresh)
    fresh.load_state_dict(load_file(tmp_path / "x"))
    assert same_bits(fresh(ids).logits, model(ids).logits)


@L1
def test_hooks_stay_in_force():
    model, seen = chain(CUDA), []
    add_hook_to_module(model[0], AlignDevicesHook(CUDA))
    handle = model[1].register_forward_hook(lambda module, *_: seen.append(type(module)))
    twofold.convert(model)
    model(randn(2, 256).cpu())
    handle.remove()
    model(randn(2, 256))
    assert seen == [Linear]


@L1
@pytest.mark.parametrize("recipe", RECIPES)
def test_memory_grows_by_less_than_a_layer(recipe):
    gc.collect()
    model, layer = chain(CUDA, 2048, 6), 2 * 2048**2
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    twofold.convert(model, recipe)
    assert torch.cuda.max_memory_allocated() - before < 0.52 * layer
    assert before - torch.cuda.memory_allocated() > 0.48 * 6 * layer


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model: model.tie_weights(), "tie_weights"),
        (lambda model: model.resize_token_embeddings(520), "resize the embeddings first"),
    ],
)
@torch.no_grad()
def test_a_converted_head_cannot_be_tied_or_resized(place, change, words):
    twofold.convert(model := small("qwen2", place, num_hidden_layers=1), include="lm_head")
    before = model(tokens(place, 1, 2)).logits
    with pytest.raises(ValueError, match=words):
        change(model)
    model.initialize_weights()
    assert model.get_input_embeddings().num_embeddings == 512
    assert torch.equal(model(tokens(place, 1, 2)).logits, before)
