import pytest
import torch
from torch.autograd import forward_ad

import twofold
from tests.twofold.nn.toys import mixture


def with_tangent(function, x):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("convert", [twofold.convert, twofold.convert_for_training])
@pytest.mark.parametrize("name", ["first", "experts"])
@pytest.mark.parametrize(
    ("transform", "words"),
    [
        (lambda f, x: torch.vmap(f)(x[None]), "torch.func's transforms"),
        (lambda f, x: torch.func.jvp(f, (x,), (x,)), "torch.func's transforms"),
        (with_tangent, "no forward-mode derivative"),
    ],
)
def test_a_transform_is_refused_by_name(place, convert, name, transform, words):
    model, x = (each.to(place) for each in mixture())
    convert(model)
    ids = torch.arange(12, device=place).view(6, 2) % 4
    others = (ids, torch.ones_like(x[:, :2])) if name == "experts" else ()
    with pytest.raises(RuntimeError, match=words):
        transform(lambda x: model.get_submodule(name)(x, *others), x)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@torch.no_grad()
def test_jit_trace_follows_new_inputs_or_is_refused(place):
    model, x = (each.to(place) for each in mixture())
    twofold.convert_for_training(model)
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(model, x)
    twofold.convert(model)
    assert torch.equal(torch.jit.trace(model, x)(2 * x), model(2 * x))
