"""The table of checkpoint formats, and the reading of a `quantization_config` against it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from twofold.common.formats import SCALE_BLOCK

Settings = Mapping[str, Any]

# compressed-tensors' name for each recipe's granularity.
WEIGHT_STRATEGIES = {"tensor": "tensor", "row": "channel", "block": "block"}
INPUT_STRATEGIES = {"tensor": "tensor", "row": "token", "block": "group"}

_SQUARE = [SCALE_BLOCK, SCALE_BLOCK]
_SIDES = [2**power for power in range(SCALE_BLOCK.bit_length())]
_FLOAT_FORMATS = ("float-quantized", "naive-quantized")
_ABSENT = object()
_PATH = "quantization_config"
# The settings whose values are words, which readers take in any letter case.
_WORDS = {"quant_method", "activation_scheme", "strategy", "type", "format"}
_WORDS |= {"fmt", "scale_fmt", "expert_dtype", "store_dtype"}


class Form(NamedTuple):
    """One way in which a checkpoint's layers may be quantised."""

    weights: str  # the recipe whose granularity the weight's scale has
    recipe: str  # the layer's, which gives the granularity of dynamic activation scales
    static: bool = False
    targets: tuple[str, ...] = ()  # compressed-tensors' names and patterns of modules


class Scheme(NamedTuple):
    forms: tuple[Form, ...] = ()  # if empty, `config_groups` gives them
    scale_names: tuple[str, ...] = ("weight_scale",)
    input_scale_names: tuple[str, ...] = ("input_scale",)
    block: tuple[int, ...] = (SCALE_BLOCK, SCALE_BLOCK)
    exponents: bool = False  # whether a scale in bytes is E8M0
    amax_limit: float | None = None  # of activations


class Format(NamedTuple):
    marks: Settings  # the settings by which it is known
    limits: Mapping[str, tuple[object, ...]]  # settings that would change a result if ignored
    scheme: Scheme


_TENSOR, _ROW, _BLOCK = (Form(recipe, recipe) for recipe in ("tensor", "row", "block"))
# A group of compressed-tensors may be the name of a preset, with a list of targets.
_PRESETS = {"FP8": _TENSOR._replace(static=True), "FP8_DYNAMIC": _ROW, "FP8_BLOCK": _BLOCK}
_FP8_LIMITS: Mapping[str, tuple[object, ...]] = {
    "fmt": (None, "e4m3", "float8_e4m3fn"),
    "activation_scheme": (None, "dynamic", "static"),
    "scale_fmt": (None, "float", "ue8m0"),
    "expert_dtype": (None, "fp8"),
    "store_dtype": (None, "fp8"),
}
_FP8_NAMES = (
    ("weight_scale_inv", "weight_scale", "scale", "qscale_weight"),
    ("activation_scale", "input_scale"),
)

