"""The table of checkpoint formats, and the reading of a `quantization_config` against it."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from twofold.common.formats import MX_BLOCK, SCALE_BLOCK

Settings = Mapping[str, Any]

# compressed-tensors' name for each recipe's granularity.
WEIGHT_STRATEGIES = {"tensor": "tensor", "row": "channel", "block": "block"}
INPUT_STRATEGIES = {"tensor": "tensor", "row": "token", "block": "group"}

# compressed-tensors' name for each of `pack`'s formats.
PACKED_FORMATS = {
    "int4": "pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
}

_SQUARE = [SCALE_BLOCK, SCALE_BLOCK]
_SIDES = [2**power for power in range(SCALE_BLOCK.bit_length())]
_FLOAT_FORMATS = ("float-quantized", "naive-quantized")
_ABSENT = object()
_PATH = "quantization_config"
# The settings whose values are words, which readers take in any letter case.
_WORDS = {"quant_method", "activation_scheme", "strategy", "type", "format"}
_WORDS |= {"fmt", "scale_fmt", "expert_dtype", "store_dtype", "checkpoint_format", "version"}


class Form(NamedTuple):
    """One way in which a checkpoint's layers may be quantised."""

    weights: str  # the recipe whose granularity the weight's scale has
    recipe: str  # the layer's, which gives the granularity of dynamic activation scales
    static: bool = False
    targets: tuple[str, ...] = ()  # compressed-tensors' names and patterns of modules


class Packing(NamedTuple):
    """One way in which a checkpoint's layers may hold 4-bit or MX weights."""

    writer: str  # whose names and orders the tensors have: see packed/reading.py
    format: str  # as `pack` takes it
    group: int = MX_BLOCK  # elements along K that share a scale, or 0 for all of them
    zero_points: bool = False
    rows: int = 1  # that share a scale
    targets: tuple[str, ...] = ()


class Scheme(NamedTuple):
    forms: tuple[Form, ...] = ()
    scale_names: tuple[str, ...] = ("weight_scale",)
    input_scale_names: tuple[str, ...] = ("input_scale",)
    block: tuple[int, ...] = (SCALE_BLOCK, SCALE_BLOCK)
    exponents: bool = False  # whether a scale in bytes is E8M0
    amax_limit: float | None = None  # of activations
    packings: tuple[Packing, ...] = ()


class Format(NamedTuple):
    marks: Settings  # the settings by which it is known
    limits: Mapping[str, tuple[object, ...]]  # settings that would change a result if ignored
    scheme: Scheme
    # The forms and packings that depend on the settings.
    more: Callable[[Settings], list[Form | Packing]] = lambda _: []


_TENSOR, _ROW, _BLOCK = (Form(recipe, recipe) for recipe in ("tensor", "row", "block"))
# A group of compressed-tensors may be the name of a preset, with a list of targets.
_PRESETS: dict[str, Form | Packing] = {
    "FP8": _TENSOR._replace(static=True),
    "FP8_DYNAMIC": _ROW,
    "FP8_BLOCK": _BLOCK,
    **dict.fromkeys(("W4A16", "W4A8", "W4AFP8"), Packing("compressed-tensors", "int4", 128)),
    "W4A16_ASYM": Packing("compressed-tensors", "int4", 128, zero_points=True),
    **dict.fromkeys(("MXFP4", "MXFP4A16"), Packing("compressed-tensors", "mxfp4")),
    **dict.fromkeys(("MXFP8", "MXFP8A16"), Packing("mxfp8", "mxfp8")),
}
_FP8_LIMITS: Mapping[str, tuple[object, ...]] = {
    "fmt": (None, "e4m3", "float8_e4m3fn"),
    "activation_scheme": (None, "dynamic", "static"),
    "scale_fmt": (None, "float", "ue8m0"),
    "expert_dtype": (None, "fp8", "fp4"),
    "store_dtype": (None, "fp8"),
}
_FP8_NAMES = (
    ("weight_scale_inv", "weight_scale", "scale", "qscale_weight"),
    ("activation_scale", "input_scale"),
)


def _beside_fp8(settings: Settings) -> list[Form | Packing]:
    """MXFP4 experts, and FP8 layers whose powers of two change within 128 of K."""
    found: list[Form | Packing] = []
    if settings.get("expert_dtype") == "fp4":
        found.append(Packing("fp4", "mxfp4"))
    is_mx = settings["quant_method"] == "mxfp8"
    usual = [1, MX_BLOCK] if is_mx else _SQUARE
    rows, columns = _block(settings.get("weight_block_size") or usual)
    if (is_mx or settings.get("scale_fmt") == "ue8m0") and MX_BLOCK <= columns < SCALE_BLOCK:
        found.append(Packing("mxfp8", "mxfp8", columns, rows=rows))
    return found


def _gptq_or_awq(settings: Settings) -> list[Form | Packing]:
    writer, group = settings["quant_method"], _group_size(settings, _PATH)
    if "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format")):
        writer = "gptq_v2"
    return [Packing(writer, "int4", group, writer == "awq" or not settings.get("sym", True))]


def _group_forms(settings: Settings) -> list[Form | Packing]:
    groups, path = _section(settings, _PATH, "config_groups"), f"{_PATH}.config_groups"
    found = [
        _PRESETS[name.upper()]._replace(targets=tuple(group))
        if name.upper() in _PRESETS and isinstance(group, list)
        else _group_form(_section(groups, path, name), f"{path}.{name}")
        for name, group in groups.items()
    ]
    if any(isinstance(x, Form) for x in found):
        _one_of(settings, _PATH, "format", *_FLOAT_FORMATS, "mixed-precision")
    return found


