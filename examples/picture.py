"""Makes a picture with a pipeline whose transformer is FP8. Needs `twofold[diffusers]`."""

import argparse
from typing import Any

import torch
from diffusers import DiffusionPipeline

import twofold
import twofold.integrations.diffusers


def load(name: str, device: str = "cuda") -> Any:
    pipe = DiffusionPipeline.from_pretrained(name, dtype=torch.bfloat16)
    twofold.convert(pipe.transformer, "row")  # before the move, so the GPU never holds it in bf16
    twofold.fuse(pipe.transformer)
    pipe.transformer.set_attention_backend("twofold")
    return pipe.to(device)


def draw(pipe: Any, prompt: str, steps: int, side: int) -> Any:
    seeded = torch.Generator().manual_seed(0)
    found = pipe(prompt, num_inference_steps=steps, height=side, width=side, generator=seeded)
    return found.images[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="A lighthouse at dawn, in watercolour")
    parser.add_argument("--model", default="black-forest-labs/FLUX.1-schnell")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--side", type=int, default=1024, help="in pixels")
    parser.add_argument("--out", default="picture.png")
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "This example needs a CUDA GPU, and torch finds none.\n")
    draw(load(flags.model), flags.prompt, flags.steps, flags.side).save(flags.out)
    print(f"The picture is in {flags.out}.")
