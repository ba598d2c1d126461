"""One run of a vLLM engine for `twofold check-vllm`, in a process of its own.

    python -m twofold.integrations.vllm.trial TEXTS REPORT TOKENS VLLM_FLAGS...

The first run writes texts of its own to TEXTS. Each run scores them, and times a few batches.
"""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from vllm import LLM, EngineArgs, SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser

_PROMPTS = (
    "The history of the printing press begins",
    "def merge_sorted(left, right):",
    "To find the area of a triangle from its three sides,",
    "Dear colleagues, after last week's meeting",
    "Die Hauptstadt von Frankreich ist",
    "A recipe for bread needs only",
    "The main difference between TCP and UDP is",
    "Once upon a time, in a village by the sea,",
)
_ROUNDS = 3


def run(texts: Path, report: Path, tokens: int, flags: list[str]) -> None:
    options = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
    options.enable_prefix_caching = False  # or repeated prompts would cost nothing
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(options))
    if not texts.exists():
        written = _generate(llm, _PROMPTS, tokens)
        pairs = [(list(x.prompt_token_ids), list(x.outputs[0].token_ids)) for x in written]
        texts.write_text(json.dumps(pairs))
    pairs = json.loads(texts.read_text())
    ids = [token for prompt, answer in pairs for token in prompt + answer]
    long = ids[: min(len(ids), llm.model_config.max_model_len - 1)]
    speeds = {
        f"prefill, 8 x {len(long)}": 8 * len(long) / _seconds(llm, [long] * 8, 1),
        **{
            f"decode, {count} x {tokens}": count * tokens / _seconds(llm, [ids[:8]] * count, tokens)
            for count in (1, 32)
        },
    }
    report.write_text(json.dumps({"scores": _scores(llm, pairs), "tokens_per_second": speeds}))


def _generate(llm: Any, prompts: Any, tokens: int, **options: Any) -> Any:
    greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **options)
    inputs = [x if isinstance(x, str) else {"prompt_token_ids": x} for x in prompts]
    return llm.generate(inputs, greedy, use_tqdm=False)


def _scores(llm: Any, pairs: list[list[list[int]]]) -> list[float]:
    """The log-probability of each token of the answers, given all before it."""
    scored = _generate(llm, [prompt + answer for prompt, answer in pairs], 1, prompt_logprobs=0)
    return [
        found[token].logprob
        for (prompt, answer), each in zip(pairs, scored, strict=True)
        for token, found in zip(answer, each.prompt_logprobs[len(prompt) :], strict=True)
    ]


def _seconds(llm: Any, prompts: list[list[int]], tokens: int) -> float:
    """The median, after a round to warm up."""
    times = []
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        _generate(llm, prompts, tokens, detokenize=False)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


if __name__ == "__main__":
    run(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
