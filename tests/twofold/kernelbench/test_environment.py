import pytest
import torch

from twofold.kernelbench import Environment
from twofold.kernelbench.entry import Case
from twofold.kernelbench.table import TABLE

TIMED = {"stage": "timed", "correct": True, "feedback": "correct", "gpu": "NVIDIA H100 80GB HBM3"}
TIMED |= {"flops": 0, "bytes": 2 * 4096 * 393216 * 4, "dtype": "torch.float32"}
TIMED |= {"t_ref_ms": 4.2, "t_new_ms": 4.0, "speedup": 1.05}


@pytest.mark.parametrize(
    ("mode", "variable", "reward"),
    [(None, "", 0.370), (None, "roofline", 2.896), ("speedup", "roofline", 0.370)],
)
def test_a_step_adds_the_roofline_and_the_reward(monkeypatch, mode, variable, reward):
    monkeypatch.setenv("TWOFOLD_REWARD", variable)
    calls = []
    environment = Environment(lambda *call: calls.append(call) or TIMED, mode)
    task = environment.reset("level1/19_ReLU")
    result = environment.step("code")
    assert calls == [(task, "code")]
    assert task["name"] == "level1/19_ReLU.py"
    assert "(4096, 393216)" in task["description"]
    assert result["reward"] == pytest.approx(reward, abs=1e-3)
    assert "yours 96%" in result["feedback"]


def test_a_time_under_the_floor_earns_nothing():
    environment = Environment(lambda *_: TIMED | {"t_new_ms": 1.0})
    environment.reset("level1/19_ReLU.py")
    result = environment.step("")
    assert (result["roofline_violation"], result["reward"]) == (True, 0)


def test_bad_input():
    environment = Environment(lambda *_: TIMED)
    with pytest.raises(RuntimeError, match="reset"):
        environment.step("")
    for name in ("level1/19_", "19_ReLU", "level2/19_ReLU", None):
        with pytest.raises(ValueError, match="unknown task"):
            environment.reset(name)
    with pytest.raises(ValueError, match="dtype"):
        environment.reset("level1/19_ReLU", "fp8")
    environment.reset("level1/19_ReLU")
    with pytest.raises(ValueError, match="source text"):
        environment.step(b"")
    with pytest.raises(ValueError, match="mode"):
        Environment(reward="fastest")
    with pytest.raises(ValueError, match="evaluator"):
        Environment("child")


@pytest.mark.parametrize("entry", TABLE, ids=lambda entry: entry.name)
def test_the_references_source_runs_as_it_is(entry):
    exec(Environment().reset(entry.name)["reference"], names := {})
    case = Case(entry, full=True)
    with torch.device("meta"):
        inputs = names["get_inputs"]()
        output = names["Model"](*names["get_init_inputs"]())(*inputs)
    assert [getattr(x, "shape", x) for x in inputs] == [*entry.full, *entry.numbers]
    assert output.shape == case.output_shape
