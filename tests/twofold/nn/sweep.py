"""Converts and fuses each architecture of transformers that can be made tiny, and checks it.

The kernels are emulated, so this needs no GPU. Results go to a JSON file, and a rerun with the same
file does only the architectures that it lacks, or those that are named:

    python -m tests.twofold.nn.sweep RESULTS.json [MODEL_TYPE ...]
"""

import contextlib
import copy
import inspect
import json
import re
import signal
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

import twofold
from tests.twofold.nn.emulation import emulated_kernels, rounded
from twofold.common.dtypes import FLOATS, FP8
from twofold.nn.convert.swapping import projections

EXPERTS = 12  # No other size is 12, so a layer with 12 outputs is a router.
MOST_PARAMETERS = 100_000_000
_SIZES = {
    "hidden_size|d_model|n_embd|embed_dim|dim|hidden_dim|emb_dim|d_embed|embedding_size": 64,
    r".*intermediate_(size|dim).*|.*ffn_(hidden_size|dim)|d_ff|n_inner|dff|d_inner|mlp_dim": 96,
    "(num_)?((en|de)coder_)?attention_heads|n_heads?|num_heads|num_key_value_heads|num_kv_heads": 4,
    "head_dim|d_kv|d_head|global_head_dim|kv_channels|rotary_dim": 16,
    "(q|kv|o)_lora_rank": 32,
    "(num|n|moe_num)_(local_|routed_)?experts": EXPERTS,
    "num_experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k": 2,
    "n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    "mamba_n_heads|mamba_num_heads|n_mamba_heads": 8,
    "mamba_d_head|mamba_head_dim|mamba_d_state|state_size|chunk_size|mamba_chunk_size": 16,
    "n_groups|mamba_n_groups|n_shared_experts": 1,
    "mamba_d_ssm": 128,
    "prediction_length": 4,
}
_UNSET = "head_dim|prediction_length|.*expert.*|moe_.*size|n_group|topk_group"
_EXTRAS = {  # what the patterns above miss
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 96},
    },
    "esm": {"pad_token_id": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "nemotron": {"num_key_value_heads": 4},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
}
_DEPTHS = r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depth"
_HEADS = [  # The first that an architecture has is used.
    getattr(modeling_auto, name)
    for name in sorted(vars(modeling_auto), key=lambda name: ("CAUSAL_LM" not in name, len(name)))
    if re.fullmatch("MODEL_.*MAPPING_NAMES", name)
]


def architectures():
    return sorted({kind for mapping in _HEADS for kind in mapping})


def _shrunk(config, narrow, depth):
    """Keywords that make a config and its parts shallower and, with `narrow`, narrower."""
    changes, fields = {}, vars(config)
    for name, value in fields.items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = value.to_diff_dict() | _shrunk(value, narrow, depth)
            if narrow:  # so that what follows from the sizes is worked out again
                changes[name] = {"model_type": value.model_type} | _shrunk(value, narrow, depth)
        elif type(value) is int and re.fullmatch(_DEPTHS, name):
            changes[name] = min(value, depth)
        elif isinstance(value, list) and name == "depths":
            changes[name] = [1] * len(value)
        elif isinstance(value, list) and len(value) == fields.get("num_hidden_layers") > depth:
            kinds = [
                x for i, x in enumerate(value) if x not in value[:i]
            ]  # one of each, if it fits
            changes[name] = (kinds * depth)[:depth]
        elif narrow and (
            (type(value) is int and value > 0) or (value is None and re.fullmatch(_UNSET, name))
        ):
            sizes = (size for names, size in _SIZES.items() if re.fullmatch(names, name))
            if size := next(sizes, None):
                changes[name] = size
    if narrow and re.search("_(vl|omni|ocr)|glm4v|glm_image", config.model_type):
        if rope := fields.get("rope_parameters"):
            whole = {"mrope_section": [3, 3, 2], "partial_rotary_factor": 1.0}
            changes["rope_parameters"] = rope | whole
    if "attn_layer_indices" in fields:
        changes["attn_layer_indices"] = [depth - 1]
    if "num_kv_shared_layers" in fields:
        changes["num_kv_shared_layers"] = 0
    if "qk_rope_head_dim" in fields:
        changes.pop("head_dim", None)
    return changes | _EXTRAS.get(config.model_type, {})


