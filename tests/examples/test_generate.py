import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from examples.generate import generate
from tests.twofold.nn.models import small


@pytest.mark.L1
@pytest.mark.parametrize("template", [None, "w1 {{ messages[0].content }} w2"])
def test_it_generates_text(tmp_path, capsys, template):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(512)}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(
        tmp_path
    )
    small("llama").save_pretrained(tmp_path)
    assert len(generate(str(tmp_path), "w7 w8", "row", 5).split()) == 5
    assert "Converted 14 layers" in capsys.readouterr().out
