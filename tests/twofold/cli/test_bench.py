import json
from functools import partial

import pytest
import torch
from typer.testing import CliRunner

from tests.support import ROOT
from twofold.benchmark import decoder, generation, report
from twofold.benchmark.contenders import Contender, contenders, grouped_contenders
from twofold.benchmark.race import race
from twofold.benchmark.shapes import Shape
from twofold.cli import app

VERSION_1 = ROOT / "tests/twofold/cli/report-v1.json"
STEPS_1 = ROOT / "tests/twofold/cli/report-v1-steps.json"


def bench(*flags):
    return CliRunner().invoke(app, ["bench", *map(str, flags)])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("tiny", "a set must be one of square"),
        ("--mnk 1,2", "--mnk must be M,N,K"),
        ("--recipe mx", "--recipe must be one of"),
        ("--rounds 0", "must be above 0"),
        ("--json /no/such/folder/x.json", "--json must be a file"),
        ("--plot x.txt", "--plot must end in"),
        ("--load missing.json", "missing.json"),
    ],
)
def test_bad_flags_give_one_line(flags, words):
    result = bench(*flags.split())
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert words in result.stderr


def test_running_needs_a_hopper(no_gpu):
    assert "needs a Hopper GPU" in bench().stderr


def test_a_version_1_report_opens_whole(tmp_path):
    result = bench("--load", VERSION_1, "--json", tmp_path / "x.json", "--plot", tmp_path / "x.png")
    assert result.exit_code == 0, result.output
    assert all(words in result.stdout for words in ("twofold block", "refused", "mean ratio"))
    assert report.load(tmp_path / "x.json") == json.loads(VERSION_1.read_text())
    assert (tmp_path / "x.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:-20], "is not JSON"),
        (lambda text: "[]", "is not a report"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "format version 99"),
        (lambda text: text.replace('"us"', '"ms"'), "is damaged"),
    ],
)
def test_another_file_is_refused(tmp_path, damage, words):
    (tmp_path / "x.json").write_text(damage(VERSION_1.read_text()))
    assert words in bench("--load", tmp_path / "x.json").stderr


@pytest.mark.L1
def test_a_run_is_saved_with_its_refusals(tmp_path):
    result = bench("--mnk", "1,512,1024", "--window-ms", 2, "--json", tmp_path / "x.json")
    assert result.exit_code == 0, result.output
    saved = report.load(tmp_path / "x.json")
    rows = {row["name"]: row for row in saved["rows"]}
    assert saved["card"] == torch.cuda.get_device_name()
    assert (
        rows["twofold row"]["ratio"] == rows["cuBLASLt accurate"]["us"] / rows["twofold row"]["us"]
    )
    assert rows["torch block"]["status"] == "refused"


@pytest.mark.L1
def test_experts_race_too():
    rows = race(Shape(500, 256, 512, experts=6), grouped_contenders(["row"]), 2, 1)
    assert [row["status"] for row in rows] == ["ok", "ok"]


@pytest.mark.L1
def test_a_wrong_result_is_not_timed():
    right = contenders(["tensor"])[0].prepare
    wrong = Contender("wrong", "tensor", lambda *given: lambda: right(*given)() * 1.02)
    (row,) = race(Shape(200, 384, 512), [wrong], 2, 1)
    assert row["status"] == "wrong"
    assert "us" not in row


def test_a_version_1_report_of_models_opens_whole(tmp_path):
    result = bench("--load", STEPS_1, "--json", tmp_path / "x.json")
    assert result.exit_code == 0, result.output
    assert report.load(tmp_path / "x.json") == json.loads(STEPS_1.read_text())
    assert "twofold row 245.2 4079 1.802 0.500" in " ".join(result.stdout.split())
    (tmp_path / "x.json").write_text(STEPS_1.read_text().replace('"tokens"', '"words"'))
    assert "is damaged" in bench("--load", tmp_path / "x.json").stderr


def test_plots_are_of_gemms_only(tmp_path):
    for flags in (["layer"], ["--load", STEPS_1]):
        assert "--plot draws only GEMMs" in bench(*flags, "--plot", tmp_path / "x.png").stderr


@pytest.mark.L1
def test_layers_and_models_race(tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 1, "vocab_size": 512, "num_experts": 16}
    kind, whole = generation.MODELS["Qwen3-30B-A3B"]
    monkeypatch.setattr(generation, "MODELS", {"small": (kind, whole | sizes)})
    monkeypatch.setattr(decoder, "STEPS", {"decode 1": decoder.STEPS["decode 1"]})
    monkeypatch.setattr(decoder, "LLAMA_3_70B", decoder.Sizes(512, 1024, 2, 128))
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    result = bench("layer", "model", "--recipe", "row", "--window-ms", 2, "--json", tmp_path / "x")
    assert result.exit_code == 0, result.output
    steps = report.load(tmp_path / "x")["steps"]
    assert [(row["set"], row["status"]) for row in steps] == [("layer", "ok")] * 4 + [
        ("model", "ok")
    ] * 12
    assert steps[3]["weight_bytes"] < 0.52 * steps[0]["weight_bytes"]
