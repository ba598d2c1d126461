"""A model from `convert` under transformers' Trainer, and under FSDP2."""

import copy
import os
from datetime import timedelta

import pytest
import torch
import transformers
from torch import distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import twofold
from tests.emulation import emulated_kernels
from tests.support import same_bits
from tests.twofold.nn.models import small


@pytest.mark.parametrize("adapter", [False, True])
def test_trainer_says_that_fp8_weights_do_not_train(tmp_path, recwarn, adapter):
    model, ids = small("llama", num_hidden_layers=1).float(), torch.arange(4)
    with emulated_kernels():
        twofold.convert(model)
        if adapter:
            peft = pytest.importorskip("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
        settings = transformers.TrainingArguments(
            tmp_path, max_steps=1, use_cpu=True, save_strategy="no", disable_tqdm=True
        )
        data = [{"input_ids": ids, "labels": ids}]
        transformers.Trainer(model, settings, train_dataset=data).train()
    assert any("convert_for_training" in str(each.message) for each in recwarn) != adapter


def _rank(rank, ranks, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    where = {"rank": rank, "world_size": ranks, "timeout": timedelta(seconds=120)}
    dist.init_process_group("gloo", f"file://{store}", **where)
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(2)))
    x = torch.randn(4, 32).bfloat16()
    try:
        with emulated_kernels():
            twofold.convert(model, skip="0")
            alone = copy.deepcopy(model).bfloat16()
            mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
            fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
            found, expected = model(x), alone(x)
            assert same_bits(found, expected)
            (found.sum() + expected.sum()).backward()
        gradient = alone[0].weight.grad.float().chunk(ranks)[rank]
        assert torch.equal(model[0].weight.grad.to_local(), gradient)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.wide)])
def test_fsdp2s_param_dtype_leaves_fp8_weights(tmp_path, ranks):
    if ranks == 1:
        _rank(0, 1, tmp_path / "store")
    else:
        torch.multiprocessing.spawn(_rank, (ranks, tmp_path / "store"), ranks)
