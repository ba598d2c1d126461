"""The files that `twofold quantize` carries over beside the weights: all but the float weights."""

import codecs
import contextlib
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import list_repo_files, snapshot_download
from huggingface_hub.constants import HF_HUB_OFFLINE

from twofold.integrations.checkpoints.damage import open_tensors, read_json, require_fetched
from twofold.integrations.checkpoints.folders import CONFIG, MODELOPT_CONFIG, SCALES
from twofold.integrations.checkpoints.staging import contents
from twofold.integrations.checkpoints.weight_files import WeightFiles

_COPY = "another copy of the float weights"
_FORMATS = r"(safetensors|bin|pth?|h5|msgpack|ot|onnx(_data.*)?|gguf|tflite|mlmodel|xml)"
_STEMS = r"(pytorch_|tf_|flax_|rust_|openvino_)?model|consolidated"
# Patterns for a file's path in the folder, and why such a file is left out.
_LEFT_OUT = {
    rf"({_STEMS})(\.[^/]+|-\d+-of-\d+)?\.{_FORMATS}(\.index[^/]*\.json)?": _COPY,
    r"[^/]+\.(gguf|onnx|onnx_data|tflite)": _COPY,
    rf"(original|metal)/.+\.{_FORMATS}(\.index\.json)?": _COPY,
    r"(onnx|openvino|coreml)/.+": "an export of the float model",
    r"checkpoint-\d+/.+|(optimizer|scheduler|rng_state)(_\d+)?\.(pth?|bin)": "training state",
    rf"{re.escape(MODELOPT_CONFIG)}|{re.escape(SCALES)}": "it describes another checkpoint",
}
_TOOLS = re.compile(r"(^|/)(\.git|\.cache|__pycache__)(/|$)")  # no part of any model
# The JSON files that transformers, sentence-transformers and vLLM read.
_SETTINGS = re.compile(
    r"(.*config.*|tokenizer|vocab|added_tokens|special_tokens_map|chat_template|modules|params"
    r"|tekken)\.json"
)
_VOCABULARY = re.compile(r".*\.(model|spm|tiktoken)|vocab\.txt")
_ILLUSTRATIONS = {".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf", ".mp4", ".mp3", ".wav"}


class Companions(NamedTuple):
    home: Path
    carried: list[str]  # paths in `home`
    left_out: dict[str, str]  # and the reason for each

    def copy_to(self, folder: Path) -> None:
        for name in self.carried:
            source, target = self.home / name, folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if _SETTINGS.fullmatch(source.name):  # transformers takes no byte order mark.
                target.write_bytes(source.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                shutil.copyfile(source, target)


def find_companions(name: str, weights: WeightFiles, out: Path) -> Companions:
    """Checks each file that will be carried over. `out` may lie in the model's own folder."""
    home, unfetched = (Path(name), []) if Path(name).is_dir() else _download(name)
    rewritten = {home / CONFIG, weights.entry, *weights.paths}
    carried, left_out = [], {each: _reason(each) or _COPY for each in unfetched}
    for path in contents(home):
        each = path.relative_to(home).as_posix()
        if path in rewritten or _TOOLS.search(each) or out.resolve() in path.resolve().parents:
            continue
        if reason := _reason(each) or _reason_inside(path, home, weights):
            left_out[each] = reason
        else:
            _require_readable(path)
            carried.append(each)
    read = {path.name for path in rewritten}
    return Companions(home, carried, {x: why for x, why in left_out.items() if x not in read})


def _download(name: str) -> tuple[Path, list[str]]:
    """The snapshot's folder, and the files that are not worth downloading."""
    unwanted = [] if HF_HUB_OFFLINE else [each for each in list_repo_files(name) if _reason(each)]
    return Path(snapshot_download(name, ignore_patterns=unwanted)), unwanted


def _reason(name: str) -> str | None:
    return next((why for pattern, why in _LEFT_OUT.items() if re.fullmatch(pattern, name)), None)


def _reason_inside(path: Path, home: Path, weights: WeightFiles) -> str | None:
    """Why a file is left out, going by what it holds."""
    if path.suffix.lower() in _ILLUSTRATIONS:
        try:
            require_fetched(path)
        except (OSError, ValueError):
            return "an illustration that was not fetched"
    elif path.suffix == ".safetensors" and path.parent == home:
        with contextlib.suppress(OSError, ValueError):  # `_require_readable` reports these.
            if weights.tensors.keys() & set(open_tensors(path).keys()):
                return _COPY
    return None


def _require_readable(path: Path) -> None:
    require_fetched(path)
    if _SETTINGS.fullmatch(path.name):
        read_json(path, "utf-8-sig", dict | list)
    elif path.suffix == ".safetensors":
        open_tensors(path)
    elif _VOCABULARY.fullmatch(path.name) and not path.stat().st_size:
        raise ValueError(f"{path} is empty")
