"""The parts of one GEMM kernel. A new feature is a new class in one of these fields."""

from dataclasses import replace
from typing import Any, NamedTuple

from twofold.common.dtypes import FP8
from twofold.common.formats import Granularity, SplitFormat
from twofold.common.gemm.epilogue import Epilogue
from twofold.common.gemm.problem import GemmType, Variant
from twofold.common.gemm.schedulers.base import TileScheduler
from twofold.common.gemm.schedulers.dense import DenseTileScheduler
from twofold.common.gemm.schedulers.grouped import GroupedTileScheduler
from twofold.common.gemm.schedulers.k_grouped import KGroupedTileScheduler
from twofold.common.gemm.schedulers.split_k import SplitKTileScheduler
from twofold.common.gemm.schedulers.stream_k import StreamKTileScheduler
from twofold.common.gemm.schedulers.triangular import TriangularTileScheduler
from twofold.hopper.kernel.gemm.config import WGMMA_M, Config
from twofold.hopper.kernel.gemm.gather import GatherLoader
from twofold.hopper.kernel.gemm.l2_policy import DenseL2Policy, L2Policy
from twofold.hopper.kernel.gemm.loader import Loader
from twofold.hopper.kernel.gemm.mainloops import MAINLOOPS, Mainloop
from twofold.hopper.kernel.gemm.op_outputs import OutputEpilogue
from twofold.hopper.kernel.gemm.quantizing import QuantizingEpilogue
from twofold.hopper.kernel.gemm.quantizing_loader import FoundScalesEpilogue, QuantizingLoader
from twofold.hopper.kernel.gemm.reduction import Reduction
from twofold.hopper.kernel.gemm.split_k import ClusterSplitK
from twofold.hopper.kernel.gemm.splitting import SplittingLoader
from twofold.hopper.kernel.gemm.store import Store
from twofold.hopper.kernel.gemm.stream_k import StreamKReduction
from twofold.hopper.kernel.gemm.traits import KernelTraits

_FIRST_THAT_SUITS: Any = None  # of MAINLOOPS, which `fit` finds


class Parts(NamedTuple):
    scheduler: type[TileScheduler] = DenseTileScheduler
    loader: type[Loader] = Loader
    l2_policy: type[L2Policy] = L2Policy
    mainloop: type[Mainloop] = _FIRST_THAT_SUITS
    reduction: type[Reduction] = ClusterSplitK
    epilogue: type[Epilogue] = Epilogue
    store: type[Store] = Store

    @staticmethod
    def of(variant: Variant) -> "Parts":
        """The usual parts for a variant."""
        parts = Parts()
        if variant.gemm_type is GemmType.M_GROUPED:
            parts = parts._replace(scheduler=GroupedTileScheduler)
        elif variant.gemm_type is GemmType.K_GROUPED:
            parts = parts._replace(scheduler=KGroupedTileScheduler)
        elif variant.gemm_type.triangular:
            parts = parts._replace(scheduler=TriangularTileScheduler)
        elif variant.a.dtype not in FP8:
            parts = parts._replace(scheduler=SplitKTileScheduler)
        else:
            parts = parts._replace(l2_policy=DenseL2Policy)
        if isinstance(variant.a, SplitFormat):
            parts = parts._replace(loader=SplittingLoader)
        elif variant.gather_a:
            parts = parts._replace(loader=GatherLoader)
        elif variant.prologue:
            parts = parts._replace(loader=QuantizingLoader)
        if variant.prologue and variant.prologue.granularity == Granularity.ROW:
            parts = parts._replace(epilogue=FoundScalesEpilogue)
        elif variant.d.block_scaled:
            parts = parts._replace(epilogue=QuantizingEpilogue)
        elif variant.output_names:
            parts = parts._replace(epilogue=OutputEpilogue)
        return parts

    def __repr__(self) -> str:
        return f"Parts({', '.join(part.__name__ for part in self if part)})"


def fit(config: Config, variant: Variant, parts: Parts | None = None) -> KernelTraits:
    """The kernel's traits, or a ValueError that says what does not fit."""
    parts = parts or Parts.of(variant)
    if config.stream_k and parts.scheduler is DenseTileScheduler:
        parts = parts._replace(scheduler=StreamKTileScheduler, reduction=StreamKReduction)
    loops = [parts.mainloop] if parts.mainloop else MAINLOOPS
    *others, last = (KernelTraits(config, variant, parts._replace(mainloop=x)) for x in loops)
    traits = next((each for each in others if each.parts.mainloop.suits(each)), last)
    traits.check()
    if (held := traits.parts.mainloop.held_stages(traits)) > traits.stages:
        if len(traits.acc.mma_tiles) == 1:
            raise ValueError(f"{config} is not allowed: shared memory must hold {held} stages")
        # Each MMA tile then becomes a work tile of its own, whose stages are smaller.
        tile = WGMMA_M * traits.consumers, traits.acc.mma_n
        return fit(replace(config, tile=tile[::-1] if config.swap_ab else tile), variant, parts)
    return traits
