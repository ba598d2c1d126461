"""The reduction as ops see it: one kernel class for matvec, softmax and the norms."""

from collections.abc import Callable

import torch
import tvm_ffi

from twofold.common.device import (
    ARCHS,
    DeviceInfo,
    card_at_hand,
    card_of,
    current_stream,
)
from twofold.common.jit.memo import Memo
from twofold.common.kernel.stream.plan import ReductionPlan, choose
from twofold.common.kernel.stream.task import Geometry, Operands, Task
from twofold.common.kernel_base import Kernel
from twofold.common.memory import address_of
from twofold.common.program import build, load

Launch = Callable[[Operands], None]

_TYPICAL = Task("softmax", torch.bfloat16, 4096, 4096)
_launchers: Memo[tuple[object, ...], Launch] = Memo()


def bind(task: Task, plan: ReductionPlan, device: int, salt: str = "") -> Launch:
    program = load(plan.program, card_of(device).arch, salt)
    geometry = tvm_ffi.convert(tuple(getattr(task, name) for name in Geometry._fields))
    split, allocate = tvm_ffi.convert(plan.split), torch.zeros if plan.zeroed else torch.empty

    def launch(operands: Operands) -> None:
        # Each call has its own, so that streams and graphs share nothing.
        size, where = plan.workspace, operands.x.device
        workspace = allocate(size, dtype=torch.uint8, device=where) if size else None
        addresses = tuple(address_of(x) for x in (*operands, workspace))
        program(addresses, geometry, split, current_stream(device))

    return launch


class Reduction(Kernel):
    supported_archs = list(ARCHS)

    def plan(self, task: Task, card: DeviceInfo) -> ReductionPlan:
        return choose(task, card)

    def compile(self, arch: int, task: Task = _TYPICAL) -> None:
        self.require_arch(arch)
        build(self.plan(task, card_at_hand(arch)).program, arch, self.fingerprint)

    def __call__(self, task: Task, operands: Operands) -> None:
        device = operands.x.get_device()
        if (launch := _launchers.get(key := (type(self), task, device))) is None:
            plan = self.plan(task, card_of(device))
            launch = _launchers.keep(key, bind(task, plan, device, self.fingerprint))
        launch(operands)