# The first row whose marks fit is used.
FORMATS = (
    # AutoFP8 and vLLM, with tensor scales. To transformers, the missing key means blocks.
    Format(
        {"quant_method": "fp8", "weight_block_size": _ABSENT},
        _FP8_LIMITS,
        Scheme((_TENSOR, _BLOCK), *_FP8_NAMES),
    ),
    # Hugging Face, with tensor scales and with blocks.
    Format(
        {"quant_method": "fp8", "weight_block_size": None},
        _FP8_LIMITS,
        Scheme((_TENSOR,), *_FP8_NAMES),
    ),
    Format({"quant_method": "fp8"}, _FP8_LIMITS, Scheme((_BLOCK,), *_FP8_NAMES)),
    # Meta's FP8 Llamas.
    Format({"quant_method": "fbgemm_fp8"}, {}, Scheme((_ROW,), amax_limit=1200.0)),
    # NVIDIA ModelOpt.
    Format(
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        {},
        Scheme((_TENSOR._replace(static=True),)),
    ),
    Format(
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, {}, Scheme((_ROW,))
    ),
    Format({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, {}, Scheme((_BLOCK,))),
    # llm-compressor, and twofold itself.
    Format(
        {"quant_method": "compressed-tensors"},
        {"format": (*_FLOAT_FORMATS, "mixed-precision"), "transform_config": (None, {})},
        Scheme(),
    ),
)


def scheme_of(settings: Settings) -> Scheme:
    """Refuses whatever would change a result, or the meaning of a tensor, if it were ignored."""
    settings = _normalised(settings)
    known = _format_of(settings)
    for name, allowed in known.limits.items():
        _one_of(settings, _PATH, name, *allowed)
    sparsity = settings.get("sparsity_config") and _section(settings, _PATH, "sparsity_config")
    _one_of(sparsity or {}, f"{_PATH}.sparsity_config", "format", None, "dense")
    forms = known.scheme.forms or _group_forms(settings)
    if settings.get("activation_scheme") == "static":
        forms = tuple(form._replace(static=True) for form in forms)
    limit = settings.get("activation_scale_ub", known.scheme.amax_limit)
    if limit is not None and not (isinstance(limit, int | float) and 0 < limit < math.inf):
        raise ValueError(f"{_PATH}.activation_scale_ub must be a number above 0; got {limit!r}")
    return known.scheme._replace(
        forms=forms,
        block=_block(settings.get("weight_block_size") or _SQUARE),
        exponents=settings.get("scale_fmt") == "ue8m0",
        amax_limit=limit,
    )


def require_fp8_experts(config: Any) -> None:
    """DeepSeek-V4 gives its experts' format outside the quantization_config."""
    if (dtype := getattr(config, "expert_dtype", None)) not in (None, "fp8"):
        raise ValueError(f"the config's expert_dtype is {dtype!r}, but twofold reads only 'fp8'")


def _lowered(settings: Settings) -> dict[str, Any]:
    def lowered(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return _lowered(value)
        return value.lower() if name in _WORDS and isinstance(value, str) else value

    return {name: lowered(name, value) for name, value in settings.items()}


def _normalised(settings: Settings) -> Settings:
    """ModelOpt's own file nests its settings, and its releases differ in case and in the method."""
    nested = settings.get("quantization")
    flat = _lowered({**settings, **(nested if isinstance(nested, Mapping) else {})})
    if "quant_algo" in flat:
        flat = {"quant_method": "modelopt", **flat, "quant_algo": str(flat["quant_algo"]).upper()}
    return flat


def _format_of(settings: Settings) -> Format:
    for known in FORMATS:
        if all(settings.get(name, _ABSENT) == mark for name, mark in known.marks.items()):
            return known
    method = _one_of(settings, _PATH, "quant_method", *(x.marks["quant_method"] for x in FORMATS))
    marks = [known.marks for known in FORMATS if known.marks["quant_method"] == method]
    name = list(marks[0])[-1]
    raise _unread(_PATH, name, settings.get(name), [each[name] for each in marks])


def _block(size: Any) -> tuple[int, ...]:
    """Smaller blocks are read where they only repeat the scales of ours, as `Files` checks."""
    if not (isinstance(size, list | tuple) and len(size) == 2 and all(x in _SIDES for x in size)):
        raise _unread(_PATH, "weight_block_size", size, [_SQUARE, None])
    return tuple(size)


def _group_forms(settings: Settings) -> tuple[Form, ...]:
    groups, path = _section(settings, _PATH, "config_groups"), f"{_PATH}.config_groups"
    return tuple(
        _PRESETS[name.upper()]._replace(targets=tuple(group))
        if name.upper() in _PRESETS and isinstance(group, list)
        else _group_form(_section(groups, path, name), f"{path}.{name}")
        for name, group in groups.items()
    )


def _group_form(group: Settings, path: str) -> Form:
    _one_of(group, path, "format", None, *_FLOAT_FORMATS)
    _one_of(group, path, "output_activations", None)
    section, where = _fp8_section(group, path, "weights")
    weights = _granularity(section, where, WEIGHT_STRATEGIES)
    if weights == "block":
        _one_of(section, where, "block_structure", _SQUARE, f"{SCALE_BLOCK}x{SCALE_BLOCK}")
    section, where = _fp8_section(group, path, "input_activations")
    targets = tuple(group.get("targets") or ())
    if not _one_of(section, where, "dynamic", True, False, None):
        _one_of(section, where, "strategy", "tensor")
        return Form(weights, weights, True, targets)
    fitting = ("row", "block") if weights == "block" else ("tensor", "row")
    recipe = _granularity(section, where, {each: INPUT_STRATEGIES[each] for each in fitting})
    if recipe == "block":
        _one_of(section, where, "group_size", SCALE_BLOCK)
    # Beside a weight in blocks, a token gets a scale for each block too, as it does in vLLM.
    return Form(weights, "block" if weights == "block" else recipe, False, targets)


def _granularity(section: Settings, path: str, strategies: Mapping[str, str]) -> str:
    found = _one_of(section, path, "strategy", *strategies.values())
    return next(recipe for recipe, strategy in strategies.items() if strategy == found)


def _fp8_section(group: Settings, path: str, name: str) -> tuple[Settings, str]:
    section, path = _section(group, path, name), f"{path}.{name}"
    _one_of(section, path, "type", "float")
    _one_of(section, path, "num_bits", 8)
    _one_of(section, path, "symmetric", True, None)
    return section, path


def _section(settings: Settings, path: str, name: str) -> Settings:
    found = settings.get(name)
    if not (isinstance(found, Mapping) and found):
        raise ValueError(f"{path}.{name} is {found!r}, but twofold needs its FP8 settings")
    return found


def _one_of(settings: Settings, path: str, name: str, *allowed: object) -> Any:
    found = settings.get(name)
    found = list(found) if isinstance(found, tuple) else found
    if found not in allowed:
        raise _unread(path, name, found, list(allowed))
    return found


def _unread(path: str, name: str, found: object, allowed: list[object]) -> ValueError:
    wanted = " or ".join(dict.fromkeys(map(repr, allowed)))
    return ValueError(f"{path}.{name} is {found!r}, but twofold reads only {wanted}")
