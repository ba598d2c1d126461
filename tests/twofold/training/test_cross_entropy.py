import math

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from tests.support import CUDA, on_the_gpu_if_wide, same_bits
from twofold import linear_cross_entropy
from twofold.common.reference import relative_error
from twofold.training import cross_entropy


def head(device, tokens=150, entries=1001, k=272, spread=1.0, dtype=torch.bfloat16):
    """Half of the targets are drawn from the softmax, as a trained model's would be."""
    rng = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, k, generator=rng) for rows in (tokens, entries))
    weight *= spread / math.sqrt(k)
    target = torch.multinomial((x @ weight.T).softmax(1), 1, generator=rng)[:, 0]
    target[::2] = torch.randint(entries, target[::2].shape, generator=rng)
    target[3::7] = -100
    return x.to(device, dtype), weight.to(device, dtype), target.to(device)


def exact(x, weight, target, softcap=None, **options):
    logits = x.double() @ weight.double().T
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    return functional.cross_entropy(logits, target, **options)


def results(function, x, weight, target, dloss=None, **options):
    leaves = [each.detach().requires_grad_() for each in (x, weight)]
    loss = function(*leaves, target, **options)
    dloss = torch.ones_like(loss) if dloss is None else dloss.to(loss)
    return loss.detach(), *torch.autograd.grad(loss, leaves, dloss)


def assert_close(x, weight, target, dloss=None, bounds=(0.02, 0.06, 0.06), **options):
    options.setdefault("reduction", "none")
    ours = results(linear_cross_entropy, x, weight, target, dloss, **options)
    expected = results(exact, x.double(), weight.double(), target, dloss, **options)
    errors = list(map(relative_error, ours, expected))
    assert all(error < bound for error, bound in zip(errors, bounds, strict=True)), errors
    return ours, expected


@pytest.fixture
def small_chunks(monkeypatch):
    """Of 256 entries, of which two are kept."""
    monkeypatch.setattr(cross_entropy, "CHUNK_BYTES", 256 * 272)
    monkeypatch.setattr(cross_entropy, "KEPT_CHUNKS", 2)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("spread", "softcap"), [(1, None), (8, None), (8, 6.0)])
def test_it_is_the_cross_entropy_of_the_product(place, small_chunks, spread, softcap, reduction):
    x, weight, target = head(place, spread=spread)
    dloss = torch.linspace(-1, 2, 150) if reduction == "none" else None
    (loss, dx, _), _ = assert_close(x, weight, target, dloss, reduction=reduction, softcap=softcap)
    assert not dx[target == -100].any()
    assert reduction != "none" or not loss[target == -100].any()


@pytest.mark.parametrize(
    ("tokens", "entries", "k", "dtype"),
    [(1, 2, 272, torch.bfloat16), (129, 129, 100, torch.float32), (40, 640, 256, torch.float16)],
)
@on_the_gpu_if_wide
def test_any_size_and_type(place, tokens, entries, k, dtype):
    assert_close(*head(place, tokens, entries, k, dtype=dtype))


def test_a_trained_heads_large_shared_part_costs_no_accuracy(place):
    x, weight, target = head(place, spread=3, dtype=torch.float32)
    x[:, 0] += 40
    weight[:, 0] += 2.5
    weight[:, 0] -= 0.9 * (weight[:, 0] - 2.5)
    assert_close(x, weight, target)


def test_the_rows_of_tokens_that_never_occur_cost_no_accuracy(place):
    x, weight, target = head(place, spread=3, dtype=torch.float32)
    x += 0.25
    weight[200:] -= 3
    assert_close(x, weight, target.where(target < 0, target % 200))


def test_a_confident_token_keeps_its_small_loss_and_gradient(place):
    x, weight, target = head(place, dtype=torch.float32)
    target = target.clamp(min=0)
    x += 30 * weight[target]
    _, (loss, *_) = assert_close(x, weight, target, bounds=(0.08, 0.08, 0.08))
    assert loss.median() < 1e-6


def test_the_tail_survives_the_cast(place):
    x, weight, target = head(place, entries=1024, dtype=torch.float32)
    x[:, 0], weight[:, 0], weight[896:, 0] = 8, 0, -3  # e^-24 of the rest
    (_, _, ours), (_, _, dw) = assert_close(x, weight, target.clamp(max=895))
    assert relative_error(ours[896:], dw[896:]) < 0.7 > 1e7 * dw[896:].abs().max()


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_a_gradient_of_any_size_survives_the_cast(place, size):
    assert_close(*head(place), torch.full((150,), size))


