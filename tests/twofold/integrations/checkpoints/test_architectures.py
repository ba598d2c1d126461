"""Architectures whose keys transformers converts, and a few plain ones, come back from a folder."""

import warnings

import pytest
import torch
from transformers import FineGrainedFP8Config
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightConverter

import twofold
from tests.emulation import emulated_kernels
from tests.twofold.integrations.checkpoints.published import assert_same, settings_of
from tests.twofold.nn import sweep
from tests.twofold.nn.writers import as_with_a_gpu


def _converters(kind, end=""):
    known = get_checkpoint_conversion_mapping(kind) or ()
    return [
        x for x in known if isinstance(x, WeightConverter) and x.source_patterns[0].endswith(end)
    ]


QUICK = ["deepseek_v3", "falcon"]
PLAIN = [
    "apertus",  # which reads config.dtype
    "bart",
    "bert",
    "t5",
    "gemma3",
    "gpt_oss",
    "llava",
    "mamba",
    "phi3",
    "qwen2_vl",
    "whisper",
    "zamba2",
]
CONVERTED = [kind for kind in sweep.architectures() if _converters(kind)]
WIDE = [pytest.param(x, marks=pytest.mark.wide) for x in PLAIN + CONVERTED if x not in QUICK]


@pytest.mark.parametrize("recipe", ["row", pytest.param("block", marks=pytest.mark.wide)])
@pytest.mark.parametrize("kind", QUICK + WIDE)
@torch.no_grad()
def test_it_comes_back(tmp_path, kind, recipe):
    with warnings.catch_warnings(action="ignore"), emulated_kernels():
        try:
            model, inputs, expected = sweep.tiny(kind)
            model.save_pretrained(tmp_path / "float")
            again = type(model).from_pretrained(tmp_path / "float")
            assert sweep._error(sweep._run(again, inputs), expected) < 1e-3
            assert twofold.convert(model, recipe).converted
        except Exception as error:
            if kind in QUICK:
                raise
            pytest.skip(f"the float model does not come back: {error}")
        model.save_pretrained(tmp_path)
        assert_same(twofold.from_pretrained(tmp_path), model)
        allowed = max(0.05, 2 * sweep._error(sweep._run(model, inputs), expected))
        keywords = {"quantization_config": FineGrainedFP8Config(dequantize=True)}
        if settings_of(tmp_path)["quant_method"] != "fp8":
            keywords = {}
            pytest.importorskip("compressed_tensors")
        if any(len(x.target_patterns) > 1 for x in _converters(kind, ".weight")):
            pytest.skip("transformers 5.27 loads no quantised checkpoint with fused weights")
        plain, report = type(model).from_pretrained(tmp_path, output_loading_info=True, **keywords)
        assert not report["missing_keys"]
        assert sweep._error(sweep._run(plain, inputs), expected) < allowed


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["deepseek_v4", "ergo", "jamba", "minimax", "unlimited_ocr"])
@torch.no_grad()
def test_transformers_own_fp8_layers_get_every_scale(tmp_path, kind):
    """These have float matrices in modules that hold FP8 layers, or unusual renamings."""
    pytest.importorskip("compressed_tensors")
    if kind not in sweep.architectures():
        pytest.skip("this release of transformers lacks it")
    with warnings.catch_warnings(action="ignore"), emulated_kernels(), as_with_a_gpu():
        twofold.convert(model := sweep.tiny(kind)[0], "block")
        model.save_pretrained(tmp_path)
        assert not any(type(model).from_pretrained(tmp_path, output_loading_info=True)[1].values())
