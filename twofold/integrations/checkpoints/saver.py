"""`save_pretrained` for a model with FP8 layers.

We choose a format that plain transformers reads right for this model, and lay out the tensors.
transformers then writes them, with the config and the index.
"""

import contextlib
import copy
import inspect
import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    SplitModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from twofold.common.dtypes import E5M2, E8M0
from twofold.common.formats import SCALE_BLOCK
from twofold.common.packing.weight import LAYOUTS
from twofold.integrations.checkpoints import folders, widened, writing
from twofold.integrations.checkpoints.converters import expert_converters
from twofold.integrations.checkpoints.damage import blaming_config
from twofold.integrations.checkpoints.loader import AmaxLimit
from twofold.integrations.checkpoints.packed import writing as packed_writing
from twofold.integrations.checkpoints.packed.writing import Written
from twofold.integrations.checkpoints.savable import require_described, require_values
from twofold.integrations.checkpoints.scales import by_row, merged
from twofold.integrations.checkpoints.schemes import scheme_of
from twofold.integrations.checkpoints.weight_files import same_values
from twofold.nn.convert.swapping import projections
from twofold.nn.experts import Experts, is_batched
from twofold.nn.layer import Layer

# A keyword of `save_pretrained`: float tensors by key that the model has no place for.
EXTRA_TENSORS = "_twofold_extra_tensors"


class Entry(NamedTuple):
    """An FP8 layer, and its counterpart in the float model."""

    layer: Layer
    name: str  # of the layer
    module: str  # of the float module: the same, or the experts that hold the layer
    key: str  # of the float parameter
    original: Any  # the float module, on "meta"
    transposed: bool
    places: dict[str, slice]  # its rows by their name on disk; empty if FP8 would be misread

    @property
    def is_stack(self) -> bool:
        return self.layer.weight.dim() == 3


def save(plain: Callable[..., Any], call: inspect.BoundArguments) -> None:
    """Calls `plain`, which is transformers' own method, with changes to the user's arguments."""
    model, options = call.args[0], call.arguments
    extra = options.get("kwargs", {}).pop(EXTRA_TENSORS, {})
    require_values(model)
    _require_own_state(model, options.get("state_dict"))
    skeleton = _skeleton(model)
    entries = list(_entries(model, skeleton))
    _require_described(model, skeleton, entries)
    of_experts = getattr(model.config, "expert_dtype", None)  # as DeepSeek-V4 has it
    if of_experts not in (None, "fp8") and not any(x.layer.layout for x in entries):
        raise ValueError(f"the config's expert_dtype is {of_experts!r}, but the experts are FP8")
    state, settings, wide = _checkpoint(model, skeleton, entries, extra)
    scheme_of(settings)  # for its errors
    if wide:
        if options.get("push_to_hub"):
            raise ValueError(
                f"push_to_hub=True would omit {folders.SCALES}: call model.push_to_hub"
            )
        warnings.warn(
            f"transformers cannot read FP8 for {len(wide)} weights of this model, such as "
            f"{next(iter(wide))}, so they are saved dequantised. twofold.from_pretrained gives "
            "them their FP8 bits back.",
            stacklevel=4,
        )
        settings[widened.SETTING] = widened.VERSION
    with (
        folders.redirected(options, folders.TRANSFORMERS) as scratch,
        _standard(model, settings | folders.PRODUCER),
    ):
        options |= {"state_dict": state, "save_original_format": False}
        plain(*call.args, **call.kwargs)
        if wide:
            widened.write_scales(scratch, wide)


def _require_own_state(model: Any, given: dict[str, torch.Tensor] | None) -> None:
    """Trainer and accelerate pass the model's own state_dict. No other can be laid out."""
    if given is None:
        return
    for name, x in model.state_dict().items():
        if name not in given or given[name].dtype != x.dtype or not same_values(given[name], x):
            raise ValueError(f"state_dict differs from the model's in {name}: load it, then save")


def _require_described(model: Any, skeleton: Any, entries: list[Entry]) -> None:
    shapes = {key: x.shape for key, x in _float_state(model, entries).items()}
    for entry in entries:
        *experts, n, k = entry.layer.weight_shape
        shapes[entry.key] = torch.Size((*experts, *((k, n) if entry.transposed else (n, k))))
    patterns = skeleton._keys_to_ignore_on_load_missing or ()
    optional = {key for key in skeleton.state_dict() if any(re.search(x, key) for x in patterns)}
    require_described(shapes, skeleton, optional | skeleton.all_tied_weights_keys.keys())


