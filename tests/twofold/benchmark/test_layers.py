import pytest

from twofold.benchmark import layers, report
from twofold.cli.bench_tables import show
from twofold.common.bench import timing


def race(contenders):
    settings = layers.Settings(["row"], 2, 1)
    return layers.race("case", contenders, settings, tokens=4, max_error=0.1, flops=8_000_000)


def refuse():
    raise RuntimeError("no kernel\nand a long story")


def test_only_right_results_are_timed_and_the_rows_load(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(
        timing, "sustained", lambda calls, *_: {n: c[0]() for n, c in calls.items()}
    )
    rows = race(
        {
            "bf16": lambda: layers.Ready([lambda: 4.0], 0.0),
            "peer": refuse,
            "twofold": lambda: layers.Ready([lambda: 2.0], 0.05),
            "twofold NaN": lambda: layers.Ready([refuse], float("nan")),
        }
    )
    assert [row["status"] for row in rows] == ["ok", "refused", "ok", "wrong"]
    assert rows[1]["reason"] == "no kernel"
    head = {"format": report.FORMAT, "version": 1, "card": "H200", "timing": {}, "rows": []}
    (tmp_path / "x").write_text(report.dumps(head | {"steps": [r | {"set": "s"} for r in rows]}))
    show(report.load(tmp_path / "x"))
    assert "twofold 2.0 2000000 2.000 4 5.00e-02" in " ".join(capsys.readouterr().out.split())


def test_our_own_failure_is_no_refusal():
    with pytest.raises(RuntimeError, match="no kernel"):
        race({"twofold": refuse})
