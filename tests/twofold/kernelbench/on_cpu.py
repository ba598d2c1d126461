"""The scorer with no GPU: small shapes, and the host's clock."""

import contextlib
import statistics
import time
from functools import partial

from twofold.kernelbench import child


class HostStopwatch:
    joining = contextlib.nullcontext

    def flush(self):
        pass

    def card(self):
        return {"gpu": "none"}

    def time(self, call, around):
        seconds = []
        for _ in range(8):
            with around():
                start = time.perf_counter()
                call()
                seconds.append(time.perf_counter() - start)
        return 1000 * statistics.median(seconds), True


main = partial(child.main, full=False, device="cpu", stopwatch=HostStopwatch)
