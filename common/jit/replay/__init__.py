"""Host code, recorded once with symbolic sizes and replayed for any other.

Checking a GEMM's arguments in plain Python takes ten times as long as launching it, and a server
meets a new M with nearly every request. So an op runs once on stand-ins for its tensors. Each
comparison that it makes of a size becomes a guard, and each allocation or launch a statement, of
one straight-line function. A later call that passes the guards would have taken the same branches.

`symbols.py` has the sizes and their guards, `tensors.py` the stand-ins, and `recording.py` the
function that is made of them. With real arguments, the helpers below just make their call.
"""

from twofold.common.jit.replay.recording import defer, derive, is_recording, run_program
from twofold.common.jit.replay.symbols import apply

__all__ = ["apply", "defer", "derive", "is_recording", "run_program"]
