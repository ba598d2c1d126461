import itertools
import json
from functools import partial

import pytest
import torch
from typer.testing import CliRunner

from tests.support import ROOT
from twofold.benchmark import decoder, drawn, generation, report
from twofold.benchmark.contenders import Contender, contenders, grouped_contenders
from twofold.benchmark.race import race
from twofold.benchmark.sets import LAYER_SETS
from twofold.benchmark.shapes import Shape
from twofold.cli import app
from twofold.cli.bench_tables import show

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
        ("--seed 1", "are for the set drawn"),
        ("drawn --seed -1", "--seed must be"),
        ("drawn --count 0", "--count must be"),
        ("layer --recipe wgrad", "is for GEMMs"),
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


@pytest.mark.parametrize(
    ("file", "key", "field", "value"),
    [
        (VERSION_1, "rows", "ratio", None),
        (VERSION_1, "rows", "ratio", float("nan")),
        (VERSION_1, "rows", "us", 0),
        (VERSION_1, "rows", "m", "1"),
        (VERSION_1, "rows", "experts", 10**12),
        (VERSION_1, "rows", "status", []),
        (STEPS_1, "steps", "us", 0),
        (STEPS_1, "steps", "name", 7),
    ],
)
def test_a_bad_value_is_named_with_its_file(tmp_path, file, key, field, value):
    saved = json.loads(file.read_text())
    saved[key][3][field] = value
    (path := tmp_path / "x.json").write_text(json.dumps(saved))
    result = bench("--load", path)
    assert result.exit_code == 2
    assert f'{path} is damaged: {key}[3] has "{field}": {json.dumps(value)}' in result.stderr


@pytest.mark.parametrize(("file", "key"), [(VERSION_1, "rows"), (STEPS_1, "steps")])
def test_any_value_in_any_field_is_shown_or_refused_by_name(tmp_path, file, key):
    saved, path = json.loads(file.read_text()), tmp_path / "x.json"
    saved[key] = saved[key][:2]
    places = [(part, field) for part in (saved, saved[key][0]) for field in part]
    for (part, field), value in itertools.product(places, (None, 0, -1, 10**400, "x", [1], {})):
        kept, part[field] = part[field], value
        path.write_text(json.dumps(saved))
        part[field] = kept
        try:
            loaded = report.load(path)
        except ValueError as error:
            assert str(path) in str(error)
        else:
            show(loaded)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_an_editor_saved_opens(tmp_path, encoding):
    (tmp_path / "x.json").write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    assert report.load(tmp_path / "x.json") == report.load(VERSION_1)


def test_outputs_are_written_through_links(tmp_path):
    for name in ("x.json", "x.svg"):
        (tmp_path / name).symlink_to(f"real-{name}")
    bench("--load", VERSION_1, "--json", tmp_path / "x.json", "--plot", tmp_path / "x.svg")
    assert (tmp_path / "x.json").is_symlink() and (tmp_path / "x.svg").is_symlink()
    assert report.load(tmp_path / "real-x.json") == report.load(VERSION_1)
    assert "<svg" in (tmp_path / "real-x.svg").read_text()


@pytest.mark.L1
def test_drawn_shapes_and_weight_gradients_race(tmp_path):
    flags = "drawn --seed 3 --count 1 --mnk 256,512,1024 --recipe wgrad --window-ms 2 --json"
    result = bench(*flags.split(), tmp_path / "x.json")
    assert result.exit_code == 0, result.output
    saved = report.load(tmp_path / "x.json")
    assert (saved["seed"], report.shape_of(saved["rows"][0])) == (3, drawn.draw(3)[0])
    assert {row["status"] for row in saved["rows"] if row["set"] == "custom"} == {"ok"}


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
    monkeypatch.setitem(generation.MODELS, "small", (kind, whole | sizes))
    for name, case in (("model", "small"), ("layer", "decode 1")):
        monkeypatch.setitem(LAYER_SETS, name, LAYER_SETS[name]._replace(cases=[case]))
    monkeypatch.setattr(decoder, "LLAMA_3_70B", decoder.Sizes(512, 1024, 2, 128))
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    result = bench("layer", "model", "--recipe", "row", "--window-ms", 2, "--json", tmp_path / "x")
    assert result.exit_code == 0, result.output
    steps = report.load(tmp_path / "x")["steps"]
    steps = [row for row in steps if row["name"] != "torchao row"]  # which may not be installed
    expected = [("layer", "ok")] * 5 + [("model", "ok")] * 16
    assert [(row["set"], row["status"]) for row in steps] == expected
    assert steps[3]["weight_bytes"] < 0.52 * steps[0]["weight_bytes"]
