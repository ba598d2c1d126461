"""The contract between an op and the kernels that implement it."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple

from twofold.common.device import DeviceInfo, card_of, current_stream
from twofold.common.jit.replay import run_program
from twofold.common.program import Fingerprinted, Program, load


class Listing(NamedTuple):
    """A dry run for a card that need not be present, in which launches only note their programs."""

    card: DeviceInfo
    programs: list[Program]


_listing: ContextVar[Listing | None] = ContextVar("twofold_listing", default=None)
current_listing = _listing.get


@contextlib.contextmanager
def listing_for(card: DeviceInfo) -> Iterator[list[Program]]:
    token = _listing.set(listing := Listing(card, []))
    try:
        yield listing.programs
    finally:
        _listing.reset(token)


def target_card(device: int) -> DeviceInfo:
    """The card to plan for: the one whose programs are being listed, or else that device."""
    return listing.card if (listing := current_listing()) else card_of(device)


def launch_program(program: Program, device: int, *args: Any, salt: str = "") -> None:
    """Loads a program whose last argument is a stream, and launches it on the current one."""
    if listing := current_listing():
        listing.programs.append(program)
    else:
        run_program(load(program, card_of(device).arch, salt), *args, current_stream(device))


class Kernel(Fingerprinted, ABC):
    """One implementation of an op. Its constructor takes the op's static arguments and `tune`.

    Building a kernel compiles nothing. Pass `self.fingerprint` to `build` and `load` as their salt:
    it covers a subclass's source, so an edited kernel never runs its old binary.
    """

    supported_archs: ClassVar[list[int] | None] = None  # such as [90]; None allows any
    # Whether `__call__` can be recorded: it takes stand-ins for tensors, and ends in `_launch`.
    # It holds only for the class that says so, as a subclass may expect real tensors.
    recordable: ClassVar[bool] = False

    def __init__(self, tune: bool = False) -> None:
        self.tune = tune

    @abstractmethod
    def compile(self, arch: int) -> None:
        """Fills the disk cache for an architecture. Needs no GPU."""

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """Launches on the current stream. The op has checked the tensors and set their device."""

    def programs(self, card: DeviceInfo, *args: Any) -> list[Program]:
        """All that calls like this one, on meta tensors, can launch for any number of rows."""
        with listing_for(card) as found:
            if self.is_recordable():
                self(*args)
        return found

    def _launch(self, program: Program, device: int, *args: Any) -> None:
        launch_program(program, device, *args, salt=self.fingerprint)

    def is_recordable(self) -> bool:
        return bool(vars(type(self)).get("recordable"))

    @classmethod
    def require_arch(cls, arch: int) -> None:
        if cls.supported_archs is not None and arch not in cls.supported_archs:
            raise ValueError(
                f"{cls.__name__} is not supported on architecture sm_{arch}; "
                f"its supported_archs are {cls.supported_archs}"
            )
