"""A pretended card, on which ops take CPU tensors and each launch is only noted."""

import sys
from typing import NamedTuple

import torch
import tvm_ffi

from twofold.common import device, program
from twofold.common.gemm import kernel as gemm_kernel
from twofold.common.jit import torch_internals
from twofold.common.kernel.stream import reduction
from twofold.hopper.kernel.gemm import launch
from twofold.ops import base, checks, operator


class Launched(NamedTuple):
    program: object
    args: tuple


class FakeGpu:
    def __init__(self, monkeypatch, card="H100"):
        self.launched, self.allocated, self.recordings, self.stream = [], [], 0, 0
        self.card, record = device.CARDS[card], operator.Operator._record

        def counting(*args):
            self.recordings += 1
            return record(*args)

        monkeypatch.setattr(operator.Operator, "_record", counting)
        monkeypatch.setattr(checks, "require_cuda", lambda _: None)
        monkeypatch.setattr(checks, "common_device", lambda _: -1)
        monkeypatch.setattr(torch_internals, "current_device", lambda: -1)
        monkeypatch.setattr(torch_internals, "raw_stream", lambda _: self.stream)
        monkeypatch.setattr(torch_internals, "empty_strided_cuda", self._allocate)
        fakes = {
            program.load: self._load,
            device.card_of: lambda _: self.card,
            device.get_sm_version: lambda: self.card.arch,
            device.resident_clusters: lambda _, ctas, __: self.card.sms // ctas,
        }
        for name, module in list(sys.modules.items()):
            for real, fake in fakes.items():
                if name.startswith("twofold") and vars(module).get(real.__name__) is real:
                    monkeypatch.setattr(module, real.__name__, fake)
        self.forget()

    def forget(self):
        """Makes the next call a fresh one."""
        for memo in (
            operator._replays,
            gemm_kernel._launchers,
            reduction._launchers,
            launch._loaded,
        ):
            memo.clear()
        base._OUTSIDE.shared.clear()

    def _allocate(self, shape, strides, dtype):
        self.allocated.append(torch.empty_strided(shape, strides, dtype=dtype))
        return self.allocated[-1]

    def _load(self, program, *_):
        return lambda *args: self.launched.append(Launched(program, _plain(args)))


def _plain(x):
    return tuple(map(_plain, x)) if isinstance(x, tuple | tvm_ffi.Array) else x
