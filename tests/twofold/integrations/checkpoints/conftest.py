import copy

import pytest

import twofold
from tests.emulation import emulated_kernels
from tests.twofold.nn.models import tokens


@pytest.fixture
def convert():
    """A converted copy of a model, made with no GPU."""

    def converted(source, recipe, static=False, **options):
        model = copy.deepcopy(source)
        twofold.convert(model, recipe, calibrate=[tokens("cpu")] if static else None, **options)
        return model

    with emulated_kernels():
        yield converted
