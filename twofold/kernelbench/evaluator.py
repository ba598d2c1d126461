"""Judges a candidate in a child process, so that whatever it does is a result."""

import contextlib
import hmac
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from twofold.common.device import require_cuda
from twofold.measure.checks import require_amount

TIME_LIMIT_S = 180.0

_CHILD = "twofold.kernelbench.child"
_START_S = 300  # for the child's own imports and its timing of the reference
_MARK = "TWOFOLD_CANDIDATE"
_TAIL_BYTES = 3000
_LINE_BYTES = 1 << 16


def evaluate(
    task: Mapping[str, str], code: str, time_limit_s: float = TIME_LIMIT_S
) -> dict[str, Any]:
    """The result of `code` on a task from `Environment.reset`. It runs with the caller's rights.

    Raises `RuntimeError` for a failure before the candidate is imported, which is not its fault.
    """
    require_amount("time_limit_s", time_limit_s)
    require_cuda("scoring a candidate")
    with tempfile.TemporaryDirectory(prefix="twofold-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "candidate.py")  # The DSL and Triton need their source in a file.
        path.write_text(code, encoding="utf-8", errors="backslashreplace")
        child = _Child({"name": task["name"], "dtype": task["dtype"], "path": str(path)})
        try:
            ending = child.wait(time_limit_s)
        finally:
            child.end()
    tail = child.tail.decode(errors="replace").strip()
    if (result := child.result) is None:
        raise RuntimeError(f"the scorer {ending} before it imported the candidate: {tail}")
    if "feedback" not in result:
        result["feedback"] = f"the process {ending}" + (tail and f"; its output ended:\n{tail}")
    return result | {"feedback": _printable(result["feedback"])}


def signature(key: str, text: bytes) -> bytes:
    return hmac.digest(key.encode(), text, "sha256").hex().encode()


class _Child:
    """It reports on a pipe of its own, in signed lines: a candidate can write to any pipe."""

    def __init__(self, request: dict[str, str]) -> None:
        self.result: dict[str, Any] | None = None  # the latest; only the last has feedback
        self.tail = b""
        self._key, self._mark = secrets.token_hex(), secrets.token_hex()
        self._started = threading.Event()
        reports, theirs = os.pipe()
        boot = f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; from {_CHILD} import main"
        self._process = subprocess.Popen(
            [sys.executable, "-c", f"{boot}; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[theirs],
            env=os.environ | {_MARK: self._mark, "PYTHONUNBUFFERED": "1"},
            start_new_session=True,
        )
        os.close(theirs)
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError), self._process.stdin as stdin:
            stdin.write(json.dumps(request | {"key": self._key, "pipe": theirs}).encode())
        self._readers = [
            threading.Thread(target=self._read_reports, args=[reports], daemon=True),
            threading.Thread(target=self._read_output, args=[self._process.stdout], daemon=True),
        ]
        for reader in self._readers:
            reader.start()

    def wait(self, time_limit_s: float) -> str:
        """How it ended, in words."""
        if not self._started.wait(_START_S):
            return f"took {_START_S} s"
        try:
            status = self._process.wait(time_limit_s)
        except subprocess.TimeoutExpired:
            return f"was stopped at the time limit of {time_limit_s:g} s"
        if status < 0:
            return f"crashed with signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status} and no result"

    def end(self) -> None:
        """Kills its process group, and those of its descendants that have left the group."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        killed: set[int] = set()
        while strays := self._marked() - killed:
            for pid in strays:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            killed |= strays
        self._process.wait()
        for reader in self._readers:
            reader.join(timeout=5)  # One that dropped the mark too may hold the pipes open.

    def _marked(self) -> set[int]:
        found = set()
        for name in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if f"{_MARK}={self._mark}".encode() in Path("/proc", name, "environ").read_bytes():
                    found.add(int(name))
        return found

    def _read_reports(self, descriptor: int) -> None:
        with open(descriptor, "rb") as pipe:
            while line := pipe.readline(_LINE_BYTES):
                signed, _, text = line.strip().partition(b" ")
                if signed == signature(self._key, text):
                    self.result = json.loads(text)
                    self._started.set()
        self._started.set()

    def _read_output(self, pipe: IO[bytes]) -> None:
        with pipe:
            while chunk := os.read(pipe.fileno(), _LINE_BYTES):
                self.tail = (self.tail + chunk)[-_TAIL_BYTES:]


def _printable(text: str) -> str:
    """A candidate's words must not steer a terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
