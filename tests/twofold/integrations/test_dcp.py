import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import twofold
from tests.support import same_bits
from tests.twofold.nn.toys import mixture


def flat(model, folder):
    dcp.load(state := model.state_dict(), checkpoint_id=folder)
    model.load_state_dict(state)


def in_place(model, folder):
    dcp.load(model.state_dict(), checkpoint_id=folder)


def stateful(model, folder):
    dcp.load({"model": model}, checkpoint_id=folder)


def nested(model, folder):
    dcp.load(state := {"model": get_model_state_dict(model)}, checkpoint_id=folder)
    set_model_state_dict(model, state["model"])


@pytest.mark.parametrize("load", [flat, in_place, stateful, nested])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@torch.no_grad()
def test_a_fresh_model_gets_the_saved_scales(place, tmp_path, load, static):
    (saved, x), (fresh, _) = ([each.to(place) for each in mixture()] for _ in range(2))
    twofold.convert(saved, calibrate=[x / 2] if static else None)
    twofold.convert(fresh)
    state = saved.state_dict()
    dcp.save(state if load in (flat, in_place) else {"model": state}, checkpoint_id=tmp_path)
    load(fresh, tmp_path)
    assert fresh.state_dict().keys() == state.keys()
    assert same_bits(fresh(x), saved(x))
