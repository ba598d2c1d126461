"""The evaluator's child process."""

import ctypes
import faulthandler
import json
import os
import resource
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from twofold.kernelbench import table
from twofold.kernelbench.entry import DTYPES, Case
from twofold.kernelbench.evaluator import signature
from twofold.kernelbench.judge import judge
from twofold.kernelbench.stopwatch import Stopwatch

_PR_SET_PDEATHSIG = 1


def main(
    full: bool = True, device: str = "cuda", stopwatch: Callable[[], Stopwatch] = Stopwatch
) -> NoReturn:
    # This process has its own session, so whatever kills the parent would miss it.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # A crash should leave the candidate's line: no core file, and not tvm-ffi's C backtrace.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    faulthandler.enable(all_threads=False)
    request = json.load(sys.stdin)
    os.set_inheritable(request["pipe"], False)

    def report(result: dict[str, Any]) -> None:
        text = json.dumps(result).encode()
        os.write(request["pipe"], b"\n%s %s\n" % (signature(request["key"], text), text))

    case = Case(table.named(request["name"]), full, DTYPES[request["dtype"]], device)
    report(judge(case, Path(request["path"]), stopwatch(), report))
    os._exit(0)  # A candidate's threads and exit handlers get no turn.
