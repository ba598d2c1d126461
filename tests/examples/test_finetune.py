import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import twofold
from examples.finetune import finetune
from tests.twofold.nn.models import small
from tests.twofold.training.emulation import device  # noqa: F401


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_trainer_lowers_the_loss(lora_rank, tmp_path, device):  # noqa: F811
    """With LoRA, of an FP8 checkpoint whose experts lie between the adapters and the loss."""
    source, output = tmp_path / "source", tmp_path / "output"
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(512)}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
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