def _skeleton(model: Any) -> Any:
    """The float model that a reader will build from the config, with the converters of its keys."""
    config = copy.deepcopy(model.config)
    config.dtype = model.dtype  # An earlier save leaves a string there.
    with torch.device("meta"), blaming_config("the model's config", config.to_dict()):
        skeleton = type(model)(config)
    known = get_model_conversion_mapping(skeleton, add_legacy=False)
    skeleton._weight_conversions = [each for each in known if not isinstance(each, PrefixChange)]
    return skeleton


def _entries(model: Any, skeleton: Any) -> Iterator[Entry]:
    modules = dict(model.named_modules(remove_duplicate=False))
    originals = dict(skeleton.named_modules(remove_duplicate=False))
    tied = {*skeleton.all_tied_weights_keys, *skeleton.all_tied_weights_keys.values()}
    for name, layer in modules.items():
        if not isinstance(layer, Layer):
            continue
        parent, _, leaf = name.rpartition(".")
        module = parent if isinstance(modules[parent], Experts) else name
        original: Any = originals.get(module)
        if not (found := projections(original)):
            raise ValueError(
                f"{name} is FP8, but the model that the config describes has no such layer. "
                "Merge or unload any adapters first, or store the state_dict"
            )
        each = found[module != name and leaf == "down"]
        key = f"{module}.{each.name}"
        upright = not each.transposed or is_batched(original)
        readable = upright and layer.weight.dtype != E5M2 and key not in tied
        places = _places(skeleton, original, key, layer.weight_shape) if readable else {}
        yield Entry(layer, name, module, key, original, each.transposed, places)


def _places(skeleton: Any, original: Any, key: str, shape: torch.Size) -> dict[str, slice]:
    """The names on disk of a linear layer, or of each expert, found by saving row numbers."""
    skeleton = _unstacking(skeleton, original, transposing=False)
    converters = (x for x in skeleton._weight_conversions if isinstance(x, WeightConverter))
    reverse = (each.reverse_transform() for each in converters)
    steps: Any = next((x.operations for x in reverse if x.rename_source_key(key)[1]), [])
    splits_experts = len(steps) in (1, 2) and isinstance(steps[-1], SplitModulelist)
    if not (splits_experts if len(shape) == 3 else not steps):
        return {}
    numbers = torch.arange(shape[:-1].numel()).view(*shape[:-1], 1)
    saved = revert_weight_conversion(skeleton, {key: numbers})
    if not all(name.endswith(".weight") for name in saved):
        return {}
    first = min(saved)
    if not steps and _renamed(skeleton, f"{first}_scale") != f"{_renamed(skeleton, first)}_scale":
        return {}  # The weight's renaming would leave its scale behind.
    return {
        name.removesuffix(".weight"): slice(int(rows[0]), int(rows[-1]) + 1)
        for name, rows in saved.items()
    }


def _unstacking(skeleton: Any, module: Any, transposing: bool) -> Any:
    """Llama-4's experts, FP8 or not, are read one by one from compressed-tensors alone."""
    if not (experts := next(filter(is_batched, module.modules()), None)):
        return skeleton
    more, skeleton = expert_converters(experts, transposing), copy.copy(skeleton)
    skeleton._weight_conversions = skeleton._weight_conversions + more
    return skeleton


def _renamed(skeleton: Any, key: str) -> str:
    """What transformers makes of a key on disk, before any converter."""
    renamings = [x for x in skeleton._weight_conversions if isinstance(x, WeightRenaming)]
    return str(rename_source_key(key, renamings, [])[0])


def _choose_format(
    skeleton: Any, entries: list[Entry], fine: bool
) -> tuple[Callable[..., Written], list[Entry]]:
    """A writer, and the entries that it can hold so that transformers reads them right."""
    if any(entry.layer.layout for entry in entries):
        return _choose_packed_format(skeleton, entries)
    entries = [entry for entry in entries if entry.places]
    layers = [entry.layer for entry in entries]
    dense = [entry for entry in entries if not entry.is_stack]
    hooks = (hook for layer in layers for hook in layer._forward_pre_hooks.values())
    if limits := [hook.limit for hook in hooks if isinstance(hook, AmaxLimit)]:
        held = [x for x in dense if x.layer.recipe == "row" and x.layer.input_scale is None]
        return partial(writing.fbgemm, amax_limit=limits[0]), held
    forms = {(layer.recipe, layer.input_scale is None) for layer in layers}
    ordinary = all(
        not is_batched(entry.original)
        if entry.is_stack
        else type(entry.original) is torch.nn.Linear
        for entry in entries
    )
    if fine and len(forms) == 1 and layers[0].recipe == "block" and ordinary:
        sizes = (size for layer in layers for size in layer.weight.shape[-2:])
        if len(dense) < len(entries) or not any(size % SCALE_BLOCK for size in sizes):
            return writing.fine_grained, entries
    misread = {entry.module for entry in entries if not _fits_compressed_tensors(entry)}
    write = partial(writing.compressed_tensors, aliases=partial(_aliases, skeleton))
    return write, [x for x in entries if x.module not in misread]


