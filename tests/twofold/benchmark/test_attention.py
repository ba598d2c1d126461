"""The set `attention`."""

import pytest

from twofold.benchmark import attention, layers


@pytest.mark.L1
@pytest.mark.smoke
def test_ours_and_torchs_are_checked_and_timed(monkeypatch):
    monkeypatch.setitem(attention.CASES, "small", attention.Case(4, 2, 512, 128, True))
    rows = {row["name"]: row for row in attention.race("small", layers.Settings([], 2, 1))}
    ours, theirs = rows["twofold"], rows["bf16 cuDNN"]
    assert (ours["status"], theirs["status"]) == ("ok", "ok")
    assert theirs["error"] < ours["error"] < 0.06
    assert ours["tflops"] > 0
