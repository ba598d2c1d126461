"""The base of a GEMM's parts. Each declares its needs in plain Python, before any compiling."""

from typing import Any

from twofold.common.dsl.smem import Buffer

UNPREPARED: Any = None  # a field's value until `prepare` sets it


class Part:
    """A scheduler, loader, mainloop, reduction, epilogue or store. `traits` are the architecture's.

    In the kernel's host stub, a part's `create` binds it to the call's tensors. In the kernel,
    `prepare` binds it to its shared memory.
    """

    @classmethod
    def storage(cls, traits: Any) -> list[Buffer]:
        """The shared memory that this part needs."""
        return []

    @classmethod
    def check(cls, traits: Any) -> None:
        """Raises a ValueError if this part cannot serve the config and variant."""
