"""An epilogue op's named outputs and row reductions."""

import pytest
import torch

from tests.epilogues import Statistics
from tests.support import BLOCK, ROW, clean_gemm_sass
from twofold.common.dtypes import E4M3
from twofold.common.formats import Format
from twofold.common.gemm.case import Case
from twofold.common.gemm.epilogue import Epilogue
from twofold.common.gemm.epilogue_ops import EpilogueOp, freeze
from twofold.common.gemm.problem import GemmType, TileInput, Variant
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.launch import Plan, bind
from twofold.hopper.kernel.gemm.parts import Parts, fit


class SavingGate(EpilogueOp):
    outputs = {"gate": torch.float16, "up": torch.float16}

    def __call__(self, gate, up):
        return gate * up, {"gate": gate, "up": up}

    reference = __call__


def statistics(**fields):
    shift = TileInput(torch.float32, by_column=False)
    return Variant(op=freeze(Statistics(), 2), op_inputs=(shift,), **fields)


def gated(**fields):
    return Variant(op=freeze(SavingGate(), 2), gate="stacked", **fields)


every_case = pytest.mark.parametrize(
    ("config", "variant_of", "fields"),
    [
        pytest.param(Config((128, 128), (1, 2)), statistics, ROW, id="row"),
        pytest.param(Config((16, 128), split_k=2), statistics, BLOCK, id="thin-split"),
        pytest.param(Config((64, 128)), statistics, {"gemm_type": GemmType.M_GROUPED}, id="groups"),
        pytest.param(Config((128, 256)), gated, {"d": Format(E4M3, "1x128")}, id="quantised"),
        pytest.param(Config((256, 96), (2, 1)), gated, ROW, id="tall"),
    ],
)


def case_of(variant, m, n, k):
    if variant.gemm_type is GemmType.M_GROUPED:
        return Case.of_variant(m, n, k, 1, variant, [m // 7, 0, 1, m - m // 7 - 1])
    return Case.of_variant(m, n, k, 2, variant)


@pytest.mark.L0
@every_case
def test_compiles_cleanly(config, variant_of, fields):
    variant = variant_of(**fields)
    sass = clean_gemm_sass(Plan(config).program(case_of(variant, 512, 512, 512).problem))
    assert " STG" in sass
    assert ("MUFU.LG2" in sass) == bool(variant.row_reductions)


@pytest.mark.L1
@every_case
def test_ragged(config, variant_of, fields):
    for mnk in ((5, 160, 1040), (700, 608, 528), (1100, 4128, 640)):
        case = case_of(variant_of(**fields), *mnk)
        case.check(bind(case.problem, Plan(config), 0), tolerance=0)


@pytest.mark.parametrize(
    ("config", "parts", "words"),
    [
        (Config((128, 96)), None, "must be a multiple of 128"),
        (Config((64, 128), swap_ab=True), None, "cannot be swapped"),
        (Config((128, 128)), Parts(epilogue=Epilogue), "cannot write an op's outputs"),
    ],
)
def test_a_kernel_that_cannot_write_them_refuses(config, parts, words):
    with pytest.raises(ValueError, match=words):
        fit(config, statistics(), parts)


@pytest.mark.parametrize(
    ("declared", "error", "words"),
    [
        ({"outputs": {"gate": E4M3}}, TypeError, r"outputs\['gate'\] must be one of"),
        ({"row_reductions": {"x": "mean"}}, ValueError, "must be one of .'sum', 'max'"),
        ({"row_reductions": {"up": "sum"}}, ValueError, "no output may have its name"),
        ({"row_reductions": {"x": "sum"}}, TypeError, r"the keys \['gate', 'up', 'x'\]"),
    ],
)
def test_a_wrong_declaration_is_named(declared, error, words):
    with pytest.raises(error, match=words):
        freeze(type("Wrong", (SavingGate,), declared)(), 2)