# The first row whose marks fit is used.
FORMATS = (
    # AutoFP8 and vLLM, with tensor scales. To transformers, the missing key means blocks.
    Format(
        {"quant_method": "fp8", "weight_block_size": _ABSENT},
        _FP8_LIMITS,
        Scheme((_TENSOR, _BLOCK), *_FP8_NAMES),
        _beside_fp8,
    ),
    # Hugging Face, with tensor scales and with blocks.
    Format(
        {"quant_method": "fp8", "weight_block_size": None},
        _FP8_LIMITS,
        Scheme((_TENSOR,), *_FP8_NAMES),
        _beside_fp8,
    ),
    Format({"quant_method": "fp8"}, _FP8_LIMITS, Scheme((_BLOCK,), *_FP8_NAMES), _beside_fp8),
    # MiniMax-M3.
    Format({"quant_method": "mxfp8"}, _FP8_LIMITS, Scheme((), *_FP8_NAMES), _beside_fp8),
    # gpt-oss.
    Format({"quant_method": "mxfp4"}, {}, Scheme(packings=(Packing("gpt-oss", "mxfp4"),))),
    Format(
        {"quant_method": "gptq"},
        {
            "bits": (4,),
            **dict.fromkeys(("checkpoint_format", "format"), (None, "gptq", "gptq_v2")),
            "is_marlin_format": (None, False),
            "pack_dtype": (None, "int32"),
            "adapter": (None,),
            "rotation": (None,),
        },
        Scheme(),
        _gptq_or_awq,
    ),
    Format(
        {"quant_method": "awq"},
        {
            "bits": (4,),
            **dict.fromkeys(("version", "format"), (None, "gemm")),
            "zero_point": (None, True),
        },
        Scheme(),
        _gptq_or_awq,
    ),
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
        {
            "format": (*_FLOAT_FORMATS, *PACKED_FORMATS.values(), "mixed-precision"),
            "transform_config": (None, {}),
        },
        Scheme(),
        _group_forms,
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
    more = known.more(settings)
    forms = known.scheme.forms + tuple(x for x in more if isinstance(x, Form))
    if settings.get("activation_scheme") == "static":
        forms = tuple(form._replace(static=True) for form in forms)
    limit = settings.get("activation_scale_ub", known.scheme.amax_limit)
    if limit is not None and not (isinstance(limit, int | float) and 0 < limit < math.inf):
        raise ValueError(f"{_PATH}.activation_scale_ub must be a number above 0; got {limit!r}")
    return known.scheme._replace(
        forms=forms,
        block=_block(settings.get("weight_block_size") or _SQUARE),
        exponents=settings.get("scale_fmt") == "ue8m0" or settings["quant_method"] == "mxfp8",
        amax_limit=limit,
        packings=known.scheme.packings + tuple(x for x in more if isinstance(x, Packing)),
    )


def with_expert_dtype(settings: Settings, config: Any) -> dict[str, Any]:
    """DeepSeek-V4 gives its experts' format outside the quantization_config."""
    dtype = getattr(config, "expert_dtype", None)
    return ({} if dtype is None else {"expert_dtype": dtype}) | dict(settings)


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


def _group_form(group: Settings, path: str) -> Form | Packing:
    _one_of(group, path, "output_activations", None)
    section = _section(group, path, "weights")
    if section.get("num_bits") == 4 or section.get("group_size") == MX_BLOCK:
        return _group_packing(group, path)
    _one_of(group, path, "format", None, *_FLOAT_FORMATS)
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


def _group_packing(group: Settings, path: str) -> Packing:
    """Whatever the group says of activations, ours get dynamic 1x128 scales."""
    section, where = group["weights"], f"{path}.weights"
    _one_of(section, where, "actorder", None, False, "weight", "static")
    if _one_of(section, where, "type", "int", "float") == "int":
        _one_of(section, where, "num_bits", 4)
        by_group = _one_of(section, where, "strategy", "group", "channel") == "group"
        size = _group_size(section, where) if by_group else 0
        found = Packing("compressed-tensors", "int4", size, section.get("symmetric") is False)
    elif section.get("group_size") == 16:
        raise ValueError(f"{where} is NVFP4, whose groups of 16 are shorter than an FP8 MMA")
    else:
        _one_of(section, where, "strategy", "group")
        _one_of(section, where, "group_size", MX_BLOCK)
        _one_of(section, where, "symmetric", True, None)
        is_fp4 = _one_of(section, where, "num_bits", 4, 8) == 4
        found = Packing("compressed-tensors", "mxfp4") if is_fp4 else Packing("mxfp8", "mxfp8")
    _one_of(group, path, "format", None, PACKED_FORMATS[found.format])
    return found._replace(targets=tuple(group.get("targets") or ()))


def _group_size(settings: Settings, path: str) -> int:
    size = settings.get("group_size")
    if not (type(size) is int and (size == -1 or (size > 0 and size % MX_BLOCK == 0))):
        raise ValueError(
            f"{path}.group_size is {size!r}, but twofold reads only multiples of {MX_BLOCK}, and -1"
        )
    return max(size, 0)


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