def test_chunks_that_are_computed_again_give_the_same_bits(place, small_chunks, monkeypatch):
    first = results(linear_cross_entropy, *head(place, spread=5))
    monkeypatch.setattr(cross_entropy, "KEPT_CHUNKS", 9)
    assert all(map(same_bits, first, results(linear_cross_entropy, *head(place, spread=5))))


def test_what_is_kept_has_a_bound_and_no_logits(place, small_chunks):
    x, weight, target = head(place)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        linear_cross_entropy(x.requires_grad_(), weight, target)
    wide = [t for t in saved if t.dim() == 2 and len(t) == 150 and 8 < t.shape[1] != 272]
    assert [(t.shape[1], t.element_size()) for t in wide] == [(256, 1)] * 2


def test_an_ignored_token_reaches_nothing(place):
    x, weight, target = head(place)
    clean = results(linear_cross_entropy, x, weight, target)
    x[target == -100] = math.nan
    assert all(map(same_bits, clean, results(linear_cross_entropy, x, weight, target)))
    loss, dx, dw = results(linear_cross_entropy, x, weight, torch.full_like(target, -100))
    assert loss.isnan() and not dx.any() and not dw.any()  # as in torch


def test_a_target_out_of_range_gives_nan(place):
    x, weight, target = head(place)
    target[:3] = torch.tensor([1001, -1, 2**40])
    loss, dx, dw = results(linear_cross_entropy, x, weight, target, reduction="none")
    for each in (loss, dx):
        assert each[:3].isnan().all() and each[3:].isfinite().all()
    assert dw.isnan().any()


@on_the_gpu_if_wide
def test_leading_dimensions_no_tokens_and_one_entry(place):
    x, weight, target = head(place)
    flat = linear_cross_entropy(x, weight, target, reduction="none")
    found = linear_cross_entropy(x.view(3, 50, -1), weight, target.view(3, 50), reduction="none")
    assert same_bits(found, flat.view(3, 50))
    for rows, entries in ((0, 1001), (150, 1)):
        given = x[:rows], weight[:entries], target[:rows] * 0
        assert not any(t.any() for t in results(linear_cross_entropy, *given, reduction="sum"))


def test_a_frozen_weight_costs_no_gemm_and_a_tied_one_adds(place):
    x, weight, target = head(place)
    for trains, gemms in ((False, 2), (True, 3)):
        with FlopCounterMode(display=False) as counter:
            linear_cross_entropy(
                x.requires_grad_(), weight.requires_grad_(trains), target
            ).backward()
        assert counter.get_total_flops() == gemms * 2 * x.numel() * len(weight)

    def tied(function):
        return lambda x, w, t: function(x + functional.embedding(t.roll(1) % 50, w), w, t)

    ours, expected = (results(tied(f), x, weight, target)[2] for f in (linear_cross_entropy, exact))
    assert relative_error(ours, expected.double()) < 0.06


@pytest.mark.parametrize("softcap", [None, 6.0])
@on_the_gpu_if_wide
def test_it_compiles_as_one_graph(place, small_chunks, softcap):
    torch.compiler.reset()
    backend = "aot_eager" if place == "cpu" else "inductor"
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, backend=backend)
    given = head(place, entries=700)
    found = (results(f, *given, softcap=softcap) for f in (compiled, linear_cross_entropy))
    assert all(relative_error(a, b.double()) < 0.01 for a, b in zip(*found, strict=True))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"x": torch.ones(4, 9)}, ValueError, r"x must be \(..., K\)"),
        ({"weight": torch.ones(0, 8)}, ValueError, "above 0"),
        ({"weight": torch.ones(5, 8).to(torch.float8_e4m3fn)}, TypeError, "weight"),
        ({"target": torch.ones(4)}, TypeError, "target"),
        ({"target": torch.ones(4, dtype=torch.long, device="meta")}, ValueError, "is on meta"),
        ({"reduction": "max"}, ValueError, "reduction must be"),
        ({"softcap": 0}, ValueError, "softcap must be above 0"),
        ({"ignore_index": None}, TypeError, "ignore_index"),
    ],
)
def test_bad_arguments(change, error, words):
    given = {"x": torch.ones(4, 8), "weight": torch.ones(5, 8), "target": torch.arange(4)}
    with pytest.raises(error, match=words):
        linear_cross_entropy(**given | change)


@pytest.mark.L1
@pytest.mark.wide
def test_a_large_head_and_a_cuda_graph():
    x, weight, target = head(CUDA, 2000, 50257, 768, spread=3)
    eager, _ = assert_close(x, weight, target)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = results(linear_cross_entropy, x, weight, target, reduction="none")
    graph.replay()
    assert all(map(same_bits, eager[:2], captured))
