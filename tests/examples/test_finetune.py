import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import twofold
from examples.finetune import finetune, load, main
from tests.twofold.nn.models import small


def save_tokenizer(folder):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(512)}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_trainer_lowers_the_loss(lora_rank, tmp_path, device):
    """With LoRA, of an FP8 checkpoint whose experts lie between the adapters and the loss."""
    source, output = tmp_path / "source", tmp_path / "output"
    save_tokenizer(source)
    model = small("mixtral", num_hidden_layers=1)
    if lora_rank:
        twofold.convert(model, "block")
    model.save_pretrained(source)
    text = " ".join(f"w{i % 24}" for i in range(192))
    losses = finetune(str(source), text, str(output), "block", lora_rank, steps=10, length=24)
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] - 0.1
    if lora_rank:
        assert (output / "adapter_model.safetensors").exists()
    else:
        assert AutoModelForCausalLM.from_pretrained(output).state_dict().keys() == (
            model.state_dict().keys()
        )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"text": ""}, "the text has 0 tokens"),
        ({"length": 4}, "the text has 3 tokens, but --length is 4"),
        ({"length": 1}, "--length must be at least 2"),
        ({"steps": 0}, "--steps must be at least 1"),
        ({"lora_rank": -1}, "--lora must be at least 0"),
    ],
)
def test_what_cannot_train_is_refused_before_the_model_loads(change, words, tmp_path):
    save_tokenizer(tmp_path)
    good = {"text": "w1 w2 w3", "recipe": "block", "lora_rank": 0, "steps": 1, "length": 2}
    with pytest.raises(ValueError, match=words):
        finetune(str(tmp_path), output=str(tmp_path / "output"), **good | change)


def test_an_fp8_checkpoint_needs_lora(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "llama", "quantization_config": {"quant_method": "fp8"}}'
    )
    with pytest.raises(ValueError, match="pass --lora"):
        load(str(tmp_path), "block", 0)


def test_text_files_as_people_save_them(tmp_path, monkeypatch, capsys):
    path, texts = tmp_path / "text", []
    monkeypatch.setattr("sys.argv", ["finetune.py", str(path), "output"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("examples.finetune.finetune", lambda _, text, *__: texts.append(text))
    path.write_bytes("café\r\nthé".encode("utf-8-sig"))
    main()
    assert texts == ["café\nthé"]
    for spoil in (lambda: path.write_text("café", "utf-16"), path.unlink):
        spoil()
        with pytest.raises(SystemExit):
            main()
        assert f"cannot read {path} as UTF-8" in capsys.readouterr().err
