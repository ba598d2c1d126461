import pytest
import torch

from examples.logsumexp_epilogue import Tempered, main
from twofold.testing import assert_compiles_cleanly, scaled_mm_program


@pytest.mark.L0
def test_compiles_cleanly():
    a = torch.empty(4096, 4096, dtype=torch.float8_e4m3fn, device="meta")
    inputs = [torch.empty(4096, 1, device="meta")]
    program = scaled_mm_program(a, a.t(), 1.0, 1.0, activation=Tempered(), activation_inputs=inputs)
    assert_compiles_cleanly(program, instructions=["QGMMA", "MUFU.LG2"])


@pytest.mark.L1
@pytest.mark.smoke
def test_the_example_runs(capsys):
    main()
    assert float(capsys.readouterr().out.split()[-1]) < 1e-3
