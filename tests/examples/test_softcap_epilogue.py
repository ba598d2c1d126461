import pytest
import torch

import twofold
from examples.softcap_epilogue import Softcap, main
from twofold.testing import assert_compiles_cleanly, scaled_mm_program


@pytest.mark.L0
@pytest.mark.parametrize(("gpu", "arch", "mma"), [("H100", 90, "QGMMA"), ("B200", 100, "UTCQMMA")])
def test_compiles_cleanly(gpu, arch, mma):
    a = torch.empty(4096, 4096, dtype=torch.float8_e4m3fn, device="meta")
    temperature = torch.empty(4096, 1, device="meta")
    program = scaled_mm_program(
        a, a.t(), 1.0, 1.0, activation=Softcap(30.0), activation_inputs=[temperature], gpu=gpu
    )
    assert_compiles_cleanly(program, arch, instructions=[mma, "MUFU"])


@pytest.mark.L1
def test_matches_its_reference():
    a = torch.randint(-2, 3, (200, 512), device="cuda").to(torch.float8_e4m3fn)
    op, temperature = Softcap(30.0), 0.5 + torch.rand(200, 1, device="cuda")
    options = {"activation": op, "activation_inputs": [temperature], "out_dtype": torch.float32}
    expected = op.reference(a.double() @ a.double().t(), temperature.double())
    torch.testing.assert_close(twofold.scaled_mm(a, a.t(), 1.0, 1.0, **options), expected.float())


@pytest.mark.L1
@pytest.mark.smoke
def test_the_example_runs(capsys):
    main()
    assert float(capsys.readouterr().out.split()[-1]) < 3e-3
