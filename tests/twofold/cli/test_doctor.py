import sys
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import twofold
from twofold.cli import app
from twofold.cli.doctor import _cache, _platform


def doctor():
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_with_no_gpu_it_says_what_is_missing(no_gpu, empty_cache):
    expected = "none that torch can see", "CuTe DSL    4.", f"{empty_cache}: 0 kernels, writable"
    assert all(words in doctor() for words in (*expected, "HopperGemm cannot run here"))


def test_a_cache_that_cannot_be_written(empty_cache):
    empty_cache.touch()
    assert "set TWOFOLD_CACHE_DIR" in doctor()


def test_a_cache_that_cannot_be_read_is_not_called_empty(closed_cache):
    with closed_cache("."):
        _, found, advice = _cache()
    assert "may not read" in found and "chmod" in advice


@pytest.mark.parametrize(
    ("driver", "compiler", "cuda", "advised"),
    [
        ((13, 0), 13, "13.0", []),
        ((13, 0), 13, "12.8", []),
        ((12, 9), 12, "12.8", ["CuTe DSL"]),
        ((12, 8), 12, "13.0", ["driver", "CuTe DSL", "torch"]),
    ],
)
def test_advice_on_cuda_versions(monkeypatch, driver, compiler, cuda, advised):
    monkeypatch.setattr(sys.modules["twofold.cli.doctor"], "driver_version", lambda: driver)
    monkeypatch.setattr("cutlass.CUDA_VERSION", SimpleNamespace(major=compiler, minor=9))
    monkeypatch.setattr("torch.version.cuda", cuda)
    assert [
        each.subject for each in _platform() if each.advice and each.subject != "card"
    ] == advised


@pytest.mark.parametrize("arch", [100, 103])
def test_on_a_blackwell(monkeypatch, arch):
    for module in ("twofold.cli.doctor", "twofold.ops.base"):
        monkeypatch.setattr(sys.modules[module], "get_sm_version", lambda: arch)
    expected = "BlackwellGemm runs here", "HopperGroupedGemm cannot run here", "never run them"
    assert all(words in doctor() for words in expected)


@pytest.mark.L1
def test_on_a_hopper():
    assert all(words in doctor() for words in ("sm_90", "HopperGemm runs here", "for CUDA 1"))


def test_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"twofold {twofold.__version__}\n")
