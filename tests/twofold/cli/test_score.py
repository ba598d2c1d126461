import importlib
import json

import pytest
from typer.testing import CliRunner

from tests.support import ROOT
from twofold.cli import app

FILE = ROOT / "examples/softsign_candidate.py"
TIMED = {"stage": "timed", "correct": True, "feedback": "[bold]right", "gpu": "NVIDIA H100"}
TIMED |= {"flops": 0, "bytes": 6.7e9, "dtype": "fp32", "t_ref_ms": 8, "t_new_ms": 4, "speedup": 2}


def score(flags, file=FILE):
    return CliRunner().invoke(app, ["score", str(file), *flags.split()])


@pytest.fixture
def answer(monkeypatch):
    def use(result):
        def evaluate(task, code, time_limit_s):
            return result | {"asked": [task["dtype"], code == FILE.read_text(), time_limit_s]}

        monkeypatch.setattr(importlib.import_module("twofold.cli.score"), "evaluate", evaluate)

    monkeypatch.delenv("TWOFOLD_REWARD", raising=False)
    return use


@pytest.mark.parametrize(
    ("file", "flags", "variable", "words"),
    [
        ("missing.py", "--task level1/19_ReLU", "", "no such file: missing.py"),
        (ROOT, "--task level1/19_ReLU", "", "directory"),
        (FILE, "--task level1/19", "", "unknown task 'level1/19'"),
        (FILE, "--task level1/19_ReLU --reward best", "", "got 'best'"),
        (FILE, "--task level1/19_ReLU", "best", "TWOFOLD_REWARD"),
        (FILE, "--task level1/19_ReLU --time-limit 0", "", "--time-limit"),
        (FILE, "--task level1/19_ReLU.py --reward speedup --json", "best", "CUDA GPU"),
    ],
)
def test_refusals_give_one_line(no_gpu, monkeypatch, file, flags, variable, words):
    monkeypatch.setenv("TWOFOLD_REWARD", variable)
    result = score(flags, file)
    assert (result.exit_code, result.stderr.count("\n"), result.stdout) == (2, 1, "")
    assert words in result.stderr


def test_prints_the_stage_the_feedback_and_the_reward(answer):
    answer(TIMED)
    result = score("--task level1/19_ReLU")
    assert result.exit_code == 0
    assert result.stdout.startswith("stage: timed\n[bold]right\nmemory-bound")
    assert result.stdout.endswith("yours 50%\nreward: 1.300\n")


def test_json_is_only_the_result(answer):
    answer(TIMED)
    flags = "--task level1/19_ReLU --json --bf16 --reward roofline --time-limit 9"
    result = json.loads(score(flags).stdout)
    assert (result["reward"], result["asked"]) == (pytest.approx(1.65), ["bf16", True, 9])


@pytest.mark.parametrize("change", [{"t_new_ms": 0.1}, {"stage": "compile", "correct": False}])
def test_all_but_timed_and_correct_exits_with_1(answer, change):
    answer(TIMED | change)
    result = score("--task level1/19_ReLU")
    assert (result.exit_code, result.stdout.endswith("reward: 0.000\n")) == (1, True)
