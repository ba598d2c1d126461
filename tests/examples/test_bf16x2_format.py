import pytest
import torch

from examples.bf16x2_format import Bf16x2, Bf16x2Matmul, main
from tests.support import clean_gemm_sass
from twofold.common.formats import Format
from twofold.common.gemm.problem import Problem, Variant
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.launch import Plan
from twofold.ops import MatmulOp


@pytest.mark.L0
def test_compiles_cleanly_to_three_products_of_two_mmas():
    problem = Problem.packed(512, 512, 512, 1, Variant(Bf16x2(), Bf16x2(), Format(torch.float32)))
    assert clean_gemm_sass(Plan(Config((128, 128))).program(problem)).count("HGMMA") == 6


def test_the_op_launches_it(fake_gpu):
    MatmulOp(kernel_map={"gemm": Bf16x2Matmul})(torch.ones(256, 64), torch.ones(64, 256))
    assert fake_gpu.launched[0].program.traits.variant.a == Bf16x2()


@pytest.mark.L1
def test_the_example_keeps_16_bits(capsys):
    main()
    assert 1e-6 < float(capsys.readouterr().out.split()[-1]) < 2e-5
