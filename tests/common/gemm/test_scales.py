import random
import re

import pytest
import torch

import twofold
from tests.support import FORMS
from twofold.common.dtypes import E4M3
from twofold.common.gemm.scales import scale_form, spread


def test_strides_find_every_elements_scale():
    rng = random.Random(0)
    for _ in range(300):
        batches, rows, k = rng.randint(1, 3), rng.choice([1, 5, 128, 300]), rng.choice([64, 300])
        shape = rng.choice([1, batches]), *FORMS[rng.choice(list(FORMS))](rows, k)
        storage = torch.arange(1e5)
        scale = storage.as_strided(shape, [rng.randint(0, 50) for _ in shape])
        k_first = rng.random() < 0.5
        given = scale.mT if k_first else scale
        strides = scale_form("scale", given, batches, rows, k, k_first).strides
        batch, row, column = torch.meshgrid(*map(torch.arange, (batches, rows, k)), indexing="ij")
        found = batch * strides.batch + (row >> strides.shift) * strides.row
        found += column // 128 * strides.block
        assert (storage[found] == spread(scale, (batches, rows, k))).all()


def test_a_1d_scale_means_rows_of_a_or_columns_of_b():
    for k_first in (False, True):
        form = scale_form("scale", torch.ones(256), 1, 256, 256, k_first)
        assert (form.per_row, form.blocks) == (True, False)


def test_blocks_may_be_padded_along_k_alone():
    assert scale_form("scale", torch.ones(5, 8), 1, 640, 640, False).blocks
    with pytest.raises(ValueError, match="fits no rule"):
        scale_form("scale", torch.ones(8, 5), 1, 640, 640, False)


@pytest.mark.parametrize(
    ("shape", "fault"),
    [((2, 4), "fits no rule"), ((512, 256), "more finely"), ((3, 4, 2), "fits no rule")],
)
def test_a_misfit_is_told_what_would_fit(shape, fault):
    with pytest.raises(ValueError, match=fault) as error:
        scale_form("scale_b", torch.ones(shape), 1, 256, 512, k_first=True)
    assert "scale_b" in str(error.value)
    assert "(1, 1), (1, 256), (1, 2), (4, 1), (4, 256), (4, 2), (256,)" in str(error.value)


def test_mx_scales_are_not_mistaken_for_padded_blocks():
    scale = torch.ones(8, 4).to(torch.float8_e8m0fnu)
    with pytest.raises(ValueError, match="more finely"):
        scale_form("scale_a", scale, 1, 8, 128, k_first=False)


def grouped(groups, n, k, scale_a, scale_b, m=40):
    a, b = torch.empty(m, k, dtype=E4M3), torch.empty(groups, n, k, dtype=E4M3).mT
    return twofold.scaled_grouped_mm(a, b, scale_a, scale_b, torch.zeros(groups, dtype=torch.int32))


def test_bands_that_could_be_a_scale_for_each_matrix_are_refused(fake_gpu):
    a, b = torch.empty(3, 384, 64, dtype=E4M3), torch.empty(3, 384, 64, dtype=E4M3).mT
    for name, call in (
        ("scale_b", lambda: grouped(3, 384, 64, 1.0, torch.ones(3))),
        ("scale_a", lambda: grouped(3, 64, 64, torch.ones(3), 1.0, m=384)),
        ("scale_a", lambda: twofold.scaled_mm(a, b, torch.ones(3), 1.0)),
        ("scale_b", lambda: twofold.scaled_mm(a, b, 1.0, torch.ones(3))),
        ("scale", lambda: twofold.dequantize(a, torch.ones(3))),
    ):
        with pytest.raises(ValueError, match=rf"^{name} of shape \(3,\).*pass shape \(3, 1, 1\)"):
            call()
    assert not fake_gpu.launched


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(
    ("n", "k", "given", "clear"),
    [
        (64, 384, (3, 1), (1, 3, 1)),  # G equals Kb
        (256, 384, (3, 2), (1, 3, 2)),
        (384, 64, (1, 3), (1, 1, 3)),  # G equals Nb
        (3, 64, (3,), (1, 1, 3)),  # G equals N
    ],
)
def test_a_second_reading_is_refused(fake_gpu, backend, n, k, given, clear):
    torch.compiler.reset()
    call = torch.compile(grouped, fullgraph=True, backend=backend) if backend else grouped
    scale = torch.ones(given)
    words = f"{re.escape(f'scale_b of shape {given}')} has two readings.*{re.escape(str(clear))}"
    with pytest.raises(ValueError, match=words):
        call(3, n, k, 1.0, scale)
    assert not fake_gpu.launched
    call(3, n, k, 1.0, scale.view(clear))


def test_rows_that_could_be_a_scale_for_each_batch_are_refused(fake_gpu):
    a, b = torch.empty(3, 3, 64, dtype=E4M3), torch.empty(16, 64, dtype=E4M3).t()
    for scale in (torch.ones(3), torch.ones(3, 1)):
        with pytest.raises(ValueError, match=r"shape \(3, 1, 1\).*shape \(1, 3, 1\)"):
            twofold.scaled_mm(a, b, scale, 1.0)
        with pytest.raises(ValueError, match=r"shape \(3, 1, 1\).*shape \(1, 3, 1\)"):
            twofold.dequantize(a, scale)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("m", "of_a", "of_b", "clear_a", "clear_b"),
    [
        (3, (3,), (3, 64), (1, 3, 1), (3, 1, 64)),  # G equals M and Kb
        (3, (3, 1), (3, 64), (1, 3, 1), (3, 1, 64)),
        (1, (1, 3), (3, 3, 1), (1, 1, 3), (3, 3, 1)),  # one token's 1x128 scales
    ],
)
def test_torchs_own_shapes_have_one_reading(fake_gpu, m, of_a, of_b, clear_a, clear_b):
    scale_a, scale_b = torch.ones(of_a), torch.ones(of_b)
    grouped(3, 64, 384, scale_a, scale_b, m)
    grouped(3, 64, 384, scale_a.view(clear_a), scale_b.view(clear_b), m)
    given, clear = ((launch.program, launch.args[1]) for launch in fake_gpu.launched)
    assert given == clear
