import copy

import pytest
import torch

import twofold
from tests.emulation import emulated_kernels
from tests.support import same_bits
from twofold.common.reference import relative_error

diffusers = pytest.importorskip("diffusers")
from tests.twofold.integrations.diffusion_models import tiny  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:convert left", "ignore:Already found a `peft")


@pytest.fixture(autouse=True)
def _emulated():
    torch.manual_seed(0)
    with torch.no_grad(), emulated_kernels():
        yield


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=32, pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )  # fmt: skip
    ids = torch.zeros(16, 3), torch.zeros(4, 3)
    texts = torch.randn(1, 4, 32), torch.randn(1, 32)
    return model.eval(), (torch.randn(1, 16, 16), *texts, torch.ones(1), *ids)


def wan():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=16, in_channels=4, out_channels=4, text_dim=16,
        freq_dim=16, ffn_dim=32, num_layers=1, rope_max_seq_len=32,
    )  # fmt: skip
    return model.eval(), (torch.randn(1, 4, 2, 4, 4), torch.ones(1), torch.randn(1, 4, 16))


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32,), layers_per_block=1, cross_attention_dim=16,
        down_block_types=("CrossAttnDownBlock2D",), up_block_types=("CrossAttnUpBlock2D",),
    )  # fmt: skip
    return model.eval(), (torch.randn(1, 4, 4, 4), 1, torch.randn(1, 4, 16))


def kandinsky5():
    model = diffusers.Kandinsky5Transformer3DModel(
        in_text_dim=16, in_text_dim2=16, time_dim=16, model_dim=32, ff_dim=32, num_text_blocks=1,
        num_visual_blocks=1, axes_dims=(4, 4, 8),
    )  # fmt: skip
    conditions = torch.randn(1, 4, 16), torch.ones(1), torch.randn(1, 16)
    places = [torch.arange(2)] * 3, torch.arange(4)
    return model.eval(), (torch.randn(1, 2, 4, 4, 4), *conditions, *places)


def anyflow():
    model = diffusers.AnyFlowTransformer3DModel(
        num_attention_heads=2, attention_head_dim=16, in_channels=4, out_channels=4, text_dim=16,
        freq_dim=16, ffn_dim=32, num_layers=1, rope_max_seq_len=32,
    )  # fmt: skip
    times = torch.ones(1, 2), torch.zeros(1, 2)
    return model.eval(), (torch.randn(1, 2, 4, 4, 4), *times, torch.randn(1, 4, 16))


def run(model, inputs):
    return model(*inputs).sample


@pytest.mark.parametrize("build", [flux, wan, unet])
@pytest.mark.parametrize("skip", [(), "to_k"])
def test_fusing_qkv_keeps_the_scales(build, skip):
    model, inputs = build()
    exact = run(model, inputs).double()
    twofold.convert(model, skip=skip)
    before, keys = run(model, inputs), list(model.state_dict())
    assert relative_error(before, exact) < 0.1
    model.fuse_qkv_projections()
    assert any(name.endswith("to_qkv") for name, _ in model.named_modules())
    assert relative_error(run(copy.deepcopy(model), inputs), before.double()) < 1e-3
    assert list(model.state_dict()) == keys
    model.unfuse_qkv_projections()
    assert same_bits(run(model, inputs), before)


@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
@pytest.mark.parametrize("convert_first", [False, True])
def test_offloading_to_disk(tmp_path, level, convert_first):
    model, inputs = flux()
    if convert_first:
        prepare(model)
    before = run(model, inputs)
    model.enable_group_offload(
        torch.device("cpu"), offload_type=level, num_blocks_per_group=1,
        offload_to_disk_path=str(tmp_path),
    )  # fmt: skip
    if not convert_first:
        with pytest.warns(UserWarning, match="before enable_group_offload"):
            assert not twofold.convert(model).converted
    assert relative_error(run(model, inputs), before.double()) < 1e-3


def test_smoothed_energy_guidance_finds_fp8_layers():
    from diffusers.hooks import smoothed_energy_guidance_utils as guidance

    model, inputs = wan()
    twofold.convert(model)
    before = run(model, inputs)
    config = guidance.SmoothedEnergyGuidanceConfig([0], "blocks")
    guidance._apply_smoothed_energy_guidance_hook(model, config, blur_sigma=1e7)
    assert not torch.equal(run(model, inputs), before)


@pytest.mark.parametrize("build", [kandinsky5, anyflow])
def test_a_dtype_that_the_model_reads_stays_float(build):
    model, inputs = build()
    exact = run(model, inputs).double()
    assert twofold.convert(model).converted
    assert model.dtype == torch.float32
    assert relative_error(run(model, inputs), exact) < 0.1


def test_a_weight_that_a_processor_reads_is_left():
    class Processor:
        def __call__(self, attention, x, **_):
            return attention.to_v(attention.to_q(x.to(attention.to_q.weight.dtype)))

    attention = diffusers.models.attention.Attention(16, processor=Processor())
    assert list(twofold.convert(attention).skipped) == ["to_q"]


def test_embedders_and_the_last_projection_stay_float_unless_included():
    model, _ = flux()
    converted, skipped = twofold.convert(model, include="proj_out")
    assert {name.partition(".")[0] for name in converted} == {
        "transformer_blocks", "single_transformer_blocks", "proj_out",
    }  # fmt: skip
    assert "is sensitive" in skipped["x_embedder"] and "norm_out.linear" in skipped


DEPTHS = {
    "flux": {"num_layers": 19, "num_single_layers": 38},
    "qwen-image": {"num_layers": 60},
    "wan": {"num_layers": 40},
    "hunyuan-video": {"num_layers": 20, "num_single_layers": 40},
}


@pytest.mark.wide
@pytest.mark.parametrize("name", DEPTHS)
def test_the_layers_left_in_float_would_add_far_more_than_their_share_of_the_error(name):
    """At each model's real depth, with random weights. With -s, it prints the docs' figures."""
    shallow, inputs = tiny(name, torch.float32, head_dim=64, side=8)
    source = type(shallow).from_config(shallow.config, **DEPTHS[name]).eval()
    exact = source(**inputs).sample.double()
    blocks = [child for child, _ in source.named_children() if child.endswith("blocks")]
    counts, errors = [], []
    for options in ({}, {"include": "*", "skip": blocks}, {"include": "*"}):
        model = copy.deepcopy(source)
        counts.append(len(twofold.convert(model, **options).converted))
        errors.append(relative_error(model(**inputs).sample, exact))
    print(f"{name}: the blocks, the rest and all have {counts} layers, and errors of {errors}")
    assert errors[1] ** 2 / counts[1] > 10 * errors[0] ** 2 / counts[0]


def lora(seed, shapes):
    """For each layer, its (out, in) features."""
    torch.manual_seed(seed)
    state = {}
    for name, (rows, columns) in shapes.items():
        state[f"transformer.{name}.lora_A.weight"] = torch.randn(2, columns)
        state[f"transformer.{name}.lora_B.weight"] = torch.randn(rows, 2) / 4
    return state


def pipeline_of(model):
    return diffusers.FluxPipeline(*[None] * 6, model)


def prepare(model, **options):
    twofold.convert(model, **options)
    assert twofold.fuse(model).fused


TARGETS = {
    "x_embedder": (32, 16),
    "transformer_blocks.0.attn.to_v": (32, 32),
    "single_transformer_blocks.0.proj_out": (32, 160),
}


@pytest.mark.parametrize("adapt_first", [False, True])
def test_adapters_follow_the_float_model(adapt_first, caplog):
    source, inputs = flux()
    pipelines = pipeline_of(source), pipeline_of(model := copy.deepcopy(source))
    if not adapt_first:
        prepare(model)
    for pipeline in pipelines:
        for seed, name in enumerate("ab"):
            pipeline.load_lora_weights(lora(seed, TARGETS), name)
    if adapt_first:
        prepare(model)
    for change in (
        lambda x: x.set_adapters(["a", "b"], [0.5, -1.0]),
        lambda x: x.set_adapters("b"),
        lambda x: x.disable_lora(),
        lambda x: x.enable_lora(),
        lambda x: x.unload_lora_weights(),
    ):
        before = run(source, inputs)
        for pipeline in pipelines:
            change(pipeline)
        exact = run(source, inputs).double()
        assert relative_error(run(model, inputs), exact) < 0.05 < relative_error(before, exact) / 4
    assert "unfused" not in caplog.text


def test_fuse_lora_is_refused_whole_or_comes_first():
    source, inputs = flux()
    pipelines = pipeline_of(source), pipeline_of(model := copy.deepcopy(source))
    twofold.convert(model)
    for pipeline in pipelines:
        pipeline.load_lora_weights(lora(0, TARGETS))
    before, exact = run(model, inputs), run(source, inputs).double()
    with pytest.raises(ValueError, match="fuse_lora cannot merge"):
        pipelines[1].fuse_lora(lora_scale=0.5)
    assert same_bits(run(model, inputs), before)
    pipelines[0].fuse_lora()
    pipelines[0].unload_lora_weights()
    prepare(source)
    assert relative_error(run(source, inputs), exact) < 0.05


@pytest.mark.parametrize("include", [(), "x_embedder"])
def test_a_control_adapter_widens_a_layer(include):
    source, inputs = flux()
    prepare(model := copy.deepcopy(source), include=include)
    for each in (source, model):
        pipeline_of(each).load_lora_weights(lora(0, TARGETS | {"x_embedder": (32, 32)}))
    inputs = torch.randn(1, 16, 32), *inputs[1:]
    assert relative_error(run(model, inputs), run(source, inputs).double()) < 0.05


@pytest.mark.parametrize("how", ["model", "block_level", "leaf_level"])
def test_a_fused_model_is_offloaded(how, caplog):
    model, inputs = flux()
    prepare(model)
    before = run(model, inputs)
    if how.endswith("level"):
        model.enable_group_offload(torch.device("cpu"), offload_type=how, num_blocks_per_group=1)
        for x in model.parameters():  # as a move to the GPU would leave them
            x.data = x.data.clone()
    else:
        pipeline_of(model).enable_model_cpu_offload(device="cpu")
    for _ in range(2):
        assert relative_error(run(model, inputs), before.double()) < 1e-3
    assert how == "leaf_level" or "unfused" not in caplog.text
