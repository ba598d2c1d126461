"""The contract between an op and the kernels that implement it."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from twofold.common.program import Fingerprinted


class Kernel(Fingerprinted, ABC):
    """One implementation of an op. Its constructor takes the op's static arguments and `tune`.

    Building a kernel compiles nothing. Pass `self.fingerprint` to `build` and `load` as their salt:
    it covers a subclass's source, so an edited kernel never runs its old binary.
    """

    supported_archs: ClassVar[list[int] | None] = None  # such as [90]; None allows any
    # Whether `__call__` can be recorded: it takes stand-ins for tensors, and ends in `run_program`.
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

    def is_recordable(self) -> bool:
        return bool(vars(type(self)).get("recordable"))

    @classmethod
    def require_arch(cls, arch: int) -> None:
        if cls.supported_archs is not None and arch not in cls.supported_archs:
            raise ValueError(
                f"{cls.__name__} is not supported on architecture sm_{arch}; "
                f"its supported_archs are {cls.supported_archs}"
            )
