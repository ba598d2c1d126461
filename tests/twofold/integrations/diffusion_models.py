"""Small random transformers of diffusers, each with the keywords of one denoising step."""

import diffusers
import torch

HEADS, SIDE = 2, 4


def _flux(head_dim, batch, text, side):
    model = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=head_dim,
        num_attention_heads=HEADS, joint_attention_dim=32, pooled_projection_dim=32,
        axes_dims_rope=_axes(head_dim),
    )  # fmt: skip
    places = torch.cartesian_prod(*(torch.arange(n) for n in (1, side, side))).float()
    return model, {
        "hidden_states": torch.randn(batch, side**2, 16),
        "pooled_projections": torch.randn(batch, 32),
        "img_ids": places,
        "txt_ids": torch.zeros(text, 3),
    }


def _qwen_image(head_dim, batch, text, side):
    model = diffusers.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, num_layers=2, attention_head_dim=head_dim,
        num_attention_heads=HEADS, joint_attention_dim=32, axes_dims_rope=_axes(head_dim),
    )  # fmt: skip
    return model, {
        "hidden_states": torch.randn(batch, side**2, 16),
        "encoder_hidden_states_mask": _padded(batch, text),
        "img_shapes": [[(1, side, side)]] * batch,
    }


def _wan(head_dim, batch, text, side):
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=HEADS, attention_head_dim=head_dim, in_channels=4, out_channels=4,
        text_dim=32, freq_dim=16, ffn_dim=256, num_layers=2, rope_max_seq_len=64,
    )  # fmt: skip
    return model, {"hidden_states": torch.randn(batch, 4, 1, 2 * side, 2 * side)}


def _hunyuan_video(head_dim, batch, text, side):
    model = diffusers.HunyuanVideoTransformer3DModel(
        in_channels=4, out_channels=4, num_attention_heads=HEADS, attention_head_dim=head_dim,
        num_layers=1, num_single_layers=1, num_refiner_layers=1, guidance_embeds=False,
        text_embed_dim=32, pooled_projection_dim=32, rope_axes_dim=_axes(head_dim),
    )  # fmt: skip
    return model, {
        "hidden_states": torch.randn(batch, 4, 1, 2 * side, 2 * side),
        "encoder_attention_mask": _padded(batch, text),
        "pooled_projections": torch.randn(batch, 32),
    }


MODELS = {"flux": _flux, "qwen-image": _qwen_image, "wan": _wan, "hunyuan-video": _hunyuan_video}


def _axes(head_dim):
    return head_dim // 4, head_dim // 4, head_dim // 2


def _padded(batch, text):
    return torch.arange(text) < text - 3 - torch.arange(batch)[:, None]


def tiny(name, dtype=torch.bfloat16, device="cpu", head_dim=32, batch=2, text=8, side=SIDE):
    """The model has the types that `from_pretrained` gives. Its norms' weights are not all 1."""
    torch.manual_seed(0)
    model, inputs = MODELS[name](head_dim, batch, text, side)
    for key, x in model.named_parameters():
        if "norm" in key and x.dim() == 1:
            x.data += torch.randn_like(x) / 4
        if not set(key.split(".")) & set(model._keep_in_fp32_modules or ()):
            x.data = x.data.to(dtype)
    inputs |= {"encoder_hidden_states": torch.randn(batch, text, 32), "timestep": torch.rand(batch)}
    for key, x in inputs.items():
        if isinstance(x, torch.Tensor):
            inputs[key] = x.to(device, dtype if x.is_floating_point() else x.dtype)
    return model.to(device).eval(), inputs
