from examples.attention_accuracy import compare
from tests.twofold.nn.models import small, tokens


def test_it_compares_every_kind(capsys):
    compare(small("llama").float(), tokens("cpu", 1, 200))
    rows = [line.rsplit(maxsplit=4) for line in capsys.readouterr().out.splitlines()[1:]]
    errors = {name: float(median.rstrip("%")) for name, median, *_ in rows}
    assert errors["fp32"] < errors["bf16"] < errors["twofold"] < 6
    assert errors["bf16"] < errors["paged decoding"] < errors["paged prefill"] < 6
