import pytest
import torch

from twofold.benchmark import convergence, step, train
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


@pytest.mark.L1
@pytest.mark.wide
@pytest.mark.parametrize("case", step.CASES)
def test_a_whole_step_is_checked_and_timed(case, monkeypatch):
    name, changes, rank = step.CASES[case]
    small = {"num_hidden_layers": 1, "vocab_size": 512, "hidden_size": 256, "head_dim": 64}
    small |= {"num_experts": 16} if case == "experts" else {"intermediate_size": 384}
    monkeypatch.setitem(step.CASES, case, step.Case(name, changes | small, rank))
    monkeypatch.setattr(step, "_BATCH", (2, 128))
    monkeypatch.setattr(torch.nn.Module, "compile", lambda *_, **__: None)  # It is slow.
    rows = step.race(case, Settings(["block"], 2, 1))
    assert [row["name"] for row in rows] == ["bf16", "twofold block"] * 2
    assert all(row["status"] == "ok" and row["us"] > 0 < row["peak_bytes"] for row in rows)
    assert rows[1]["error"] > 0.01 > rows[0]["error"]


def test_no_held_out_text_is_trained_on():
    batches = convergence.text_batches(100)
    assert batches.shape == (116, 32, 257)
    held_out, trained = (
        {bytes(row) for row in x.flatten(0, 1).tolist()} for x in batches.split([16, 100])
    )
    assert not held_out & trained
    assert torch.equal(batches[:20], convergence.text_batches(4))
