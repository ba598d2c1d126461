import re

import pytest

from tests.streaming import BF16, FP32
from tests.support import clean_sass
from twofold.common.dsl.math import FUNCTIONS
from twofold.common.kernel.stream.mapping import Elementwise, MapTask

pytestmark = pytest.mark.L0


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_16_bit_element_takes_few_instructions(function):
    program = Elementwise(function).program(MapTask(BF16, aligned=True))
    sass, elements = clean_sass(program), program.depth * program.width
    whole_tile = sass[sass.index("LDG.E.128") : sass.rindex("STG.E.128")]
    assert whole_tile.count(";") <= 15 * elements
    assert len(re.findall("MUFU", whole_tile)) <= 2 * elements


@pytest.mark.parametrize("aligned", [True, False])
def test_factors_for_rows_compile(aligned):
    program = Elementwise("mul").program(MapTask(BF16, aligned, FP32))
    assert ("STG.E.128" in clean_sass(program)) == aligned
