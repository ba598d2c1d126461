"""The routing sort and the combine by themselves."""

import pytest
import torch

from tests.support import clean_sass
from twofold.common.kernel.moe.combine import CombineProgram, combine
from twofold.common.kernel.moe.dispatch import DispatchProgram
from twofold.common.kernel.moe.sort import SortProgram, sort_by_expert


@pytest.mark.L0
def test_compiles_cleanly():
    clean_sass(SortProgram(torch.int64, True), instructions=["MATCH", "ATOMS"])
    clean_sass(DispatchProgram(), instructions=["LDG.E.128", "STG.E.128"])
    program = CombineProgram(torch.bfloat16, torch.float32, torch.int32, True)
    assert "ATOM" not in clean_sass(program, instructions=["LDG.E.128", "STG.E.128"])


@pytest.mark.L1
@pytest.mark.parametrize("mapped", [False, True])
def test_the_sort_is_torchs_stable_one(mapped):
    torch.manual_seed(0)
    sizes = (1, 1, 1), (3, 8, 256), (129, 8, 33), (5000, 3, 1024), (70_001, 8, 128), (999, 1, 2)
    for tokens, top_k, experts in sizes:
        choices = 2 * experts if mapped else experts
        ids = torch.randint(-2, choices + 2, (tokens, top_k), device="cuda")
        ids[tokens // 2 :] //= 7  # so that many lanes of a warp meet
        ids[1::97] += 2**32
        local, table = ids.where((ids >= 0) & (ids < choices), -1).flatten(), None
        if mapped:
            table = torch.randint(-2, experts + 2, (choices,), device="cuda", dtype=torch.int32)
            local = table[local].where(local >= 0, -1).long()
        keys, order = local.where((local >= 0) & (local < experts), experts).sort(stable=True)
        used = keys < experts
        rows = torch.empty_like(order)
        rows[order] = torch.arange(len(order), device="cuda").where(used, -1)

        found = sort_by_expert(ids, experts, table)
        assert torch.equal(found.ends, keys.bincount(minlength=experts)[:experts].cumsum(0).int())
        assert torch.equal(found.tokens, (order // top_k * used).int())
        assert torch.equal(found.rows.flatten(), rows.int())


@pytest.mark.L1
@pytest.mark.parametrize("top_k", [1, 8, 19])
def test_the_combine_is_exact_on_integers(top_k):
    torch.manual_seed(0)
    y = torch.randint(-3, 4, (50, 1048), device="cuda").bfloat16()
    rows = torch.randint(-1, 50, (37, top_k), device="cuda", dtype=torch.int32)
    weights = torch.randint(-2, 3, rows.shape, device="cuda").float().where(rows >= 0, torch.nan)
    buffer = torch.full((37, 1064), 7.0, device="cuda").bfloat16()
    combine(y, rows, weights, buffer[:, :1048])
    assert torch.equal(buffer[:, :1048].float(), (y[rows] * weights[..., None]).nansum(1))
    assert (buffer[:, 1048:] == 7).all()
