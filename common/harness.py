"""The harness of every kernel's entry point: it checks, then times, and parses the flags."""

import argparse
import math
import statistics
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any, NoReturn

from twofold.common.bench import timing
from twofold.common.device import require_arch


@dataclass(frozen=True)
class Trial:
    """The settings of one `run()`: the check's tolerance, and the launches to time."""

    tolerance: float = 0.1
    warmup_iterations: int = 0
    iterations: int = 1
    skip_ref_check: bool = False
    use_cold_l2: bool = False

    def __post_init__(self) -> None:
        require_integer("warmup_iterations", self.warmup_iterations, least=0)
        require_integer("iterations", self.iterations, least=0)
        if require_number("tolerance", self.tolerance) < 0:
            raise ValueError(f"tolerance must be 0 or more; got {self.tolerance}")

    def run(
        self,
        arch: int,
        build: Callable[[], object],
        check: Callable[[float], None],
        make_call: Callable[[], timing.Call],
    ) -> float:
        """The median microseconds of a launch, or NaN with no iterations.

        With nothing to check either, it only builds, and needs no GPU.
        """
        if self.skip_ref_check and not self.iterations:
            build()
            return math.nan
        require_arch(arch, "running this kernel")
        if not self.skip_ref_check:
            check(self.tolerance)
        if not self.iterations:
            return math.nan
        times = timing.samples(
            make_call(), self.iterations, self.warmup_iterations, self.use_cold_l2
        )
        return statistics.median(times.us)


def require_integer(name: str, value: object, least: int = 1) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be {least} or more; got {value}")
    return value


def require_integers(name: str, values: object, count: int) -> Any:
    """`values` as a tuple of `count` positive integers."""
    if not isinstance(values, tuple | list) or len(values) != count:
        raise ValueError(f"{name} must be {count} positive integers; got {values!r}")
    return tuple(require_integer(f"each of {name}", value) for value in values)


def require_choice(name: str, value: object, allowed: Iterable[object]) -> None:
    if value not in (allowed := tuple(allowed)):
        raise ValueError(f"{name} must be one of {allowed}; got {value!r}")


def require_number(name: str, value: object) -> float:
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number; got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite; got {value}")
    return float(value)


def integers(text: str) -> tuple[int, ...]:
    """A flag's value such as 128,128."""
    return tuple(int(part) for part in text.split(","))


class Script(argparse.ArgumentParser):
    """A parser that already has a `Trial`'s flags."""

    def __init__(self, description: str | None, tolerance: float = Trial.tolerance) -> None:
        super().__init__(
            description=description, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        self.add_argument("--tolerance", type=float, default=tolerance, help="of the check")
        self.add_argument("--warmup_iterations", type=int, default=0)
        self.add_argument("--iterations", type=int, default=1, help="launches to time")
        self.add_argument("--skip_ref_check", action="store_true")
        self.add_argument("--use_cold_l2", action="store_true", help="flush L2 before each launch")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")

    def main(self, body: Callable[[argparse.Namespace, Trial], None]) -> None:
        """Runs `body`. The exit status is 2 for bad flags, and 1 for a wrong result or no GPU."""
        flags = self.parse_args()
        try:
            trial = Trial(**{field.name: getattr(flags, field.name) for field in fields(Trial)})
            body(flags, trial)
        except (ValueError, TypeError) as error:
            self.error(str(error))
        except (RuntimeError, AssertionError) as error:
            sys.exit(f"FAIL: {error}")
        print("PASS (the result was not checked)" if trial.skip_ref_check else "PASS")
