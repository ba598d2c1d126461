import pytest

from twofold.hopper.kernel.gemm.tma_load import box_sizes, cover


def rows_of(rows, tile, share, sharers, variable=False):
    boxes = cover(rows, box_sizes(tile, sharers, variable), share, sharers)
    return [range(int(top), int(top) + int(size)) for top, size in boxes]


@pytest.mark.parametrize("sharers", [1, 2, 4])
@pytest.mark.parametrize("tile", range(16, 257, 16))
def test_two_boxes_from_each_cta_reach_every_real_row_and_stay_in_the_stage(tile, sharers):
    for rows in range(-2, tile + 1):
        shares = [rows_of(rows, tile, share, sharers) for share in range(sharers)]
        loaded = {row for boxes in shares for box in boxes for row in box}
        assert set(range(rows)) <= loaded <= set(range(tile))
        assert len(loaded) - max(rows, 0) < max(tile // 2, 16)
        # Each CTA expects its own bytes once for each sharer.
        assert len({sum(map(len, boxes)) for boxes in shares}) == 1
        assert max(loaded) < rows or rows <= tile // 4, "it reads past the edge"


@pytest.mark.parametrize("sharers", [1, 2, 4])
@pytest.mark.parametrize("tile", range(16, 257, 16))
def test_a_whole_tile_is_shared_out_as_a_partner_with_one_box_expects(tile, sharers):
    part = tile // sharers
    for share in range(sharers):
        first, second = rows_of(tile, tile, share, sharers)
        assert [*first, *second] == list(range(share * part, (share + 1) * part))


@pytest.mark.parametrize("sharers", [1, 2])
@pytest.mark.parametrize("tile", [48, 128, 192, 208])
def test_each_step_of_a_variable_height_loads_its_rows_once(tile, sharers):
    for rows in range(-2, tile + 1):
        shares = [rows_of(rows, tile, share, sharers, True) for share in range(sharers)]
        loaded = [row for boxes in shares for box in boxes for row in box]
        assert set(range(rows)) <= set(loaded) <= set(range(tile))
        assert len({sum(map(len, boxes)) for boxes in shares}) == 1
        if rows > 8 and rows % 8 == 0:
            assert loaded == list(range(rows))
