"""`set_attention_backend("twofold")`."""

import contextlib
import functools
from datetime import timedelta
from unittest import mock

import pytest
import torch
from torch import distributed as dist

import twofold
from tests.emulation import emulated_kernels
from tests.support import same_bits
from twofold.common.device import CARDS
from twofold.common.reference import relative_error
from twofold.integrations import attention_fallback
from twofold.precompile import model_programs

diffusers = pytest.importorskip("diffusers")
from diffusers.models.attention_dispatch import dispatch_attention_fn  # noqa: E402

import twofold.integrations.diffusers as integration  # noqa: E402
from tests.twofold.integrations.diffusion_models import MODELS, tiny  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.L1)]


@contextlib.contextmanager
def running_on(device):
    """Gives a spy on `twofold.attention`, which takes calls of 12 tokens or more."""
    with contextlib.ExitStack() as stack, torch.no_grad():
        if device == "cpu":
            stack.enter_context(emulated_kernels())
            stack.enter_context(mock.patch.object(attention_fallback, "_on_hopper", lambda _: True))
        stack.enter_context(mock.patch.object(integration, "MIN_TOKENS", 12))
        stack.enter_context(mock.patch.object(attention_fallback, "_logged", set()))
        yield stack.enter_context(mock.patch.object(twofold, "attention", wraps=twofold.attention))


@pytest.fixture
def spy():
    with running_on("cpu") as spy:
        yield spy


def qkv(device="cpu", tokens=16, size=64, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return torch.randn(2, tokens, 3, 4, size).to(device, dtype).unbind(2)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("device", DEVICES)
def test_a_step_matches_torchs(device, name, caplog):
    model, inputs = tiny(name, device=device, head_dim=64)
    with running_on(device) as spy:
        expected = model(**inputs).sample
        model.set_attention_backend("twofold")
        assert relative_error(model(**inputs).sample, expected.double()) < 0.02
    masked = [call.kwargs["key_mask"] is not None for call in spy.call_args_list]
    assert masked == [name in ("qwen-image", "hunyuan-video")] * 2
    assert caplog.text.count("uses torch's attention") == (name == "wan")  # for cross-attention


@pytest.mark.parametrize("device", DEVICES)
def test_padded_keys_are_unseen_and_nothing_is_copied(device):
    (q, k, v), mask = qkv(device, 200), torch.rand(2, 200, device=device) < 0.5
    exact = dispatch_attention_fn(q.double(), k.double(), v.double(), mask)
    k[~mask], v[~mask] = torch.nan, torch.nan
    with running_on(device) as spy:
        found = dispatch_attention_fn(q, k, v, mask, backend="twofold")
    assert relative_error(found, exact) < 0.06 and found.is_contiguous()
    assert [x.data_ptr() for x in spy.call_args.args] == [x.data_ptr() for x in (q, k, v)]


@pytest.mark.parametrize(
    ("tensors", "options", "words"),
    [
        ({"tokens": 8}, {}, "under 12 tokens"),
        ({"size": 48}, {}, "head sizes"),
        ({"dtype": torch.float32}, {}, "not all bfloat16"),
        ({}, {"attn_mask": torch.ones(16, 16, dtype=torch.bool).tril()}, "masks other than"),
        ({}, {"attn_mask": torch.randn(2, 1, 1, 16).bfloat16()}, "masks other than"),
        ({}, {"dropout_p": 1.0}, "dropout"),
    ],
)
def test_other_calls_go_to_torch_with_one_line(spy, caplog, tensors, options, words):
    expected = dispatch_attention_fn(*qkv(**tensors), **options)
    for _ in range(2):
        assert same_bits(
            dispatch_attention_fn(*qkv(**tensors), **options, backend="twofold"), expected
        )
    assert not spy.called and caplog.text.count(words) == 1


def test_gradients_go_to_torch_and_cannot_have_a_log_sum_exp(spy):
    q, k, v = (x.clone().requires_grad_() for x in qkv())
    with torch.enable_grad(), diffusers.attention_backend("twofold"):
        dispatch_attention_fn(q, k, v).sum().backward()
        with pytest.raises(ValueError, match=r"no log-sum-exp.*need gradients"):
            dispatch_attention_fn(q, k, v, attention_kwargs={"return_lse": True})
    assert k.grad.any() and not spy.called


def test_it_breaks_no_graph(spy, monkeypatch):
    monkeypatch.setattr(twofold, "attention", spy._mock_wraps)
    graphs, mask = [], torch.rand(2, 1, 1, 16) < 0.5
    backend = diffusers.AttentionBackendName("twofold")

    def both(q, k, v):
        y = dispatch_attention_fn(q, k, v, mask, backend=backend)
        return dispatch_attention_fn(y, k[:, :4], v[:, :4], backend=backend)

    compiled = torch.compile(both, fullgraph=True, backend=lambda x, _: graphs.append(x.code) or x)
    assert same_bits(compiled(*qkv()), both(*qkv()))
    assert graphs[0].count("torch.ops.twofold.attention") == 1


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("wan", "block"),
        *(pytest.param(name, "row", marks=pytest.mark.wide) for name in MODELS),
    ],
)
def test_warm_up_lists_all_that_a_step_launches(fake_gpu, monkeypatch, name, recipe):
    monkeypatch.setattr("twofold.nn.weights._on_gpu", lambda weight: weight)
    monkeypatch.setattr(attention_fallback, "_on_hopper", lambda x: not x.is_meta)
    monkeypatch.setattr(integration, "MIN_TOKENS", 12)
    model, inputs = tiny(name, head_dim=64)
    twofold.convert(model, recipe)
    twofold.fuse(model)
    model.set_attention_backend("twofold")
    listed = model_programs(model, CARDS["H100"], model.dtype)
    fake_gpu.launched.clear()
    with torch.no_grad():
        model(**inputs)
    launched = {x.program for x in fake_gpu.launched}
    assert len(launched) >= 7 and not launched - set(listed)


