import pytest
import torch

from twofold.kernelbench import table
from twofold.kernelbench.entry import Case
from twofold.kernelbench.table import TABLE

# GB in fp32 and GFLOP, and the problems that have them.
WORK = {
    (0.2013, 137.4): [1, 13],
    (0.2349, 137.4): [2, 16, 17, 18],
    (1.879, 274.9): [3],
    (8.594, 4.295): [4],
    (8.59, 0): [5, 33],
    (1.074, 68.72): [6],
    (4.312, 137.4): [7],
    (0.361, 286.5): [8],
    (4.303, 68.72): [9],
    (0.1908, 51.54): [10],
    (4.296, 412.3): [11],
    (0.1342, 0): [12],
    (0.1342, 22.92): [14, 15],
    (12.88, 0): range(19, 33),
    (15.03, 0): [34, 35, 36, 37],
    (17.18, 0): [38, 39],
    (0.5704, 0): [40],
}


def test_names_are_in_order_and_picked_by_their_start():
    assert [entry.name.partition("_")[0] for entry in TABLE] == [
        f"level1/{n + 1}" for n in range(40)
    ]
    assert table.starting_with("level1/4") == [TABLE[3], TABLE[39]]
    assert table.starting_with("level1/4_") == [TABLE[3]]
    assert table.starting_with("level1/40_LayerNorm.py") == [table.named("level1/40_LayerNorm")]


def test_bytes_and_flops():
    work = {number: pair for pair, numbers in WORK.items() for number in numbers}
    for number, entry in enumerate(TABLE, 1):
        case = Case(entry, full=True)
        assert (case.bytes / 1e9, case.flops / 1e9) == pytest.approx(work[number], rel=5e-4)
        assert 2 * Case(entry, True, torch.bfloat16).bytes == case.bytes


@pytest.mark.parametrize("strict", [False, True])
def test_inputs_keep_their_structure(strict):
    cases = (Case(entry, False, torch.bfloat16, "cpu") for entry in TABLE[12:15])
    for case, same in zip(cases, (torch.t, torch.triu, torch.tril), strict=True):
        a, b = case.draw(1, strict)
        assert torch.equal(a, same(a)) and torch.equal(b, same(b)) and not torch.equal(a, b)
        assert (a.dtype, a.is_contiguous(), bool(a.min() < 0)) == (torch.bfloat16, True, strict)
