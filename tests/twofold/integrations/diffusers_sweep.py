"""Converts, fuses, saves and reloads each transformer class of diffusers, and checks it.

Small sizes and inputs for a class are taken from the tests in a checkout of diffusers. A class that
has none there is converted and fused on "meta" at its default sizes, and is not run. The kernels
are emulated, so this needs no GPU:

    python -m tests.twofold.integrations.diffusers_sweep RESULTS.json CHECKOUT [CLASS ...]
"""

import ast
import collections
import contextlib
import copy
import json
import sys
import tempfile
import warnings
from pathlib import Path

import diffusers.models.transformers
import torch
from diffusers.utils.torch_utils import randn_tensor
from torch.utils._pytree import tree_leaves

import twofold
from tests.emulation import emulated_kernels
from twofold.common.dtypes import FLOATS, FP8
from twofold.common.reference import relative_error
from twofold.nn.fusion.blocks import programs

CLASSES = {
    name: kind
    for name, kind in vars(diffusers.models.transformers).items()
    if isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)
}


def cases_in(checkout):
    """Each class's config and inputs. The test modules are run without their own framework."""
    cases, base = {}, type("Config", (), {"torch_dtype": torch.float32})
    for path in sorted(Path(checkout, "tests/models/transformers").glob("test_*.py")):
        scope = {"torch_device": "cpu", "BaseModelTesterConfig": base, "randn_tensor": randn_tensor}
        for statement in ast.parse(path.read_text()).body:
            with contextlib.suppress(Exception):
                exec(compile(ast.Module([statement], []), path, "exec"), scope)
        for kind in (x for x in scope.values() if hasattr(x, "get_dummy_inputs")):
            with contextlib.suppress(AttributeError):  # Some hold only inputs, for a large model.
                case = kind()
                found = case.get_init_dict(), case.get_dummy_inputs()
                cases.setdefault(case.model_class.__name__, found)
    return cases


def _run(model, inputs):
    torch.manual_seed(0)
    leaves = tree_leaves(model(**copy.deepcopy(inputs)))
    return torch.cat([x.flatten().double() for x in leaves if isinstance(x, torch.Tensor)])


def _built(kind, case):
    """The model and its float result, or a model on "meta" and None."""
    torch.manual_seed(0)
    with contextlib.suppress(Exception):  # The checkout may be of another release.
        model = kind(**case[0]).eval()
        for x in model.parameters():  # Many gates and projections start at zero.
            x.normal_(std=0.1) if not x.any() else None
        if (exact := _run(model, case[1])).isfinite().all():
            return model, exact
    with torch.device("meta"):
        return kind().eval(), None


@torch.no_grad()
def check(kind, case):
    """A status, which is "ok", "not run", "not built", "crashes" or "wrong", and details."""
    try:
        model, exact = _built(kind, case)
    except Exception as error:
        return {"status": "not built", "why": repr(error)[:200]}
    found, faults = {"status": "not run" if exact is None else "ok"}, []
    programs._logged.clear()
    try:
        converted = twofold.convert(model).converted
        faults += [f"its dtype is {model.dtype}"] * (model.dtype not in FLOATS)
        sizes = [(x.numel(), x.dtype in FP8) for x in model.parameters()]
        found["in_fp8"] = round(sum(n * fp8 for n, fp8 in sizes) / sum(n for n, _ in sizes), 2)
        if exact is not None:
            found["error"] = relative_error(plain := _run(model, case[1]), exact)
            faults += ["convert changes the result"] * (not found["error"] < 0.1)
        if converted:
            fused, skipped = twofold.fuse(model)
            found["fused"] = sorted({type(model.get_submodule(x)).__name__ for x in fused})
            found["skipped"] = {
                type(model.get_submodule(x)).__name__: y for x, y in skipped.items()
            }
        if converted and exact is not None:
            found["fused_error"] = relative_error(_run(model, case[1]), plain)
            faults += ["fuse changes the result"] * (not found["fused_error"] < found["error"] / 2)
            found["unfused"] = sorted(programs._logged)
            with tempfile.TemporaryDirectory() as folder:
                model.save_pretrained(folder)
                again = _run(twofold.from_pretrained(folder), case[1])
            faults += ["it does not come back from a folder"] * (not torch.equal(again, plain))
    except Exception as error:
        return found | {"status": "crashes", "why": repr(error)[:300]}
    return found | ({"status": "wrong", "why": "; ".join(faults)} if faults else {})


def main(path, checkout, *names):
    cases = cases_in(checkout)
    results = json.loads(Path(path).read_text()) if Path(path).exists() else {}
    with warnings.catch_warnings(action="ignore"), emulated_kernels():
        for name in names or [name for name in CLASSES if name not in results]:
            results[name] = check(CLASSES[name], cases.get(name))
            Path(path).write_text(json.dumps(results, indent=1))
    print(collections.Counter(result["status"] for result in results.values()))


if __name__ == "__main__":
    main(*sys.argv[1:])
