import pytest

from twofold.hopper.kernel.gemm.tma_load import cover, tail_sizes


@pytest.mark.parametrize("box", range(16, 257, 8))
def test_few_copies_reach_every_real_row_and_stay_in_the_stage(box):
    sizes = tail_sizes(box)
    for rows in range(2 * box + 1):
        found = cover(rows, box, sizes)
        top = int(found.boxes) * box
        loaded, counts = set(range(top)), [int(count) for count in found.tails]
        for size, count in zip(sizes, counts, strict=True):
            for start in (top, top + found.end - size)[:count]:
                assert start % 8 == 0
                loaded |= set(range(start, start + size))
        assert set(range(rows)) <= loaded <= set(range(2 * box))
        assert sum(counts) <= 2
        assert len(loaded) - rows < max(box // 2, 16)


def test_without_tail_boxes_it_rounds_up():
    assert [int(cover(rows, 64, ()).boxes) for rows in (0, 1, 64, 65)] == [0, 1, 1, 2]
