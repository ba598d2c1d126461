"""The sets `attention` and `paged`."""

import pytest

from twofold.benchmark import attention, layers, paged


@pytest.mark.L1
@pytest.mark.smoke
def test_ours_and_torchs_are_checked_and_timed(monkeypatch):
    monkeypatch.setitem(attention.CASES, "small", attention.Case(4, 2, 512, 128, True))
    rows = {row["name"]: row for row in attention.race("small", layers.Settings([], 2, 1))}
    ours, theirs = rows["twofold"], rows["bf16 cuDNN"]
    assert (ours["status"], theirs["status"]) == ("ok", "ok")
    assert theirs["error"] < ours["error"] < 0.06
    assert ours["tflops"] > 0


@pytest.mark.L1
@pytest.mark.parametrize("queries", [1, 300])
def test_both_paged_contenders_are_checked_and_timed(queries, monkeypatch):
    monkeypatch.setitem(paged.CASES, "small", paged.Case(8, queries, 4000))
    rows = paged.race("small", layers.Settings([], 2, 1))
    assert [(row["status"], row["us"] > 0) for row in rows] == [("ok", True)] * 2
