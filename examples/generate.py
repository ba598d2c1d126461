"""Loads a model, converts and fuses it, and answers a prompt. Needs `twofold[transformers]`."""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import twofold


def generate(name: str, prompt: str, recipe: str, tokens: int) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, device_map="cuda")

    converted, skipped = twofold.convert(model, recipe)
    print(f"Converted {len(converted)} layers, and skipped {skipped}.")
    twofold.fuse(model)

    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    ids = model.generate(**inputs.to(model.device), max_new_tokens=tokens)
    return tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--recipe", default="row", choices=["tensor", "row", "block"])
    parser.add_argument("--tokens", type=int, default=64)
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "This example needs a CUDA GPU, and torch finds none.\n")
    print(generate(flags.model, flags.prompt, flags.recipe, flags.tokens))
