"""Kernels that only wait or read the clock: to measure it, and to hold a stream for the timer."""

from dataclasses import dataclass, field

import torch
from cutlass import Int64, cute

from twofold.common.kernel.probes.base import Probe, at


@dataclass(frozen=True)
class Spin(Probe):
    threads: int = field(default=1, kw_only=True)

    @cute.kernel
    def kernel(self, counts: Int64, _: Int64, nanoseconds: Int64) -> None:
        """Writes the ticks and the nanoseconds that passed."""
        # The timer moves in steps, so both ends of the spin are put at the start of one.
        before = start = cute.arch.globaltimer()
        while start == before:
            start = cute.arch.globaltimer()
        ticks, now = cute.arch.clock64(), start
        while now - start < nanoseconds:
            now = cute.arch.globaltimer()
        passed = cute.arch.clock64() - ticks
        at(counts, torch.int64, 0)[0] = passed
        at(counts, torch.int64, 1)[0] = now - start


@dataclass(frozen=True)
class ReadClocks(Probe):
    threads: int = field(default=1, kw_only=True)

    @cute.kernel
    def kernel(self, table: Int64, _: Int64, sms: Int64) -> None:
        """Writes its SM's row of the table: that SM's ticks, and the card's nanoseconds."""
        sm = Int64(cute.arch.smid())
        if sm < sms:
            row = at(table, torch.int64, sm, width=2)
            row[0], row[1] = cute.arch.clock64(), cute.arch.globaltimer()


@dataclass(frozen=True)
class Gate(Probe):
    threads: int = field(default=1, kw_only=True)
    patience_ns: int = 10**9

    @cute.kernel
    def kernel(self, serving: Int64, gave_up: Int64, ticket: Int64) -> None:
        """Waits until the host serves `ticket`, or says that it gave up. Both are pinned memory."""
        counter, deadline = at(serving, torch.int64).iterator, cute.arch.globaltimer()
        deadline += self.patience_ns
        served = Int64(-1)
        while (served < ticket) & (cute.arch.globaltimer() < deadline):
            served = cute.arch.load(counter, Int64, sem="relaxed", scope="sys")
        if served < ticket:
            at(gave_up, torch.int64)[0] = Int64(1)