def _through_the_host(operator, x, *args):
    return torch.ops._c10d_functional.wait_tensor(operator(x.cpu(), *args)).to(x.device)


def _rank(rank, store, device):
    """Qwen-Image, whose text is padded, in a ring and with Ulysses."""
    timeout = timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    torch.accelerator.device_count = lambda: 1
    # Two ranks on one card need gloo, which crashes if these are given a GPU's tensors.
    library = torch.library.Library("_c10d_functional", "IMPL")
    for name in ("all_gather_into_tensor", "all_to_all_single"):
        operator = getattr(torch.ops._c10d_functional, name)
        library.impl(name, functools.partial(_through_the_host, operator), "CUDA")
    for degrees in ((2, 1), (1, 2)):
        with running_on(device) as spy:
            model, inputs = tiny("qwen-image", device=device, head_dim=64)
            inputs["encoder_hidden_states"][~inputs["encoder_hidden_states_mask"]] *= 10
            blocks = model.transformer_blocks
            for block in blocks:  # so that attention decides the result
                block.attn.to_out[0].weight *= 30
            twofold.convert(model)
            twofold.fuse(model)
            exact = model(**inputs).sample.double()
            model.set_attention_backend("twofold")
            mesh = dist.init_device_mesh(device, degrees, mesh_dim_names=("ring", "ulysses"))
            config = diffusers.ContextParallelConfig(*degrees, mesh=mesh)
            model.enable_parallelism(config=config)
            error = relative_error(model(**inputs).sample, exact)
            assert error < 0.04, error
            assert spy.call_count == degrees[0] * len(blocks)

            # One rank's keys are all padding.
            (q, k, v), mask = qkv(device), (torch.arange(16, device=device) >= 8).expand(2, 16)
            exact = dispatch_attention_fn(q.double(), k.double(), v.double(), mask)
            *share, exact = (x.chunk(2, 1)[rank] for x in (q, k, v, mask, exact))
            found = dispatch_attention_fn(
                *share, backend="twofold", parallel_config=model._parallel_config
            )
            assert relative_error(found, exact) < 0.06
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.L1, pytest.mark.wide])]
)
def test_ring_and_ulysses_on_two_ranks(tmp_path, device):
    torch.multiprocessing.spawn(_rank, (tmp_path / "store", device), nprocs=2)
