"""Fine-tunes a model on a text file in FP8. Needs `twofold[transformers]`, and peft for --lora.

By default all weights train, and the three GEMMs of each layer run in FP8. With --lora the weights
are frozen in FP8, as in a published FP8 checkpoint, and only the adapters train. Either way the
loss comes from `twofold.linear_cross_entropy`, so no logits are stored.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

import twofold


def load(name: str, recipe: str, lora_rank: int) -> Any:
    quantized = hasattr(AutoConfig.from_pretrained(name), "quantization_config")
    if not lora_rank:
        if quantized:
            raise ValueError(f"{name} is quantised, so its weights cannot train: pass --lora RANK")
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        twofold.convert_for_training(model, recipe)
        twofold.fuse(model)
        return model
    from peft import LoraConfig, get_peft_model

    if quantized:
        model = twofold.from_pretrained(name)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        twofold.convert(model, recipe)
    adapters = LoraConfig(task_type="CAUSAL_LM", r=lora_rank, target_modules="all-linear")
    twofold.fuse(adapted := get_peft_model(model, adapters))
    return adapted


def finetune(
    name: str, text: str, output: str, recipe: str, lora_rank: int, steps: int, length: int
) -> list[float]:
    """Saves the model, or its adapter, in `output`, and returns each step's loss."""
    # Below these, Trainer would count epochs in place of steps, or have no token to predict.
    for flag, value, least in (("lora", lora_rank, 0), ("steps", steps, 1), ("length", length, 2)):
        if value < least:
            raise ValueError(f"--{flag} must be at least {least}; got {value}")
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(ids) < length:
        raise ValueError(f"the text has {len(ids)} tokens, but --length is {length}")
    settings = TrainingArguments(
        output,
        max_steps=steps,
        learning_rate=1e-3 if lora_rank else 1e-4,
        bf16=torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
    )
    # One GPU a process: given more, Trainer takes DataParallel, which is untried with FP8.
    settings._n_gpu = min(settings.n_gpu, 1)
    dataset = [{"input_ids": each, "labels": each} for each in ids.unfold(0, length, length)]
    trainer = Trainer(load(name, recipe, lora_rank), settings, train_dataset=dataset)
    trainer.train()
    trainer.save_model()
    tokenizer.save_pretrained(output)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("output", help="the folder to save in")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--recipe", default="block", choices=["tensor", "row", "block"])
    parser.add_argument("--lora", type=int, default=0, metavar="RANK")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=512, help="tokens in a sequence")
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "This example needs a CUDA GPU, and torch finds none.\n")
    try:
        text = flags.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {flags.text} as UTF-8 text: {error}")
    finetune(flags.model, text, flags.output, flags.recipe, flags.lora, flags.steps, flags.length)


if __name__ == "__main__":
    main()
