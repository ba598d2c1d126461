import math
import statistics

import pytest
import transformers

from twofold.benchmark import drawn, report
from twofold.benchmark.shapes import Shape

# The models whose sizes are the defaults of a config in transformers.
DEFAULTS = {
    "Llama-2-7B": "llama",
    "Llama-4-Scout": "llama4_text",
    "Mistral-7B": "mistral",
    "Mistral-Small-3.1": "mistral3",
    "Qwen2.5-72B": "qwen2_5_vl_text",
    "Gemma-7B": "gemma",
    "Gemma-2-2B": "gemma2",
    "Phi-3-mini": "phi3",
    "Command-R": "cohere",
    "GLM-4-9B": "glm4",
    "SmolLM3-3B": "smollm3",
    "StableLM-3B": "stablelm",
    "Helium-1": "helium",
    "gpt-oss-120b": "gpt_oss",
}


@pytest.mark.parametrize("model", DEFAULTS)
def test_sizes_are_those_of_transformers(model):
    config = transformers.AutoConfig.for_model(DEFAULTS[model]).get_text_config()
    hidden, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    head = getattr(config, "head_dim", None) or hidden // heads
    attention = [((heads + 2 * config.num_key_value_heads) * head, hidden), (hidden, heads * head)]
    mlp = [] if model == "gpt-oss-120b" else [(2 * inner, hidden), (hidden, inner)]
    assert drawn.weights_of(model, 1) == attention + mlp


def test_shards_have_whole_heads():
    assert drawn.weights_of("Llama-3-70B", 8) == [
        (1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)
    ]  # fmt: skip
    assert drawn.weights_of("GLM-4-9B", 8)[0] == (768, 4096)  # Its 2 KV heads are replicated.
    assert drawn.weights_of("Qwen2.5-7B", 8) == [(4736, 3584), (3584, 2368)]  # 28 heads
    assert drawn.weights_of("DeepSeek-V3", 1)[:4] == [
        (2112, 7168), (24576, 1536), (32768, 512), (7168, 16384)
    ]  # fmt: skip


def test_a_seed_always_gives_the_same_shapes():
    assert drawn.draw(0, 2) == drawn.draw(0)[:2] == [Shape(7, 960, 2560), Shape(917, 1536, 5120)]
    assert drawn.draw(1) != drawn.draw(0)


def test_m_is_log_uniform_with_half_up_to_128():
    assert sum(shape.m <= 128 for shape in drawn.draw(5)) == 60
    rows = [shape.m for shape in drawn.draw(5, 4000)]
    assert min(rows) == 1 and 16000 < max(rows) <= 16384
    quartiles = statistics.quantiles(map(math.log2, rows))
    assert quartiles == pytest.approx([3.5, 7, 10.5], abs=0.3)


def test_the_summary_parts_few_rows_from_many():
    rows = [
        {"set": "drawn", "name": "twofold row", "ratio": ratio, **Shape(m, 16, 16)._asdict()}
        for m, ratio in ((1, 1.0), (129, 0.5), (128, 4.0))
    ]
    assert [(line.set, line.mean, line.worst) for line in report.summarise({"rows": rows})] == [
        ("drawn, M up to 128", pytest.approx(2), 1),
        ("drawn, M over 128", pytest.approx(0.5), 0.5),
    ]