def _inputs(model):
    """Guesses at a call of the model, simplest first."""
    config, wanted = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    ids = torch.randint(3, 20, (2, 16))

    def setting(name, default):
        value = getattr(vision, name, None) or getattr(config, name, None) or default
        return value[0] if isinstance(value, list | tuple) else value

    side, channels = setting("image_size", 224), setting("num_channels", 3)
    side = side if isinstance(side, int) else 224
    mels = setting("num_mel_bins", 0) or setting("feature_projection_input_dim", 80)
    patch, frames = setting("patch_size", 16), 2 * setting("max_source_positions", 32)
    text = {"input_ids": ids, "decoder_input_ids": ids, "attention_mask": torch.ones_like(ids)}
    shapes = [
        ("pixel_values", (2, channels, side, side)),
        ("pixel_values", (2, setting("num_frames", 8), channels, side, side)),
        ("pixel_values_videos", (2, 2, channels, side, side)),
        ("input_values", (2, 4000)),
        ("input_values", (2, 1, 4000)),
        ("input_values", (2, setting("max_length", 64), mels)),
        ("input_features", (2, mels, frames)),
        ("input_features", (2, 64, mels)),
        ("past_values", (2, setting("context_length", 64), 1)),
        ("past_values", (2, setting("context_length", 64))),
    ]
    if "spatial_shapes" in wanted and isinstance(patch, int):  # SigLIP 2's patches
        patches = {"pixel_values": torch.randn(2, 16, 3 * patch**2)}
        grid = {"spatial_shapes": torch.full((2, 2), 4), "pixel_attention_mask": ids > 0}
        yield {k: x for k, x in (text | patches | grid).items() if k in wanted}
    if "grid_thw" in wanted and isinstance(patch, int):  # Qwen2-VL's, and its relatives'
        patches = torch.randn(64, 3 * setting("temporal_patch_size", 1) * patch**2)
        yield {next(iter(wanted)): patches, "grid_thw": torch.tensor([[1, 8, 8]])}
    text["bbox"] = torch.zeros(2, 16, 4, dtype=torch.long)
    for name, shape in shapes:
        if name in wanted:
            yield {k: x for k, x in text.items() if k in wanted} | {name: torch.randn(shape)}
    if "input_ids" in wanted:
        yield {k: x for k, x in text.items() if k in wanted}
        yield {"input_ids": ids, "use_cache": False}


def _outputs(result):
    """The float tensors of a result, as one vector each."""
    if isinstance(result, torch.Tensor):
        return [result.flatten().double()] if result.is_floating_point() else []
    values = result.values() if isinstance(result, dict) else result
    return (
        [y for x in values for y in _outputs(x)] if isinstance(result, dict | tuple | list) else []
    )


def _run(model, inputs):
    torch.manual_seed(0)
    return _outputs(model(**copy.deepcopy(inputs)))


def tiny(kind):
    """A small random model of that architecture, inputs that it takes, and its outputs."""
    name = next(mapping[kind] for mapping in _HEADS if kind in mapping)
    model_class = getattr(transformers, name if isinstance(name, str) else name[0])
    error = None
    for narrow, depth in ((True, 2), (True, 6), (False, 1), (False, 4), (True, 99), (False, 99)):
        try:
            default = model_class.config_class()
            config = type(default)(**_shrunk(default, narrow, depth))
            for part in (config, config.get_text_config()):
                _cut_vocabulary(part)
            with torch.device("meta"):
                count = sum(x.numel() for x in model_class(copy.deepcopy(config)).parameters())
            if count > MOST_PARAMETERS:
                raise MemoryError(f"{count} parameters")
            torch.manual_seed(0)
            model = model_class(config).eval()
        except Exception as caught:
            error = error or caught
            continue
        for inputs in _inputs(model):
            try:
                outputs = _run(model, inputs)
                if outputs and outputs[0].isfinite().any():
                    return model, inputs, outputs
            except Exception as caught:
                error = caught
        if error is None or "required positional" in str(error):  # No size would help.
            break
    raise LookupError(repr(error) if error else "its inputs are not known")