def _choose_packed_format(
    skeleton: Any, entries: list[Entry]
) -> tuple[Callable[..., Written], list[Entry]]:
    """Likewise for a model with packed layers. Those cannot be widened, so it holds them all."""
    packed = [x for x in entries if x.layer.layout]
    kinds = {(x.is_stack, LAYOUTS[str(x.layer.layout)].family) for x in packed}
    is_gpt_oss = skeleton.config.model_type == "gpt_oss" and kinds == {(True, "mxfp4")}
    pieces = []
    for x in packed:
        if x.layer.input_scale is not None or not (x.places or is_gpt_oss):
            raise ValueError(
                f"no format that transformers reads can hold {x.name}, which is packed and has a "
                "static scale, or is tied, transposed or fused on disk: store the state_dict"
            )
        pieces += packed_writing.pieces_of(x.layer, x.key, None if is_gpt_oss else x.places)
    if is_gpt_oss:
        return partial(packed_writing.gpt_oss, packed=pieces), packed
    # transformers reads one form for all dense layers, and one for all experts.
    dense, stacks = ({family for x, family in kinds if x == is_stack} for is_stack in (False, True))
    if len(dense) > 1 or len(stacks) > 1 or (stacks == {"mxfp8"} and dense - stacks):
        raise ValueError(
            f"no format that transformers reads can hold this mixture of {sorted(dense | stacks)}: "
            "store the state_dict"
        )
    fp8 = [] if dense else [x for x in entries if x.places and not (x.layer.layout or x.is_stack)]
    given = dict(getattr(skeleton.config, "quantization_config", None) or {})
    is_fp8 = str(given.get("quant_method")).lower() == "fp8"
    if stacks == {"mxfp8"} or (is_fp8 and stacks <= {"mxfp4"} and dense <= {"mxfp8"}):
        held = filter(_has_e8m0_blocks, fp8 if stacks == {"mxfp4"} else ())
        method = "fp8" if is_fp8 else "mxfp8"
        write = partial(packed_writing.power_of_two_scales, packed=pieces, method=method)
        return write, [*packed, *held]
    write = partial(writing.compressed_tensors, aliases=partial(_aliases, skeleton), packed=pieces)
    return write, [*packed, *filter(_fits_compressed_tensors, fp8)]


def _has_e8m0_blocks(entry: Entry) -> bool:
    """Whether it is dynamic FP8 with powers of two for blocks that are all of one size."""
    layer, scale = entry.layer, entry.layer.weight_scale
    whole = scale.shape == tuple(max(size / SCALE_BLOCK, 1) for size in layer.weight_shape)
    is_plain = layer.recipe == "block" and layer.input_scale is None
    return is_plain and whole and torch.equal(scale.to(E8M0).float(), scale)


def _fits_compressed_tensors(entry: Entry) -> bool:
    """Its blocks start at each matrix's first row, and transformers stacks no experts with them."""
    if entry.layer.recipe != "block":
        return True
    scale = by_row(entry.layer.weight_scale, entry.layer.weight.shape).flatten(0, -2)
    whole = all(merged(scale[rows], SCALE_BLOCK) is not None for rows in entry.places.values())
    return whole and (not entry.is_stack or is_batched(entry.original))


