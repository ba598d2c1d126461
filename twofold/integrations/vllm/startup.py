"""Start-up: one log entry for a model's layers, and compiling all that they can need."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from vllm.distributed import get_tensor_model_parallel_rank

from twofold import precompile
from twofold.common.device import DeviceInfo, card_of
from twofold.integrations.vllm import TAKEN, log

Programs = Callable[[DeviceInfo], Iterable[Any]]


class Taken(NamedTuple):
    """What start-up needs to know of a layer that twofold has taken."""

    form: str  # for the log, such as "row scales and dynamic activations"
    programs: Programs


# Of the layers that were created since a model was last finished.
_names: dict[str, list[str]] = defaultdict(list)  # by what became of them
_programs: list[Programs] = []


def take(name: str, taken: Taken) -> None:
    _names[f"{TAKEN}, with {taken.form}"].append(name)
    _programs.append(taken.programs)


def assist(name: str, how: str, programs: Programs) -> None:
    """For a layer that stays with vLLM, but for one step. `how` heads a line of the log."""
    _names[how].append(name)
    _programs.append(programs)


def leave(name: str, reason: str) -> None:
    _names[f"Left to vLLM, as {reason}"].append(name)


def finish_before_processing(method: Any) -> None:
    """vLLM has no hook for a loaded model, but creates every layer before it processes one."""
    process = method.process_weights_after_loading

    def process_weights_after_loading(layer: Any) -> None:
        _finish()
        process(layer)

    method.process_weights_after_loading = process_weights_after_loading


def _finish() -> None:
    is_first = get_tensor_model_parallel_rank() == 0
    if _names and is_first:
        lines = (f"  {fate}: {_summary(names)}" for fate, names in sorted(_names.items())[::-1])
        level = logging.INFO if any(x.startswith(TAKEN) for x in _names) else logging.WARNING
        log.log(level, "twofold's layers:\n%s", "\n".join(lines))
    _names.clear()
    if all_of := _programs.copy():
        _programs.clear()
        prepare(*all_of)


def prepare(*all_of: Programs) -> None:
    device, is_first = torch.cuda.current_device(), get_tensor_model_parallel_rank() == 0
    wanted = [program for programs in all_of for program in programs(card_of(device))]
    # Ranks that share a cache wait for each other's kernels, and so compile each only once.
    compiled = precompile.load_all(wanted, device, progress=is_first)
    if is_first:
        log.info("twofold's %d kernels are ready; %d were new.", len(set(wanted)), compiled)


def _summary(names: list[str]) -> str:
    counts = Counter(re.sub(r"\.\d+(?=\.)", ".*", name) for name in names)
    return ", ".join(f"{pattern} ({count})" for pattern, count in counts.items())
