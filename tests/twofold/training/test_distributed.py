"""Several ranks on one card, against one process. NCCL refuses to share a card, so gloo it is."""

import contextlib
import copy
import os
from datetime import timedelta

import pytest
import torch
from torch import distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from tests.emulation import emulated_kernels
from twofold import convert_for_training, fuse


class Experts(torch.nn.Module):
    """Laid out as transformers' are, which would take each rank seconds to import."""

    has_gate, has_bias, is_transposed = True, False, False

    def __init__(self):
        super().__init__()
        self.gate_up_proj = torch.nn.Parameter(torch.randn(4, 256, 256) / 16)
        self.down_proj = torch.nn.Parameter(torch.randn(4, 256, 128) / 16)

    def _apply_gate(self, x):
        gate, up = x.chunk(2, -1)
        return torch.nn.functional.silu(gate) * up


class Model(torch.nn.Module):
    """On three ranks, `wide` has shards of 1366, 1366 and 1364 rows, and `narrow` an empty one."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = torch.nn.Linear(256, 4), Experts()
        self.wide, self.narrow = torch.nn.Linear(256, 4096), torch.nn.Linear(4096, 2)

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            shares, ids = self.router(x).softmax(-1).topk(2)
            y = self.narrow(self.wide(x + self.experts(x, ids, shares)))
        return y.float().square().mean()


def _ddp(model, device):
    return torch.nn.parallel.DistributedDataParallel(model), lambda x: x


def _fsdp(model, device, *parts):
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    for module in (*(parts or (model.experts, model.wide, model.narrow)), model):
        fully_shard(module, mesh=mesh)

    def shard(x):
        return (*x.chunk(dist.get_world_size()), x[:0])[dist.get_rank()]

    return model, shard


_emulation = contextlib.ExitStack()  # It lasts as long as a rank's process.


def _rank(rank, ranks, device, store, compare):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if device == "cpu":
        _emulation.enter_context(emulated_kernels())
    else:
        torch.cuda.set_device(0)
    where = {"rank": rank, "world_size": ranks, "timeout": timedelta(seconds=120)}
    dist.init_process_group("gloo", f"file://{store}", **where)
    compare(rank, ranks, device)
    dist.destroy_process_group()


def _layers(rank, ranks, device):
    for wrap in (_ddp, _fsdp):
        torch.manual_seed(0)
        alone = Model().to(device)
        assert convert_for_training(alone).converted == ["experts", "wide", "narrow"]
        model, shard = wrap(copy.deepcopy(alone), device)
        for _ in range(2):  # The second step must see the new weights.
            batches = [torch.randn(129 + i, 256, device=device) for i in range(ranks)]
            model(batches[rank]).backward()
            for batch in batches:
                alone(batch).backward()
            for ours, whole in zip(model.parameters(), alone.parameters(), strict=True):
                gradient = ours.grad.to_local() if wrap is _fsdp else ours.grad
                torch.testing.assert_close(
                    gradient, shard(whole.grad) / ranks, atol=1e-6, rtol=1e-5
                )
                # The same change on both sides, as a last bit could tip a rounding to FP8.
                ours.grad = whole.grad = None
                with torch.no_grad():
                    ours *= 1.3
                    whole *= 1.3


def _fused_model(rank, ranks, device):
    from tests.twofold.nn.models import small, tokens

    for wrap in (_ddp, _fsdp):
        convert_for_training(alone := small("qwen2", device, num_hidden_layers=1).float().train())
        fuse(alone)
        model = copy.deepcopy(alone)
        parts = [*model.model.layers] if wrap is _fsdp else []
        (model, shard), batches = wrap(model, device, *parts), tokens(device, ranks).split(1)
        output = model(batches[rank], labels=batches[rank])
        assert not isinstance(output.logits, torch.Tensor)
        output.loss.backward()
        for batch in batches:
            alone(batch, labels=batch).loss.backward()
        for ours, whole in zip(model.parameters(), alone.parameters(), strict=True):
            gradient = ours.grad.to_local() if wrap is _fsdp else ours.grad
            torch.testing.assert_close(gradient, shard(whole.grad) / ranks, atol=1e-6, rtol=1e-5)


def _fused_lora(rank, ranks, device):
    from tests.twofold.nn.models import tokens
    from tests.twofold.training.test_fuse import pair

    torch.manual_seed(0)
    alone = pair(device, lora=True)[1].bfloat16()
    model, batches = copy.deepcopy(alone), tokens(device, ranks).split(1)
    model, shard = _fsdp(model, device, *model.base_model.model.model.layers)
    model(batches[rank], labels=batches[rank]).loss.backward()
    for batch in batches:
        alone(batch, labels=batch).loss.backward()
    for ours, whole in zip(model.parameters(), alone.parameters(), strict=True):
        if whole.requires_grad:
            expected = shard(whole.grad) / ranks
            torch.testing.assert_close(ours.grad.to_local(), expected, atol=1e-5, rtol=0.02)


@pytest.mark.parametrize(
    ("ranks", "compare"),
    [
        (2, _layers),
        (3, _layers),
        *(pytest.param(2, each, marks=pytest.mark.wide) for each in (_fused_model, _fused_lora)),
    ],
)
@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.wide), pytest.param("cuda", marks=pytest.mark.L1)],
)
def test_ddp_and_fsdp2_match_one_process(device, ranks, compare, tmp_path):
    torch.multiprocessing.spawn(_rank, (ranks, device, tmp_path / "store", compare), ranks)
