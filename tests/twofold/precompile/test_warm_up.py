import contextlib

import pytest
import torch

import twofold
from tests.support import python
from tests.twofold.nn.models import small
from tests.twofold.nn.toys import mixture
from twofold.common.device import CARDS
from twofold.hopper.kernel.gemm.driver import Gemm
from twofold.precompile import pool, programs_for

# As users write scripts: with no `if __name__ == "__main__"`.
SERVE = """
import sys, torch, twofold
from tests.twofold.nn.models import small, tokens
from twofold.common import program
kind, recipe, static = sys.argv[1:]
model = small(kind, "cuda", num_hidden_layers=1)
twofold.convert(model, recipe, calibrate=[tokens("cuda")] if static else None)
if kind == "qwen2":
    twofold.fuse(model)
assert twofold.warm_up(model, jobs=4) > 0
assert twofold.warm_up(model) == 0
program.build = None  # so that neither the compiler nor the cache can be reached
with torch.no_grad():
    for length in (1, 2, 7, 16, 17, 33, 100, 129, 300, 700, 1500):
        for sequences in (1, 5):
            assert model(tokens("cuda", sequences, length)).logits.isfinite().all()
    model.generate(tokens("cuda"), max_new_tokens=3)
"""


@pytest.mark.L1
@pytest.mark.parametrize(
    ("kind", "recipe", "static"),
    [
        ("qwen2", "row", ""),  # which is fused too
        pytest.param("qwen3_moe", "block", "", marks=pytest.mark.wide),
        pytest.param("gpt_oss", "tensor", "static", marks=pytest.mark.wide),
    ],
)
def test_nothing_compiles_after_warm_up(empty_cache, tmp_path, kind, recipe, static):
    (script := tmp_path / "serve.py").write_text(f"import sys; sys.path.insert(0, '')\n{SERVE}")
    result = python(script, kind, recipe, static)
    assert result.returncode == 0, result.stderr
    assert "Compiling twofold's kernels" in result.stderr


@pytest.mark.L1
@pytest.mark.wide
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_training_loads_nothing_after_warm_up(monkeypatch, kind):
    mlp = small(kind, "cuda", num_hidden_layers=1, hidden_size=256).model.layers[0].mlp.train()
    twofold.convert_for_training(mlp, "row")
    twofold.warm_up(mlp, jobs=4, progress=False)
    monkeypatch.setattr("twofold.common.program.build", None)
    for count in (3, 129, 700):
        x = torch.randn(1, count, 256, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        mlp(x).sum().backward()
        assert x.grad.isfinite().all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "gpt2"}, "model must be a torch.nn.Module"),
        ({"jobs": 0}, "jobs must be an integer above 0"),
        ({"dtype": torch.int8}, "dtype must be one of"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        twofold.warm_up(**{"model": mixture()[0]} | options)


def test_with_no_gpu_it_points_to_the_command(no_gpu):
    with pytest.raises(RuntimeError, match="twofold compile --model"):
        twofold.warm_up(mixture()[0])


def test_the_longest_compiles_start_first(monkeypatch):
    started = []

    @contextlib.contextmanager
    def builder(programs, arch, jobs):
        started.extend(programs)
        yield ((program, 0.0) for program in programs)

    monkeypatch.setattr(pool, "_builder", builder)
    programs = list(programs_for(CARDS["H100"], (4096, 4096), "row", torch.bfloat16))
    pool.build_all(programs, 90, progress=False)
    assert set(started) == set(programs)
    variable = [isinstance(x, Gemm) and x.traits.config.variable_m for x in started]
    assert variable[0]
    assert variable == sorted(variable, reverse=True)
