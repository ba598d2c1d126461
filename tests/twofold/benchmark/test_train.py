import pytest
import torch

from twofold.benchmark import convergence, train
from twofold.benchmark.layers import Settings


@pytest.mark.L1
@pytest.mark.parametrize("make", [train.Mlp, train.Routed])
def test_every_contender_is_checked_and_timed(make, monkeypatch):
    monkeypatch.setitem(train.CASES, "small", train.Case(make, (129, 256, 384), 3))
    monkeypatch.setattr(train, "_on_torchao", lambda model, recipe: None)  # It compiles slowly.
    rows = {row["name"]: row for row in train.race("small", Settings(["block"], 2, 1))}
    for name in ("bf16", "twofold block", "twofold block eager"):
        assert rows[name]["status"] == "ok" and rows[name]["us"] > 0
    assert rows["twofold block"]["error"] > 2 * rows["bf16"]["error"]


def test_no_held_out_text_is_trained_on():
    batches = convergence.text_batches(100)
    assert batches.shape == (116, 32, 257)
    held_out, trained = (
        {bytes(row) for row in x.flatten(0, 1).tolist()} for x in batches.split([16, 100])
    )
    assert not held_out & trained
    assert torch.equal(batches[:20], convergence.text_batches(4))
