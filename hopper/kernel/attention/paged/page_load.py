"""A cache's TMA descriptor. Its box is a block of keys, so one kernel takes any page size."""

from dataclasses import dataclass
from typing import Any

from cutlass import Constexpr, Float8E4M3FN, Int32, cute
from cutlass.cute.nvgpu import cpasync

from twofold.common.attention.params import KEY_BLOCK, Batch, PagedCache
from twofold.hopper.kernel.attention.paged.config import PagedConfig
from twofold.hopper.kernel.attention.storage import swizzle_of

Place = tuple[Int32, Int32, Int32]  # of a block: its first token in its page, KV head and page


@dataclass(frozen=True)
class PageLoad:
    """TMA gives zeros for a page that the cache lacks."""

    atom: cute.CopyAtom
    mCache: cute.Tensor  # (token, channel, KV head, page) of coordinates
    width: Constexpr[int]  # of a panel

    @staticmethod
    def create(cache: PagedCache, batch: Batch, config: PagedConfig) -> "PageLoad":
        start = cute.make_ptr(Float8E4M3FN, cache.address, cute.AddressSpace.gmem, assumed_align=16)
        shape = 1 << batch.table.page_shift, config.head_dim, batch.kv_heads, batch.table.pages
        strides = cache.token_stride, cache.head_stride, cache.page_stride
        token, head, page = (cute.assume(stride, divby=16) for stride in strides)
        mCache = cute.make_tensor(start, cute.make_layout(shape, stride=(token, 1, head, page)))
        box, width = (KEY_BLOCK, config.panel_width), config.panel_width
        layout = cute.make_composed_layout(
            swizzle_of(width), 0, cute.make_layout(box, stride=(width, 1))
        )
        op = cpasync.CopyBulkTensorTileG2SOp()
        atom, coordinates = cpasync.make_tiled_tma_atom(op, mCache, layout, box)
        return PageLoad(atom, coordinates, width)

    def copy(self, place: Place, panel: int, sBox: cute.Tensor, **options: Any) -> None:
        tXsX, tXgX = self._partition(place, panel, sBox)
        cute.copy(self.atom, tXgX, tXsX, **options)

    def prefetch(self, place: Place, panel: int, sBox: cute.Tensor) -> None:
        """Into L2. `sBox` gives only its layout."""
        cute.prefetch(self.atom, self._partition(place, panel, sBox)[1])

    def _partition(self, place: Place, panel: int, sBox: cute.Tensor) -> Any:
        token, kv_head, page = place
        mPage = cute.domain_offset((token, 0), self.mCache[None, None, kv_head, page])
        gBox = cute.local_tile(mPage, (KEY_BLOCK, self.width), (0, panel))
        ends = (cute.group_modes(x, 0, 2) for x in (sBox, gBox))
        return cpasync.tma_partition(self.atom, 0, cute.make_layout(1), *ends)