def _cut_vocabulary(config):
    for name, value in list(vars(config).items()):
        if name in ("vocab_size", "vocab_size_per_layer_input", "entity_vocab_size") and (
            value is None or (type(value) is int and value > 2000)
        ):
            setattr(config, name, 256)
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and type(value) is int:
            setattr(config, name, value if value < 256 else 1)


def _error(outputs, expected):
    """The median element's, since a near tie may pick another expert, box or code."""
    errors = [0.0]
    for x, y in zip(outputs, expected, strict=True):
        if x.shape == y.shape and (kept := y.isfinite() & (y != 0)).any():
            difference = (x - y)[kept].abs().nan_to_num(torch.inf)
            errors.append(float(difference.median() / y[kept].abs().mean()))
    return max(errors)


@torch.no_grad()
def check(kind, recipe="row"):
    """A status, which is "ok", "not built", "crashes" or "wrong", and details."""
    with warnings.catch_warnings(record=True) as caught, emulated_kernels():
        try:
            model, inputs, expected = tiny(kind)
        except (LookupError, AttributeError, ImportError) as error:
            return {"status": "not built", "why": str(error)[:200]}
        twin = copy.deepcopy(model)
        try:
            warnings.simplefilter("always")
            converted, skipped = twofold.convert(model, recipe)
            error = _error(_run(model, inputs), expected)
            if fused := converted and twofold.fuse(model).fused:
                error = max(error, _error(_run(model, inputs), expected))
        except Exception as error:
            return {"status": "crashes", "why": f"{type(error).__name__}: {error}"[:300]}
    # How far plain rounding to FP8 moves this model, which for some random ones is far.
    layers = [twin.get_submodule(name) for name in converted]
    for each in (each for layer in layers for each in projections(layer)):
        each.weight.copy_(rounded(each.weight, "row"))
    for layer in layers:
        if len(projections(layer)) == 1:
            layer.register_forward_pre_hook(lambda _, args: rounded(args[0], "row").to(args[0]))
    allowed = max(0.1, 2 * _error(_run(twin, inputs), expected))
    faults = [f"the error is {error:.3f}, against {allowed:.3f}"] * (not error <= allowed)
    for name, module in model.named_modules():
        if isinstance(module, transformers.PreTrainedModel):
            with contextlib.suppress(StopIteration):
                if module.dtype not in FLOATS:
                    faults.append(f"the dtype of {name!r} is {module.dtype}")
        if isinstance(module, twofold.nn.Linear) and module.out_features == EXPERTS:
            faults += [f"{name} may be a router"] * ("expert" in str(model.config))
    return {
        "status": "wrong" if faults else "ok",
        "why": "; ".join(faults)[:300],
        "error": round(error, 4),
        "fused": sorted({type(model.get_submodule(name)).__name__ for name in fused}),
        "in_fp8": sum(x.numel() for x in model.parameters() if x.dtype in FP8),
        "warned": any("convert left" in str(each.message) for each in caught),
        "skipped": {re.sub(r"\d+\.", "*.", name): why for name, why in skipped.items()},
    }


class _TooSlow(BaseException):
    """No `except Exception` in a model's code catches this."""


def _give_up(*_):
    raise _TooSlow


def run(kinds, each_result=lambda kind, result: None):
    results = {}
    signal.signal(signal.SIGPROF, _give_up)
    for kind in kinds:
        signal.setitimer(signal.ITIMER_PROF, 15 * torch.get_num_threads())
        try:
            results[kind] = check(kind)
        except _TooSlow:
            results[kind] = {"status": "not built", "why": "it takes over 15 s"}
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        each_result(kind, results[kind])
    return results


def main(path, kinds):
    def keep(kind, result):
        print(kind, result["status"], result["why"].partition("\n")[0], flush=True)
        results[kind] = result
        path.write_text(json.dumps(results, indent=1))

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    results = json.loads(path.read_text()) if path.exists() else {}
    run(kinds or [kind for kind in architectures() if kind not in results], keep)
    groups = defaultdict(list)
    for kind, result in sorted(results.items()):
        groups["ok, with a warning" if result.get("warned") else result["status"]].append(kind)
    for status, members in sorted(groups.items()):
        print(f"{status}: {len(members)}", *([] if status == "ok" else members))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
