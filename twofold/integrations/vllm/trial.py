"""One run of a vLLM engine for `twofold check-vllm`, in a process of its own.

    python -m twofold.integrations.vllm.trial TEXTS REPORT TOKENS CONTEXT VLLM_FLAGS...

Each run writes texts, and the first one saves its own to TEXTS. Each scores those and its own as
prompts, and times a few batches.
"""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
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

Ids = list[int]


def run(texts: Path, report: Path, tokens: int, context: int, flags: list[str]) -> None:
    options = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
    options.enable_prefix_caching = False  # or repeated prompts would cost nothing
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(options))
    prompts, most = _prompts(llm, context), llm.model_config.max_model_len
    if (needed := max(map(len, prompts)) + tokens + 1) > most:
        sys.exit(f"--context and --tokens need a --max-model-len of {needed}, but it is {most}")
    written = [x.outputs[0] for x in _generate(llm, prompts, tokens, logprobs=0)]
    own = [(prompt, list(x.token_ids)) for prompt, x in zip(prompts, written, strict=True)]
    if not texts.exists():
        texts.write_text(json.dumps(own))
    shared = json.loads(texts.read_text())
    decoded = [
        y[token].logprob for x in written for token, y in zip(x.token_ids, x.logprobs, strict=True)
    ]
    results = {
        "shared_scores": _scores(llm, shared),
        "own_scores": _scores(llm, own),
        "decoded_scores": decoded,
        "tokens_per_second": _speeds(llm, shared, tokens, context),
    }
    report.write_text(json.dumps(results))


def _prompts(llm: Any, context: int) -> list[Ids]:
    """With a context there are two, of that length: the others in turn, again and again."""
    short = [llm.get_tokenizer().encode(text) for text in _PROMPTS]
    if not context:
        return short
    cycles = (itertools.cycle(itertools.chain(*order)) for order in (short, short[::-1]))
    return [list(itertools.islice(cycle, context)) for cycle in cycles]


def _greedy(tokens: int, **options: Any) -> Any:
    return SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options
    )


def _generate(llm: Any, prompts: list[Ids], tokens: int, **options: Any) -> Any:
    inputs = [{"prompt_token_ids": x} for x in prompts]
    return llm.generate(inputs, _greedy(tokens, **options), use_tqdm=False)


def _scores(llm: Any, pairs: list[tuple[Ids, Ids]]) -> list[float]:
    """The log-probability of each token of the answers, given all before it."""
    scored = _generate(llm, [prompt + answer for prompt, answer in pairs], 1, prompt_logprobs=0)
    return [
        found[token].logprob
        for (prompt, answer), each in zip(pairs, scored, strict=True)
        for token, found in zip(answer, each.prompt_logprobs[len(prompt) :], strict=True)
    ]


def _speeds(llm: Any, pairs: list[tuple[Ids, Ids]], tokens: int, context: int) -> dict[str, float]:
    ids = [token for prompt, answer in pairs for token in prompt + answer]
    long, start = ids[: context or llm.model_config.max_model_len - 1], ids[: context or 8]
    prompts, decoders = (1, 4) if context else (8, 32)
    speeds = {f"prefill, {prompts} x {len(long)}": _median(_prefill_speed, llm, [long] * prompts)}
    for count in (1, decoders):
        case = f"decode, {count} x {tokens}" + f" after {context}" * bool(context)
        speeds[case] = _median(_decode_speed, llm.llm_engine, [start] * count, tokens)
    return speeds


def _median(speed: Callable[..., float], *args: Any) -> float:
    speed(*args)  # to warm up
    return statistics.median(speed(*args) for _ in range(_ROUNDS))


def _prefill_speed(llm: Any, prompts: list[Ids]) -> float:
    start = time.perf_counter()
    _generate(llm, prompts, 1)
    return sum(map(len, prompts)) / (time.perf_counter() - start)


def _decode_speed(engine: Any, prompts: list[Ids], tokens: int) -> float:
    """The clock starts when the last prompt has given its first token."""
    for name, prompt in enumerate(prompts):
        engine.add_request(str(name), {"prompt_token_ids": prompt}, _greedy(1 + tokens))
    lengths: dict[str, int] = {}
    while len(lengths) < len(prompts):
        lengths |= {x.request_id: len(x.outputs[0].token_ids) for x in engine.step()}
    start = time.perf_counter()
    while engine.has_unfinished_requests():
        engine.step()
    return (len(prompts) * (1 + tokens) - sum(lengths.values())) / (time.perf_counter() - start)


if __name__ == "__main__":
    run(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), sys.argv[5:])
