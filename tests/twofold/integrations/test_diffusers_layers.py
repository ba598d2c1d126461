import copy

import pytest
import torch

import twofold
from tests.support import same_bits
from tests.twofold.nn.emulation import emulated_kernels
from twofold.common.reference import relative_error

diffusers = pytest.importorskip("diffusers")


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
@pytest.mark.filterwarnings("ignore:convert left")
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
        twofold.convert(model)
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


@pytest.mark.parametrize("width", [16, 32])
def test_an_adapter_may_not_widen_an_fp8_layer(width):
    model, inputs = flux()
    twofold.convert(model)
    before, pipeline = run(model, inputs), diffusers.FluxPipeline(*[None] * 6, model)
    shapes = {"A": (2, width), "B": (32, 2)}
    state = {f"transformer.x_embedder.lora_{k}.weight": torch.ones(x) for k, x in shapes.items()}
    if width > 16:
        with pytest.raises(ValueError, match="widens x_embedder"):
            pipeline.load_lora_weights(state)
    else:
        pipeline.load_lora_weights(state)
    assert same_bits(run(model, inputs), before) == (width > 16)
