"""From a checkpoint's `quantization_config` to the forms that its layers may take."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from twofold.common.gemm.problem import SCALE_BLOCK

Settings = Mapping[str, Any]

_SQUARE = [SCALE_BLOCK, SCALE_BLOCK]
_WEIGHT_STRATEGIES = {"tensor": "tensor", "channel": "row", "block": "block"}
_DYNAMIC_STRATEGIES = {"tensor": "tensor", "row": "token", "block": "group"}


class Form(NamedTuple):
    recipe: str
    static: bool


class Scheme(NamedTuple):
    forms: tuple[Form, ...]
    scale_suffix: str  # after a weight's key
    input_scale_name: str
    exponents: bool = False  # whether a scale in bytes is E8M0


def scheme_of(settings: Settings) -> Scheme:
    """Refuses whatever would change a result, or the meaning of a tensor, if it were ignored."""
    path = "quantization_config"
    if _one_of(settings, path, "quant_method", "fp8", "compressed-tensors") == "fp8":
        return _fine_grained(settings, path)
    _one_of(settings, path, "format", "float-quantized")
    for name in ("kv_cache_scheme", "transform_config"):
        _one_of(settings, path, name, None, {})
    sparsity = settings.get("sparsity_config") or {}
    _one_of(sparsity, f"{path}.sparsity_config", "format", None, "dense")
    groups, path = _section(settings, path, "config_groups"), f"{path}.config_groups"
    forms = (_group_form(_section(groups, path, name), f"{path}.{name}") for name in groups)
    return Scheme(tuple(forms), "_scale", "input_scale")


def _fine_grained(given: Settings, path: str) -> Scheme:
    settings = {"weight_block_size": _SQUARE, "activation_scheme": "dynamic", **given}
    _one_of(settings, path, "fmt", None, "e4m3")
    blocks = _one_of(settings, path, "weight_block_size", _SQUARE, None)
    static = _one_of(settings, path, "activation_scheme", "dynamic", "static") == "static"
    exponents = _one_of(settings, path, "scale_fmt", None, "float", "ue8m0") == "ue8m0"
    form = Form("block" if blocks else "tensor", static)
    return Scheme((form,), "_scale_inv", "activation_scale", exponents)


def _group_form(group: Settings, path: str) -> Form:
    _one_of(group, path, "format", None, "float-quantized")
    _one_of(group, path, "output_activations", None)
    weights, where = _fp8_section(group, path, "weights")
    recipe = _WEIGHT_STRATEGIES[_one_of(weights, where, "strategy", *_WEIGHT_STRATEGIES)]
    if recipe == "block":
        _one_of(weights, where, "block_structure", _SQUARE, f"{SCALE_BLOCK}x{SCALE_BLOCK}")
    inputs, where = _fp8_section(group, path, "input_activations")
    static = not _one_of(inputs, where, "dynamic", True, False, None)
    strategy = "tensor" if static else _DYNAMIC_STRATEGIES[recipe]
    if _one_of(inputs, where, "strategy", strategy) == "group":
        _one_of(inputs, where, "group_size", SCALE_BLOCK)
    return Form(recipe, static)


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
        wanted = " or ".join(map(repr, allowed))
        raise ValueError(f"{path}.{name} is {found!r}, but twofold reads only {wanted}")
    return found
