"""Starting vLLM's CPU engine on a small checkpoint, and checking what it serves."""

import contextlib
import importlib.util
import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.twofold.integrations.checkpoints.published import publish, tiny
from tests.twofold.integrations.vllm import recording
from tests.twofold.nn.models import tokens, typical_error

needs_vllm = pytest.mark.skipif(
    os.environ.get("TWOFOLD_VLLM") != "1" or not importlib.util.find_spec("vllm"),
    reason="needs the environment of make test-vllm",
)

PROMPT = tokens("cpu", 1, 24)[0].tolist()
# Wide enough for each of two ranks to get whole blocks.
SIZES = {"num_key_value_heads": 4, "intermediate_size": 512, "moe_intermediate_size": 256}
EXPERTS = {"num_experts": 4, "num_local_experts": 4}


def smoke(*values):
    """A case that also runs on the oldest vLLM."""
    return pytest.param(*values, marks=pytest.mark.smoke)


@contextlib.contextmanager
def engine(folder, compiled=False, compilation=None, **options):
    from tests.twofold.integrations.vllm import on_cpu  # isort: skip
    from vllm import LLM, SamplingParams
    from vllm.distributed import cleanup_dist_env_and_memory

    on_cpu.register_model(folder)
    on_cpu.forget_earlier_engines()
    # Even an eager engine compiles some helpers, which takes a minute on the CPU.
    stance = torch.compiler.set_stance("default" if compiled else "force_eager")
    with stance, pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        if compiled:
            on_cpu.compile_as_on_a_gpu(patch)
        llm = LLM(
            str(folder),
            skip_tokenizer_init=True,
            enforce_eager=not compiled,
            max_model_len=64,
            max_num_seqs=2,
            max_logprobs=-1,
            allow_deprecated_quantization=True,  # such as fbgemm_fp8
            kv_cache_memory_bytes=1 << 23,
            compilation_config={"custom_ops": ["none"]} | (compilation or {}),
            kernel_config={"enable_jit_warmup": False},
            worker_extension_cls=f"{on_cpu.__name__}.Probe",
            **{"max_num_batched_tokens": 64} | options,
        )
        stack.callback(llm.llm_engine.engine_core.shutdown)
        if compiled:  # On a GPU, vLLM makes such a run itself.
            llm.generate(
                {"prompt_token_ids": [1] * 60}, SamplingParams(temperature=0, max_tokens=1)
            )
        yield llm


def only_create(folder, **options):
    """Starts an engine, but stops before it loads a weight, and returns the model."""
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    from twofold.integrations.vllm import startup

    def stop(_, model, __):
        startup._finish()  # which logs the layers
        raise InterruptedError(model)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError) as stopped:
        patch.setattr(DefaultModelLoader, "load_weights", stop)
        with engine(folder, **options):
            pass
    return stopped.value.args[0]


def log_probabilities(llm):
    """Of the prompt and of a step of decoding, and the token that the step was given."""
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=2, prompt_logprobs=-1, logprobs=-1)
    [result] = llm.generate({"prompt_token_ids": PROMPT}, greedy, use_tqdm=False)
    rows = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    found = torch.tensor([[row[token].logprob for token in sorted(row)] for row in rows])
    return found, result.outputs[0].token_ids[0]


def assert_serves(llm, source, times_prepared=1, error=0.08):
    """The logits of a prompt, and of a step of decoding, are the float model's within FP8 error."""
    llm.collective_rpc("calls_seen")
    found, token = log_probabilities(llm)
    expected = source(torch.tensor([[*PROMPT, token]])).logits[0].detach().float()
    found, expected = (x - x.mean(-1, keepdim=True) for x in (found, expected))
    assert typical_error(found, expected) < error
    assert typical_error(found[-1:], expected[-1:]) < error + 0.07
    for times, unprepared in llm.collective_rpc("programs_seen"):
        assert (times, unprepared) == (times_prepared, [])
    return {line for rank in llm.collective_rpc("calls_seen") for line in rank}


def assert_recorded(request, lines):
    """The GPU's half makes these very calls."""
    own = f"{request.node.name} "
    known = recording.FILE.read_text().splitlines()
    if os.environ.get("RECORD"):
        known = [x for x in known if not x.startswith(own)] + [own + x for x in lines]
        recording.FILE.write_text("\n".join(sorted(known)) + "\n")
    assert lines
    assert lines == {x.removeprefix(own) for x in known if x.startswith(own)}


def published(folder, kind, layout, norms_vary=False, **changes):
    source = tiny(kind, **SIZES | (EXPERTS if "moe" in kind else {}) | changes)
    for name, x in source.named_parameters() if norms_vary else ():
        if "norm" in name:
            x.data += 0.3 * torch.randn(x.shape, generator=torch.Generator().manual_seed(len(name)))
    publish(source, folder, layout)
    if "modelopt" in layout:
        _spell_as_modelopt(folder)
    return source


def _spell_as_modelopt(folder):
    """vLLM takes only ModelOpt's own name for the float layers, and its shapes of scales."""
    config = json.loads((folder / "config.json").read_text())
    settings = config["quantization_config"]
    settings["ignore"] = ["lm_head", *settings.pop("modules_to_not_convert")]
    (folder / "config.json").write_text(json.dumps(config))
    state = load_file(file := folder / "model.safetensors")
    for key, x in state.items():
        if key.endswith("_scale") and x.dim() == 2:
            state[key] = x[:, 0] if x.shape[1] == 1 else x[:, None, :, None]
    save_file({key: x.clone() for key, x in state.items()}, file)
