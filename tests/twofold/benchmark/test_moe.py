import pytest
import torch

import twofold
from twofold.benchmark import layers, moe, sets
from twofold.common.kernel.moe.testing import exact_moe, random_layer, token_errors, with_tokens


def test_the_set_has_a_name_of_its_own():
    assert sets.LAYER_SETS["experts"].race is moe.race
    assert len(set(sets.NAMES)) == len(sets.NAMES)


def test_the_baseline_computes_the_same_layer():
    torch.manual_seed(0)
    args = with_tokens(random_layer(5, 64, 32, device="cpu"), 20, 2)
    w_up = twofold.dequantize(args.w_up, args.scale_up, torch.bfloat16)
    w_down = twofold.dequantize(args.w_down, args.scale_down, torch.bfloat16)
    y = moe.bf16_moe(args.x, w_up, w_down, args.topk_ids, args.topk_weights)
    assert token_errors(y, exact_moe(args)).max() < 0.02


@pytest.mark.L1
def test_a_case_runs():
    rows = moe.race("Qwen3-30B-A3B 16", layers.Settings(["block"], 5, 1))
    assert {row["name"]: row["status"] for row in rows} == {"bf16": "ok", "twofold block": "ok"}
