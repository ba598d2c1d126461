"""A GEMM as its op sees it: choose a plan once for each problem, then only launch."""

from abc import abstractmethod
from functools import cache, partial
from typing import ClassVar, Generic, Protocol, TypeVar

from twofold.common import timing, tuning
from twofold.common.device import DeviceInfo, card_of
from twofold.common.gemm.problem import Extras, Operands, Problem, Variant
from twofold.common.gemm.testing.inputs import stand_in
from twofold.common.kernel_base import Kernel
from twofold.common.memo import Memo
from twofold.common.program import Program, build


class Launch(Protocol):
    def __call__(self, operands: Operands, extras: Extras | None = None) -> None: ...


class Plan(Protocol):
    """All that an architecture's heuristic chooses."""

    def program(self, problem: Problem) -> Program: ...


APlan = TypeVar("APlan", bound=Plan)

_launchers: Memo[tuple[object, ...], Launch] = Memo()


class GemmKernel(Generic[APlan], Kernel):
    # What `compile` builds, and for which card, unless it is told.
    typical = Problem.packed(4096, 4096, 4096, 1, Variant())
    usual_card: ClassVar[DeviceInfo]

    @abstractmethod
    def plan(self, problem: Problem, card: DeviceInfo) -> APlan: ...

    @abstractmethod
    def contenders(self, problem: Problem, card: DeviceInfo) -> list[APlan]:
        """What `tune=True` times, beside `plan`."""

    @abstractmethod
    def bind(self, problem: Problem, plan: APlan, device: int) -> Launch:
        """A launcher for `problem`. `device` is current, now and when it is called."""

    def compile(
        self, arch: int, problem: Problem | None = None, card: DeviceInfo | None = None
    ) -> None:
        self.require_arch(arch)
        problem = problem or self.typical
        build(self.plan(problem, card or self.usual_card).program(problem), arch, self.fingerprint)

    def __call__(self, problem: Problem, operands: Operands) -> None:
        device = operands.d.get_device()
        key = self, problem, device
        if (launch := _launchers.get(key)) is None:
            card = card_of(device)
            self.require_arch(card.arch)
            tuned = self._tuned(problem, device) if self.tune else None
            launch = self.bind(problem, tuned or self.plan(problem, card), device)
            if tuned or not self.tune:
                _launchers.keep(key, launch)
        launch(operands)

    def _tuned(self, problem: Problem, device: int) -> APlan | None:
        card = card_of(device)
        plans = list(dict.fromkeys([self.plan(problem, card), *self.contenders(problem, card)]))
        data = cache(partial(stand_in, problem))  # The user's `out` must not be touched.

        def calls(plan: APlan) -> list[timing.Call]:
            twin, copies = data()
            launch = self.bind(twin, plan, device)
            return [partial(launch, operands) for operands in copies]

        return tuning.fastest((problem, self.fingerprint), plans, calls)
