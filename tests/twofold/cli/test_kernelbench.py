import dataclasses
import os
import re
from functools import partial

import pytest
import torch
from typer.testing import CliRunner

from tests.support import on_an_idle_gpu
from twofold.cli import app
from twofold.kernelbench import entry, runner, table


def kernelbench(flags=""):
    return CliRunner().invoke(app, ["kernelbench", *flags.split()])


@pytest.fixture
def on_cpu(monkeypatch):
    """Gives the runner a table of ReLUs, each with the function that solves it, and no GPU."""
    draw, model = entry.Case.draw, entry.Case.model
    for method in (draw, model):

        def small(case, *args, method=method):
            return method(dataclasses.replace(case, full=False, device="cpu"), *args)

        monkeypatch.setattr(entry.Case, method.__name__, small)
    monkeypatch.setattr(entry.Case, "shapes", property(lambda case: case.entry.small))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA H100")
    relu = table.named("level1/19_ReLU")

    def use(*functions, warning=None):
        entries = [
            dataclasses.replace(relu, name=f"level1/{i}_.py", op=partial(lambda f: f, function))
            for i, function in enumerate(functions, 1)
        ]
        entries[0] = dataclasses.replace(entries[0], warning=warning)
        monkeypatch.setattr(table, "TABLE", entries)

    return use


def noisy(x):
    print("from Python")
    os.write(2, b"from the compiler\n")
    return x.relu()


def broken(x):
    noisy(x)
    raise ValueError("[bold]no luck")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--ci --bf16", "--ci cannot"),
        ("--ci --benchmark", "--ci cannot"),
        ("--ci --test=", "--ci cannot"),
        ("--test level1/41", "'level1/41'"),
        ("--test=[bold]", "'[bold]'"),
    ],
)
def test_bad_flags_give_one_line(flags, words):
    result = kernelbench(flags)
    assert (result.exit_code, result.stderr.count("\n"), result.stdout) == (2, 1, "")
    assert words in result.stderr


@pytest.mark.parametrize("flags", ["", "--test=level1/40_LayerNorm.py --benchmark --bf16"])
def test_no_gpu_is_named(no_gpu, flags):
    result = kernelbench(flags)
    assert (result.exit_code, "CUDA GPU" in result.stderr) == (2, True)


def test_a_failure_does_not_stop_the_rest(on_cpu):
    on_cpu(torch.clone, broken, noisy)
    result = kernelbench()
    assert result.exit_code == 1
    wanted = [
        r"level1/1_.py  fp32  FAIL  largest error \d\.\d\de\+01",
        "the strict check .*",
        "level1/2_.py  fp32  FAIL",
        "from Python",
        "from the compiler",
        r"ValueError: \[bold\]no luck",
        r"level1/3_.py  fp32  PASS  largest error 0.00e\+00",
        "1 passed, 2 failed, 0 failed as known\n",
    ]
    assert re.fullmatch("\n".join(wanted), result.stdout), result.stdout


@pytest.mark.parametrize(
    ("function", "totals"),
    [(broken, "1 passed, 0 failed, 1 failed as known"), (torch.relu, "2 passed, 0 failed, 0 ")],
)
def test_a_known_failure_is_counted_apart(on_cpu, function, totals):
    on_cpu(function, torch.relu, warning="it is unlucky")
    result = kernelbench("--bf16")
    assert result.exit_code == 0
    assert result.stdout.startswith("WARNING level1/1_.py: it is unlucky\nlevel1/1_.py  bf16")
    assert totals in result.stdout
    assert "WARNING" not in kernelbench("--test level1/2").stdout


def test_only_what_passes_is_timed(on_cpu, monkeypatch):
    times = iter([0.001, 0.003])
    monkeypatch.setattr(runner, "bench", lambda *_, **__: {"median_ms": next(times)})
    on_cpu(torch.clone, torch.relu)
    failed, _, passed, _ = kernelbench("--benchmark").stdout.splitlines()
    assert " ms" not in failed
    assert passed.endswith("ours  0.001 ms  eager  0.003 ms  speedup  3.00   36% of floor")


def test_ci_takes_five_and_print_ir_captures_nothing(on_cpu):
    on_cpu(*[noisy] * 6)
    assert "from Python" not in (quiet := kernelbench("--ci").stdout)
    assert "5 passed" in quiet
    assert "from Python" in kernelbench("--ci --print-ir").stdout


@pytest.mark.L0
def test_with_no_gpu_ci_compiles(no_gpu, empty_cache):
    result = kernelbench("--ci --print-ir")
    assert (result.exit_code, result.stdout.count("fp32  COMPILED")) == (0, 5), result.stdout[-999:]
    assert "gpu.module" in result.stdout
    assert result.stdout.endswith("nothing ran.\n")


@on_an_idle_gpu
@pytest.mark.smoke
def test_one_problem_at_full_size():
    result = kernelbench("--test=level1/40_LayerNorm.py --benchmark --bf16")
    assert result.exit_code == 0, result.stdout
    assert re.search(r"bf16  PASS .* speedup .*% of floor\n1 passed", result.stdout)
