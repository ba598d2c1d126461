from functools import partial

from twofold.benchmark import four_bit, layers, sets
from twofold.common.gemm.random_inputs import generator


def test_every_contender_is_right(device, monkeypatch):
    cases = {"dense": (5, (512, 256)), "experts": (40, (4, 512, 256))}
    monkeypatch.setattr(four_bit, "CASES", cases)
    monkeypatch.setattr(four_bit, "generator", partial(generator, device=device))
    monkeypatch.setattr("twofold.common.bench.timing.cold_copies", lambda size: 2)
    if device == "cpu":
        monkeypatch.setattr("twofold.common.bench.timing.sustained", lambda *_: {})
    for case in cases:
        rows = sets.LAYER_SETS["four-bit"].race(case, layers.Settings([], 2, 1))
        assert [row["status"] for row in rows] == ["ok"] * 4, rows