def _checkpoint(
    model: Any, skeleton: Any, entries: list[Entry], extra: dict[str, Any], fine: bool = True
) -> tuple[dict[str, torch.Tensor], dict[str, Any], dict[str, Layer]]:
    """The tensors by key, the quantization_config, and the layers that had to be widened.

    `fine` says whether the format may be Hugging Face's `fp8`.
    """
    write, held = _choose_format(skeleton, entries, fine)
    held_keys = {entry.key for entry in held}
    floats = _float_state(model, entries)
    wide = {entry.key: entry.layer for entry in entries if entry.key not in held_keys}
    for entry in entries:
        if entry.key in wide:
            weight = widened.widen(entry.key, entry.layer, model.dtype)
            floats[entry.key] = weight.mT.contiguous() if entry.transposed else weight
    own_names = _matrix_modules(floats)
    if getattr(write, "func", None) is writing.compressed_tensors:
        skeleton = _unstacking(skeleton, skeleton, transposing=True)
    state = revert_weight_conversion(skeleton, remove_tied_weights_from_state_dict(floats, model))
    ignored = _ignored(skeleton, own_names, _matrix_modules(extra | state), held)
    if write is writing.fine_grained and _misread_as_fp8(
        held, (*ignored, *(skeleton._keep_in_fp32_modules or ())), state.keys() - floats.keys()
    ):
        return _checkpoint(model, skeleton, entries, extra, fine=False)
    fp8 = (each for each in held if not each.layer.layout)
    pieces = [x for each in fp8 for x in writing.pieces_of(each.layer, each.module, each.places)]
    scales, settings = write(pieces, ignored)
    if write is writing.fine_grained:  # To run static experts, transformers wants these stacked.
        for entry in (x for x in held if x.is_stack):
            if (static := entry.layer.input_scale) is not None:
                scales[f"{entry.key}_activation_scale"] = static.expand(len(entry.layer.weight))
    tensors = {key: x for key, x in extra.items() if key not in state}
    tensors |= scales | {f"{piece.name}.weight": piece.weight for piece in pieces}
    # safetensors takes no tensors that share memory.
    state |= {key: x.clone(memory_format=torch.contiguous_format) for key, x in tensors.items()}
    return state, settings, wide


def _ignored(skeleton: Any, own: set[str], on_disk: set[str], held: list[Entry]) -> list[str]:
    """The float modules to list, by the model's names for transformers and those on disk for vLLM.

    transformers also skips all that lies inside a listed module, so none may hold an FP8 layer.
    """
    holders = {x for each in held for name in (each.module, *each.places) for x in _path(name)}
    own = {alias for name in own - holders for alias in _aliases(skeleton, name)}
    if skeleton.base_model is skeleton and skeleton.base_model_prefix:
        own.add("lm_head")
    return sorted(x for x in own | on_disk if not {x, _renamed(skeleton, f"{x}.")[:-1]} & holders)


def _aliases(skeleton: Any, name: str) -> list[str]:
    """A module's names, as a reader may take a head off or put one on, or want the text model."""
    prefix = f"{skeleton.base_model_prefix}.".lstrip(".")
    other = prefix + name if skeleton.base_model is skeleton else name.removeprefix(prefix)
    in_text_model = (x.replace("language_model.", "", 1) for x in (name, other))
    return list(dict.fromkeys((name, other, *in_text_model)))


def _misread_as_fp8(held: list[Entry], skipped: tuple[str, ...], renamed: set[str]) -> bool:
    """Whether transformers' reader of `fp8`, which goes by parts of names, would be misled.

    To it "classifier" also skips "pre_classifier", any "experts" are a stack, and a key that
    ends in ".scale" is a weight's scale unless the model has that very name.
    """
    return any(key.endswith(".scale") for key in renamed) or any(
        x.module.startswith(skipped) or x.module.endswith(skipped) or ".experts." in x.module
        for x in held
    )


def _path(name: str) -> Iterator[str]:
    """The module, and those that hold it."""
    return itertools.accumulate(name.split("."), "{}.{}".format)


def _float_state(model: Any, entries: list[Entry]) -> dict[str, torch.Tensor]:
    """All but the FP8 weights and their scales, under the float model's names."""
    by_name = {entry.name: entry for entry in entries}
    rests = {f"{entry.module}.rest.": f"{entry.module}." for entry in entries if entry.is_stack}
    found = {}
    for key, x in model.state_dict().items():
        module, _, name = key.rpartition(".")
        if (entry := by_name.get(module)) is None:
            prefix = key.partition(".rest.")[0] + ".rest."
            found[key.replace(prefix, rests.get(prefix, prefix), 1)] = x
        elif name == "bias":
            found[f"{entry.key}_bias" if entry.is_stack else key] = x
    return found


def _matrix_modules(state: dict[str, torch.Tensor]) -> set[str]:
    return {key.rpartition(".")[0] for key, x in state.items() if x.dim() > 1 and "." in key}


@contextlib.contextmanager
def _standard(model: Any, settings: dict[str, Any]) -> Iterator[None]:
    """Shows transformers this quantization_config alone. Other models may share the config."""
    config, quantizer = model.config, vars(model).pop("hf_quantizer", None)
    model.config = copy.deepcopy(config)
    vars(model.config.get_text_config(decoder=True)).pop("quantization_config", None)
    vars(model.config).pop("compression_config", None)
    model.config.quantization_config = settings
    try:
        yield
        # transformers records these in any model's config, which may be saved by itself later.
        config.architectures, config.dtype = model.config.architectures, model.dtype
    finally:
        model.config = config
        if quantizer is not None:
            model.hf_quantizer = quantizer
