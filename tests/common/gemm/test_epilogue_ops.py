"""A user's op is compiled in, so all that it depends on must be in the cache key."""

import importlib
import sys

import pytest
import torch

from tests.epilogues import ScaleAndShift
from twofold.common.gemm.epilogue_ops import EpilogueOp, freeze


def times(factor):
    class Times(EpilogueOp):
        def __call__(self, acc):
            return acc * factor

        reference = __call__

    return Times()


class Plus(EpilogueOp):
    def __init__(self, amount):
        self.amount = amount

    def __call__(self, acc):
        return acc + self.amount

    reference = __call__


def test_what_a_closure_holds_is_in_the_key():
    assert freeze(times(2.0)) == freeze(times(2.0)) != freeze(times(3.0))


def test_attributes_are_in_the_key_and_later_changes_reach_no_frozen_op():
    frozen = freeze(op := Plus(1.0))
    op.amount = 2.0
    assert freeze(Plus(1.0)) == frozen != freeze(op)
    assert frozen.op.amount == 1.0


def test_source_is_in_the_key(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    keys = set()
    for reference in ("acc", "acc + 0"):  # The compiled code is the same.
        (tmp_path / "users_op.py").write_text(
            "from twofold.common.gemm.epilogue_ops import EpilogueOp\n"
            "class Op(EpilogueOp):\n"
            "    def __call__(self, acc): return acc\n"
            f"    def reference(self, acc): return {reference}\n"
        )
        keys.add(freeze(importlib.import_module("users_op").Op()))
        del sys.modules["users_op"]
    assert len(keys) == 2


def test_a_tensor_attribute_is_refused():
    with pytest.raises(TypeError, match=r"Plus\.amount is compiled in.*activation_inputs"):
        freeze(Plus(torch.ones(1)))


def test_the_wrong_count_of_inputs_is_named():
    with pytest.raises(TypeError, match=r"(?s)ScaleAndShift does not compile.*shift"):
        freeze(ScaleAndShift(), 2)
