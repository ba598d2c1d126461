import pytest

from examples.simple_mainloop import SimpleGemm, SimpleMainloop, main
from tests.support import BLOCK, clean_gemm_sass
from twofold.common.device import CARDS
from twofold.common.gemm.problem import Problem, Variant


@pytest.mark.L0
def test_compiles_cleanly():
    problem = Problem.packed(300, 4096, 1024, 1, Variant(**BLOCK))
    program = SimpleGemm().plan(problem, CARDS["H100"]).program(problem)
    assert program.traits.parts.mainloop is SimpleMainloop
    assert clean_gemm_sass(program).count("QGMMA") == 4


@pytest.mark.L1
def test_the_example_is_as_accurate_as_our_own_mainloops(capsys):
    main()
    assert float(capsys.readouterr().out.split()[-1]) < 2e-4
