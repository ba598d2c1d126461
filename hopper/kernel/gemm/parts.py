"""The parts of one GEMM kernel. A new feature is a new class in one of these fields."""

from dataclasses import replace
from typing import NamedTuple

from twofold.common.dtypes import FP8
from twofold.common.formats import SplitFormat
from twofold.common.gemm.epilogue import Epilogue
from twofold.common.gemm.problem import GemmType, Variant
from twofold.common.gemm.schedulers.base import TileScheduler
from twofold.common.gemm.schedulers.dense import DenseTileScheduler
from twofold.common.gemm.schedulers.grouped import GroupedTileScheduler
from twofold.common.gemm.schedulers.k_grouped import KGroupedTileScheduler
from twofold.common.gemm.schedulers.split_k import SplitKTileScheduler
from twofold.common.gemm.schedulers.triangular import TriangularTileScheduler
from twofold.hopper.kernel.gemm.config import WGMMA_M, Config
from twofold.hopper.kernel.gemm.gather import GatherLoader
from twofold.hopper.kernel.gemm.loader import Loader
from twofold.hopper.kernel.gemm.quantizing import QuantizingEpilogue
from twofold.hopper.kernel.gemm.split_k import ClusterSplitK
from twofold.hopper.kernel.gemm.splitting import SplittingLoader
from twofold.hopper.kernel.gemm.store import RaggedStore, Store, TransposingStore
from twofold.hopper.kernel.gemm.traits import KernelTraits


class Parts(NamedTuple):
    scheduler: type[TileScheduler] = DenseTileScheduler
    loader: type[Loader] = Loader
    reduction: type[ClusterSplitK] = ClusterSplitK
    epilogue: type[Epilogue] = Epilogue
    store: type[Store] = Store

    @staticmethod
    def of(variant: Variant, config: Config | None = None) -> "Parts":
        """The usual parts for a variant."""
        parts = Parts()
        if variant.gemm_type is GemmType.M_GROUPED:
            parts = parts._replace(scheduler=GroupedTileScheduler, store=RaggedStore)
        elif variant.gemm_type is GemmType.K_GROUPED:
            parts = parts._replace(scheduler=KGroupedTileScheduler)
        elif variant.gemm_type.triangular:
            parts = parts._replace(scheduler=TriangularTileScheduler)
        elif variant.a.dtype not in FP8:
            parts = parts._replace(scheduler=SplitKTileScheduler)
        if isinstance(variant.a, SplitFormat):
            parts = parts._replace(loader=SplittingLoader)
        elif variant.gather_a:
            parts = parts._replace(loader=GatherLoader)
        if variant.d.block_scaled:
            parts = parts._replace(epilogue=QuantizingEpilogue)
        if config is not None and config.swap_ab:
            parts = parts._replace(store=TransposingStore)
        return parts

    def __repr__(self) -> str:
        return f"Parts({', '.join(part.__name__ for part in self)})"


def fit(config: Config, variant: Variant, parts: Parts | None = None) -> KernelTraits:
    """The kernel's traits, or a ValueError that says what does not fit."""
    traits = KernelTraits(config, variant, parts or Parts.of(variant, config))
    traits.check()
    if traits.takes_turns and traits.interval_stages > traits.stages:
        # MMA tiles that take turns each need the whole interval in shared memory. Where it does
        # not fit, each becomes a work tile of its own.
        tile = WGMMA_M * traits.consumers, traits.mma_n
        return fit(replace(config, tile=tile[::-1] if config.swap_ab else tile), variant, parts)
    return traits
