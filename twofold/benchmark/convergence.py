"""Trains a small Llama and a small MoE from scratch, in bf16 and with each recipe.

    python -m twofold.benchmark.convergence --plot curves.png

The text is Python's own standard library, byte by byte. All runs of a model share its initial
weights and its batches. With --pretrained, that model is fine-tuned on the same text instead.
Needs `twofold[transformers,plot]`.
"""

import argparse
import importlib
import itertools
import json
import math
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

import torch

from twofold.common.bench import timing
from twofold.common.device import require_cuda
from twofold.common.formats import RECIPES
from twofold.integrations.fusion import fuse
from twofold.training import convert_for_training

_SIZES = {
    "vocab_size": 256,
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen3_moe": {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 384,
        "norm_topk_prob": True,
        "experts_implementation": "grouped_mm",
    },
}
_SEQUENCES, _LENGTH = 32, 256
_PEAK_RATE, _WARM_UP = 1e-3, 50
_TUNING_SEQUENCES, _TUNING_RATE = 8, 1e-4  # for a pretrained model
_HELD_OUT_BATCHES = 16
_SMOOTHING = 20  # steps, in the plot


class Run(NamedTuple):
    losses: list[float]  # of each step
    held_out: float  # after the last


def text_batches(count: int, tokenizer: Any = None) -> torch.Tensor:
    """(batch, sequence, token) in a fixed random order. The held-out batches come first."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    if tokenizer is None:
        data, size = bytearray(b"".join(map(Path.read_bytes, files))), _SEQUENCES
        text = torch.frombuffer(data, dtype=torch.uint8)
    else:
        ids = tokenizer([x.read_text("utf-8") for x in files], verbose=False).input_ids
        text, size = torch.tensor(list(itertools.chain(*ids))), _TUNING_SEQUENCES
    sequences = text.unfold(0, _LENGTH + 1, _LENGTH + 1)
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    held_out, rest = order.tensor_split([_HELD_OUT_BATCHES * size])
    rest = rest[torch.arange(count * size) % len(rest)]
    return sequences[torch.cat([held_out, rest])].view(-1, size, _LENGTH + 1).long()


def new_model(kind: str, recipe: str, seed: int, fused: bool) -> Any:
    """One of MODELS, or else the pretrained one of that name."""
    transformers, options = importlib.import_module("transformers"), {"dtype": torch.bfloat16}
    torch.manual_seed(seed)
    if kind in MODELS:
        config = transformers.AutoConfig.for_model(kind, **_SIZES, **MODELS[kind])
        model = transformers.AutoModelForCausalLM.from_config(config, **options)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(kind, **options).train()
    model.config.use_cache = False
    if recipe != "bf16":
        convert_for_training(model, recipe)
        if fused:
            fuse(model)
    return model


def loss_of(model: Any, batch: torch.Tensor) -> torch.Tensor:
    # With a mask given, transformers reads nothing on the host, and the step can be captured.
    causal = torch.ones(1, 1, _LENGTH, _LENGTH, dtype=torch.bool, device=batch.device).tril()
    ids, following = batch[:, :-1], batch[:, 1:].contiguous()
    loss: torch.Tensor = model(ids, attention_mask=causal, labels=ids, shift_labels=following).loss
    return loss


def train(model: Any, batches: torch.Tensor, peak_rate: float = _PEAK_RATE) -> Run:
    """AdamW on fp32 copies of the weights, with a cosine schedule. A step is one CUDA graph."""
    held_out, batches = batches.tensor_split([_HELD_OUT_BATCHES])
    weights = list(model.parameters())
    masters = [weight.detach().float() for weight in weights]
    batch, rate, loss = batches[0].clone(), *torch.zeros(2, device=batches.device)
    optimizer = torch.optim.AdamW(masters, rate, (0.9, 0.95), fused=True, capturable=True)

    def step() -> None:
        found = loss_of(model, batch)
        for master, gradient in zip(masters, torch.autograd.grad(found, weights), strict=True):
            master.grad = gradient.float()
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        with torch.no_grad():
            torch._foreach_copy_([loss, *weights], [found, *masters])

    graph, losses = timing.capture([step]), []  # Its trial step has a rate of 0.
    for i, each in enumerate(batches):
        decay = (1 + math.cos(math.pi * i / len(batches))) / 2
        rate.fill_(peak_rate * min((i + 1) / _WARM_UP, 1) * decay)
        batch.copy_(each)
        graph.replay()
        losses.append(loss.clone())
    model.eval()  # Every run is then judged through a head in bf16.
    with torch.no_grad():
        final = torch.stack([loss_of(model, each) for each in held_out]).mean()
    return Run(torch.stack(losses).tolist(), float(final))


def plot(runs: dict[str, dict[str, Run]], path: Path) -> None:
    """For each model, its losses, and below them each recipe's difference from bf16."""
    figure = importlib.import_module("matplotlib.figure").Figure((10, 6), layout="constrained")
    grid = figure.subplots(2, len(runs), sharex=True, squeeze=False)
    for (kind, curves), above, below in zip(runs.items(), *grid, strict=True):
        smooth = {
            name: torch.tensor(run.losses).unfold(0, _SMOOTHING, 1).mean(1)
            for name, run in curves.items()
        }
        for name, curve in smooth.items():
            steps = range(_SMOOTHING, _SMOOTHING + len(curve))
            above.plot(steps, curve, label=f"{name}: {curves[name].held_out:.4f} held out")
            below.plot(steps, 100 * (curve / smooth["bf16"] - 1))
        above.set(title=kind, ylabel=f"loss, mean of {_SMOOTHING} steps")
        above.legend()
        below.set(xlabel="step", ylabel="% over bf16")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--pretrained", metavar="NAME", help="a model on the hub, or its folder")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="of the initial weights")
    parser.add_argument("--fuse", action="store_true", help="the layers, and the head too")
    parser.add_argument("--json", type=Path, help="where to save the losses")
    parser.add_argument("--plot", type=Path, help="where to save the picture")
    flags = parser.parse_args()
    if flags.steps < _SMOOTHING:
        parser.error(f"--steps must be {_SMOOTHING} or more")
    require_cuda("training")
    kinds, tokenizer, rate = flags.models, None, _PEAK_RATE
    if flags.pretrained:
        kinds, rate = [flags.pretrained], _TUNING_RATE
        tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(*kinds)
    batches, runs = text_batches(flags.steps, tokenizer).cuda(), {}
    for kind in kinds:
        curves = runs[kind] = dict[str, Run]()
        for recipe in ("bf16", *flags.recipes):
            model = new_model(kind, recipe, flags.seed, flags.fuse)
            run = curves[recipe] = train(model.cuda(), batches, rate)
            change = run.held_out / curves["bf16"].held_out - 1
            print(f"{kind} {recipe}: held-out loss {run.held_out:.4f}, {change:+.2%}", flush=True)
    if flags.json:
        flags.json.write_text(json.dumps(runs))
    if flags.plot:
        plot(runs, flags.plot)


if __name__ == "__main__":
    main()
