"""A GEMM as its op sees it: choose a plan for a problem, load its kernel, and launch it."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from twofold.common.bench import timing, tuning
from twofold.common.device import DeviceInfo, card_of, current_stream
from twofold.common.gemm.buckets import batch_bucket, row_bucket, row_buckets, table_limit
from twofold.common.gemm.case import Case
from twofold.common.gemm.params import ExtraTensor, GemmPointers, GemmShape
from twofold.common.gemm.problem import (
    Extras,
    GemmType,
    Launch,
    Operands,
    Problem,
    Strides,
    Variant,
)
from twofold.common.jit.memo import Memo
from twofold.common.jit.replay import derive, is_recording, run_program
from twofold.common.kernel_base import Kernel
from twofold.common.program import Program, build

# A loaded kernel with its plan's constants. It takes pointers, a shape, extra tensors and a stream.
Launcher = Callable[[Any, Any, Any, int], None]


class Plan(Protocol):
    """All that an architecture's heuristic chooses."""

    @property
    def compiled_in(self) -> object:
        """The choices that its kernel depends on."""

    def program(self, problem: Problem) -> Program: ...


APlan = TypeVar("APlan", bound=Plan)

_MOST_ROWS = 2**17  # More rows bring no new config.
_ANY = Strides(0, 0)  # A recordable kernel's plans do not depend on strides.
_launchers: Memo[tuple[object, ...], Any] = Memo()


def run(
    launcher: Launcher,
    problem: Problem,
    device: int,
    operands: Operands,
    extras: Extras | None = None,
) -> None:
    """Launches on the current stream of `device`, which must be the current device."""
    others = ExtraTensor.all_of(problem.variant, extras)
    run_program(
        launcher, GemmPointers.of(operands), GemmShape.of(problem), others, current_stream(device)
    )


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
    def launcher(self, problem: Problem, plan: APlan, device: int) -> Launcher:
        """It serves every problem of that variant. `device` is current, now and at each launch."""

    def bind(self, problem: Problem, plan: APlan, device: int) -> Launch:
        """A launcher that has only the tensors left to be given."""
        return partial(self._run, plan, self.launcher(problem, plan, device), problem, device)

    def compile(
        self, arch: int, problem: Problem | None = None, card: DeviceInfo | None = None
    ) -> None:
        self.require_arch(arch)
        problem = problem or self.typical
        build(self.plan(problem, card or self.usual_card).program(problem), arch, self.fingerprint)

    def programs(self, card: DeviceInfo, *args: Any) -> list[Program]:
        problem, *_ = args
        by_config = {}  # Fitting a config takes far longer than choosing it.
        for each in self.at_every_size(problem):
            plan: Any = self.plan(each, card)
            by_config[plan.config] = plan, each
        return [plan.program(each) for plan, each in by_config.values()]

    def at_every_size(self, problem: Problem) -> list[Problem]:
        """The problem at each size that can have a plan of its own, as the tokens vary."""
        return [replace(problem, m=m) for m in row_buckets(_MOST_ROWS)]

    def __call__(self, problem: Problem, operands: Operands, extras: Extras | None = None) -> None:
        device = operands.d.get_device()
        if is_recording():
            p, key = (
                problem,
                (
                    self,
                    problem.variant,
                    problem.batch_invariant,
                    problem.offsets,
                    problem.in_layer,
                    device,
                ),
            )
            table = _launchers.get(key) or _launchers.keep(key, _PlanTable(*key))
            choice = derive(table.choose, p.m, p.n, p.k, p.batches, p.groups)
            self._run(choice[0], choice[1], problem, device, operands, extras)
        else:
            self._bound(problem, device)(operands, extras)

    def is_recordable(self) -> bool:
        return super().is_recordable() and not self.tune  # Tuning times each problem as it is.

    def _run(
        self,
        plan: APlan,
        launcher: Launcher,
        problem: Problem,
        device: int,
        operands: Operands,
        extras: Extras | None = None,
    ) -> None:
        run(launcher, problem, device, operands, extras)

    def _bound(self, problem: Problem, device: int) -> Launch:
        key = self, problem, device
        launch: Launch | None = _launchers.get(key)
        if launch is None:
            card = card_of(device)
            self.require_arch(card.arch)
            tuned = self._tuned(problem, device) if self.tune else None
            launch = self.bind(problem, tuned or self.plan(problem, card), device)
            if tuned or not self.tune:
                _launchers.keep(key, launch)
        return launch

    def _tuned(self, problem: Problem, device: int) -> APlan | None:
        card = card_of(device)
        plans = list(dict.fromkeys([self.plan(problem, card), *self.contenders(problem, card)]))
        twin = Case.like(problem)  # The user's `out` must not be touched.
        copies = cache(twin.cold_tensors)

        def calls(plan: APlan) -> list[timing.Call]:
            launch = self.bind(twin.problem, plan, device)
            return [partial(launch, *tensors) for tensors in copies()]

        return tuning.fastest((problem, self.fingerprint), plans, calls)


class _PlanTable:
    """A kernel's plans for one variant, by bucket of M. A replay looks its launcher up here."""

    def __init__(
        self,
        kernel: GemmKernel[Any],
        variant: Variant,
        invariant: bool,
        offsets: bool,
        in_layer: bool,
        device: int,
    ) -> None:
        kernel.require_arch(card_of(device).arch)
        self._kernel, self._device, self._in_layer = kernel, device, in_layer
        self._variant, self._invariant, self._offsets = variant, invariant, offsets
        self._choices: Memo[tuple[int, ...], tuple[Any, Launcher]] = Memo(limit=2**15)
        self._plans: Memo[tuple[int, ...], dict[int, Any]] = Memo(limit=256)

    def choose(self, m: int, n: int, k: int, batches: int, groups: int) -> tuple[Any, Launcher]:
        key = row_bucket(m), n, k, batch_bucket(batches), groups
        return self._choices.get(key) or self._load(key[0], key[1:])

    def _load(self, m: int, sizes: tuple[int, ...]) -> tuple[Any, Launcher]:
        """Loads the kernel for M. Other buckets that use it are filled at the same time."""
        card, kernel = card_of(self._device), self._kernel
        if (plans := self._plans.get(sizes)) is None:
            # With groups, K may be the count of tokens, and then no sizes come twice.
            grouped = self._variant.gemm_type is GemmType.M_GROUPED
            usual = [] if grouped else row_buckets(table_limit(1))
            plans = {each: kernel.plan(self._problem(each, *sizes), card) for each in usual}
            self._plans.keep(sizes, plans)
        problem = self._problem(m, *sizes)
        plan = plans.get(m) or kernel.plan(problem, card)
        choices = {plan: (plan, kernel.launcher(problem, plan, self._device))}
        for each, other in plans.items():
            if m in plans and other.compiled_in == plan.compiled_in:
                if other not in choices:
                    choices[other] = other, kernel.launcher(problem, other, self._device)
                self._choices.keep((each, *sizes), choices[other])
        return self._choices.keep((m, *sizes), choices[plan])

    def _problem(self, m: int, n: int, k: int, batches: int, groups: int) -> Problem:
        return Problem(
            m, n, k, batches, _ANY, _ANY, _ANY, self._variant,
            batch_invariant=self._invariant, groups=groups, offsets=self._offsets,
            in_layer=self._in_layer,
        )  # fmt: skip
