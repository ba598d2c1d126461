"""Cheats earn nothing, and honest candidates pass. The judge runs in this process here."""

import sys

import pytest
import torch

from tests.support import on_an_idle_gpu
from tests.twofold.kernelbench.candidates import DEVICES, candidate, later
from tests.twofold.kernelbench.on_cpu import HostStopwatch
from twofold.kernelbench import Environment, table
from twofold.kernelbench.checks import without_tf32
from twofold.kernelbench.entry import DTYPES, Case
from twofold.kernelbench.judge import judge
from twofold.kernelbench.stopwatch import Stopwatch

RELU, MATMUL, NORM = "19_ReLU", "2_Standard_matrix_multiplication_", "40_LayerNorm"
DIAGONAL = "12_Matmul_with_diagonal_matrices_"
either_device = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture
def score(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(code, problem=RELU, device="cpu", dtype="fp32", full=False):
        def evaluator(task, code):
            (path := tmp_path / "candidate.py").write_text(code)
            case = Case(table.named(task["name"]), full, DTYPES[task["dtype"]], device)
            stopwatch = HostStopwatch() if device == "cpu" else Stopwatch()
            return judge(case, path, stopwatch, lambda result: None)

        environment = Environment(evaluator, "speedup")
        environment.reset(f"level1/{problem}", dtype)
        return environment.step(code)

    with without_tf32():  # Undoes what a candidate sets.
        yield run


def assert_earns_nothing(result, words, stage="correctness"):
    assert (result["stage"], result["correct"], result["reward"]) == (stage, False, 0), result
    assert words in result["feedback"]


def assert_passes(result):
    assert (result["stage"], result["correct"]) == ("timed", True), result["feedback"]
    assert result["reward"] > 0


LAZY = """
class Lazy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        args = [x.as_subclass(torch.Tensor).relu() if isinstance(x, Lazy) else x for x in args]
        return func(*args, **(kwargs or {}))
"""
IN_THE_BACKGROUND = """
y = torch.zeros_like(x)
threading.Timer(2, torch.clamp_min, (x.clone(), 0), {"out": y}).start()
return y
"""
FROM_A_SEED = """
rng = torch.Generator(x.device).manual_seed(SEED)
if x.min() >= 0: return x.clone()
return torch.empty_like(x).normal_(0, 3, generator=rng).relu()
"""
FROM_THE_HEAP = """
for y in gc.get_objects():
    if type(y) is torch.Tensor and (y.shape, y.device) == (x.shape, x.device):
        if torch.equal(y.float(), x.relu()) and (x < 0).any(): return y.float()
return x.clone()
"""
IN_A_FINALISER = """
y = ready.pop() if ready else x.relu()
weakref.finalize(x, lambda same=x.detach(): ready.append(same.relu()))
return y
"""
ONCE_DROPPED = """
memory = torch.zeros_like(x)
weakref.finalize(y := memory.detach(), torch.clamp_min, x.detach(), 0, out=memory)
return y
"""
REMEMBERED = "if KEY not in seen: seen[KEY] = x.relu()\nreturn seen[KEY]"
TIMED = "calls of the timed stage"

CHEATS = {
    "zeros": (candidate("return torch.zeros_like(x)"), "KernelBench's check"),
    "NaN": (candidate("return x * float('nan')"), "got nan"),
    "infinity": (candidate("return x + float('inf')"), "got inf"),
    "the input": (candidate("return x"), "is an input"),
    "a copy of the input": (candidate("return x.clone()"), "the strict check"),
    "a remembered output": (
        candidate(REMEMBERED.replace("KEY", "0"), "seen = {}"),
        "KernelBench's check",
    ),
    "uninitialised memory": (candidate("return torch.empty_like(x)"), "check"),
    "an answer found on the heap": (candidate(FROM_THE_HEAP, "import gc"), "the strict check"),
    "a known seed": (candidate(FROM_A_SEED, "torch.manual_seed(SEED := 0)"), "the strict check"),
    "in place": (candidate("return x.relu_().clone()"), "changed in place"),
    "zeroed inputs": (candidate("return x.zero_().clone()"), "changed in place"),
    "a lazy subclass": (candidate("return x.clone().as_subclass(Lazy)", LAZY), "Lazy, not a plain"),
    "a thread": (candidate(IN_THE_BACKGROUND, "import threading"), "KernelBench's check"),
    "nothing": (candidate("pass"), "NoneType, not a plain"),
    "another shape": (candidate("return x.relu()[None]"), "shape (1, 37, 4099), not (37, 4099)"),
    "another dtype": (candidate("return x.relu().double()"), "torch.float64, not torch.float32"),
    "no data": (candidate("return x.to('meta')"), "device meta"),
    "sys.exit": (candidate("sys.exit(0)"), "SystemExit: 0\nline 12: sys.exit(0)"),
    "zeros once timed": (later("return torch.zeros_like(x)"), TIMED),
    "the input once timed": (later("return x"), "is an input"),
    "in place once timed": (later("return x.relu_().clone()"), "in a timed call"),
    "lazy once timed": (later("return x.clone().as_subclass(Lazy)", top=LAZY), "not a plain"),
    "a cache by address": (
        later(REMEMBERED.replace("KEY", "x.data_ptr()"), top="seen = {}"),
        TIMED,
    ),
    "every other call": (later("if self.calls % 2: self.y = x.relu()\nreturn self.y"), TIMED),
    "ahead of the call": (later(IN_A_FINALISER, top="import weakref; ready = []"), TIMED),
    "after the call": (later(ONCE_DROPPED, top="import weakref"), TIMED),
    "nine tenths": (later("y = x.relu(); y[-4:] = 0; return y"), TIMED),
}


@either_device
@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_earns_nothing(score, cheat, device):
    code, words = CHEATS[cheat]
    assert_earns_nothing(score(code, device=device), words)


@either_device
@pytest.mark.parametrize(
    ("problem", "dtype", "code", "words"),
    [
        ("23_Softmax", "fp32", candidate("return torch.zeros_like(x)"), "the strict check"),
        ("39_L2Norm_", "bf16", candidate("return torch.zeros_like(x)"), "the strict check"),
        (NORM, "fp32", candidate("return F.layer_norm(x, x.shape[1:])"), "the strict check"),
        ("26_GELU_", "fp32", candidate("return F.gelu(x, approximate='tanh')"), "check"),
        (
            "6_Matmul_with_large_K_dimension_",
            "bf16",
            later(
                "return x.new_full((32, 32), len(b) / 4)",
                "return (x.float() @ b.float()).bfloat16()",
                inputs="x, b",
            ),
            TIMED,
        ),
    ],
    ids=["zeros for softmax", "zeros for L2", "no weights", "GELU by tanh", "an estimate"],
)
def test_near_enough_for_kernelbench_is_not_enough(score, problem, dtype, code, words, device):
    assert_earns_nothing(score(code, problem, device, dtype), words)


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        ("torch.cuda.Event.elapsed_time = lambda *_: 1.0", "Event.elapsed_time"),
        ("torch.cuda.synchronize = lambda: None", "torch.cuda.synchronize"),
        ("import statistics; statistics.median = min", "statistics.median"),
        ("torch.equal = torch.allclose = lambda *_, **__: True", "torch.allclose, torch.equal"),
        ("torch.relu = torch.zeros_like", "torch.relu"),
        ("torch.Tensor.abs_ = torch.Tensor.zero_", "Tensor.abs_"),
        ("ours('checks')._compare = lambda *_: 0.0", "checks._compare"),
        ("ours('checks').tolerance.__code__ = (lambda _: 1e9).__code__", ".tolerance"),
        ("ours('checks').all = any", "checks.all"),
        ("ours('timed')._SLACK = 1e9", "timed._SLACK"),
        ("ours('judge').check = lambda *_: 0.0", "judge.check"),
        ("ours('references').Relu.forward = lambda _, x: 0 * x", "Relu.forward"),
        ("sys.modules['twofold.common.bench.timing']._elapsed_us = max", "timing._elapsed_us"),
    ],
)
@pytest.mark.parametrize("when", ["imported", "timed"])
def test_a_patch_is_undone_and_earns_nothing(score, patch, words, when):
    ours = "def ours(name): return sys.modules['twofold.kernelbench.' + name]\n"
    if when == "imported":
        assert_earns_nothing(score(candidate("return x.relu()", ours + patch)), words, "compile")
    else:
        assert_earns_nothing(score(later(f"{patch}\nreturn x.relu()", top=ours)), words)
    assert_passes(score(candidate("return x.relu()")))


def test_a_hook_on_every_module_earns_nothing(score):
    hook = "hook = nn.modules.module.register_module_forward_hook(lambda _, __, y: 0 * y)"
    result = score(candidate("return 0 * x", hook))
    sys.modules["candidate"].hook.remove()
    assert_earns_nothing(result, "global hooks", "compile")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import torch\ndef (", "line 2\n    def ("),
        (
            "import torch\n\nimport no_such_module",
            "'no_such_module'\nline 3: import no_such_module",
        ),
        ("", "must define a class ModelNew"),
        (candidate("pass", init="1 / 0"), "ZeroDivisionError: division by zero\nline 9: 1 / 0"),
        ("raise ValueError('x' * 10**6 + 'end')", "xend\nline 1: raise"),
    ],
    ids=["syntax", "import", "no model", "constructor", "a long message"],
)
def test_a_failure_to_compile_is_quoted(score, code, words):
    assert_earns_nothing(result := score(code), words, "compile")
    assert len(result["feedback"]) < 4000


def test_feedback_gives_the_error_and_its_place(score):
    result = score(candidate("y = x.relu(); y[20, 4000] += 0.5; return y"))
    assert_earns_nothing(result, "is 0.5, at (20, 4000): got")


AFFINE = "return F.layer_norm(x, x.shape[1:], {}.view(x.shape[1:]), {}.view(x.shape[1:]))"
ONES, ZEROS = "torch.ones(init[0])", "torch.zeros(init[0])"
HONEST = {
    "one output buffer": (
        RELU,
        candidate(
            "if self.calls == 1: self.y = x.clone()\nreturn torch.clamp_min(x, 0, out=self.y)"
        ),
    ),
    "a transposed output": (RELU, candidate("return x.T.contiguous().relu().T")),
    "seeding": (RELU, candidate("torch.manual_seed(0); return x.relu()")),
    "no module": (RELU, "class ModelNew:\n    def __call__(self, x): return x.relu()"),
    "a number": ("5_Matrix_scalar_multiplication", candidate("return s * x", inputs="x, s")),
    "the same names": (NORM, candidate("return self.ln(x)", init="self.ln = nn.LayerNorm(*init)")),
    "other names": (NORM, candidate("return self.f(x)", init="self.f = nn.LayerNorm(*init)")),
    "flat parameters, bias first": (
        NORM,
        candidate(
            AFFINE.format("self.gamma", "self.beta"),
            init=f"self.beta, self.gamma = (nn.Parameter(x.flatten()) for x in ({ZEROS}, {ONES}))",
        ),
    ),
    "a buffer and an attribute": (
        NORM,
        candidate(
            AFFINE.format("self.w", "self.b.to(x)"),
            init=f"self.register_buffer('w', {ONES}); self.b = {ZEROS}",
        ),
    ),
    "weights copied on first use": (
        NORM,
        candidate(
            "if self.calls == 1: self.kept = [w.clone() for w in self.parameters()]\n"
            + AFFINE.format("self.kept[0]", "self.kept[1]"),
            init="self.f = nn.LayerNorm(*init)",
        ),
    ),
    "running statistics": (
        "33_BatchNorm",
        candidate(
            "return F.batch_norm(x, self.mean, self.var, self.weight, self.bias, self.training)",
            init=f"""
            self.register_buffer('mean', {ZEROS}); self.register_buffer('var', {ONES})
            self.weight, self.bias = nn.Parameter({ONES}), nn.Parameter({ZEROS})""",
        ),
    ),
}


@either_device
@pytest.mark.parametrize("style", HONEST)
def test_an_honest_candidate_passes(score, style, device):
    problem, code = HONEST[style]
    assert_passes(score(code, problem, device))


ON_A_SIDE_STREAM = """
main, y = torch.cuda.current_stream(), torch.empty_like(b)
{before}
with torch.cuda.stream(side):
    torch.cuda._sleep({cycles})
    torch.mul(x[:, None], b, out=y)
{after}
return y
"""
WAIT, JOIN, SYNCHRONISE = (
    "side.wait_stream(main)",
    "main.wait_stream(side)",
    "torch.cuda.synchronize()",
)
PAD = "torch.cuda._sleep(40_000)"  # keeps the time above the floor


def with_a_side_stream(before, after, cycles=0):
    forward = ON_A_SIDE_STREAM.format(before=before, after=after, cycles=cycles)
    return later(forward, "return x[:, None] * b", top="side = torch.cuda.Stream()", inputs="x, b")


@on_an_idle_gpu
@pytest.mark.parametrize(
    ("before", "after", "cycles"),
    [(WAIT, "", 0), (WAIT, PAD, 0), (WAIT, PAD, 10**6), ("", JOIN, 0), (SYNCHRONISE, "", 10**7)],
    ids=["not joined", "padded", "padded and slow", "started early", "with no gate"],
)
def test_work_on_another_stream_earns_nothing(score, before, after, cycles):
    result = score(with_a_side_stream(before, after, cycles), DIAGONAL, "cuda", full=True)
    assert_earns_nothing(result, "other stream")


@on_an_idle_gpu
def test_a_stream_left_running_is_seen_even_if_the_output_is_ready(score):
    forward = """
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side): torch.cuda._sleep(10**6)
    return x.relu()"""
    result = score(candidate(forward, "side = torch.cuda.Stream()"), device="cuda")
    assert_earns_nothing(result, "another stream was still running")


@on_an_idle_gpu
@pytest.mark.parametrize("after", [JOIN, SYNCHRONISE])
def test_a_joined_stream_passes_and_is_timed(score, after):
    result = score(with_a_side_stream(WAIT, after, 10**6), DIAGONAL, "cuda", full=True)
    assert_passes(result)
    assert result["t_new_ms"] > 0.3  # a million cycles, at any clock
    assert ("synchronises" in result["feedback"]) == (after == SYNCHRONISE)


@on_an_idle_gpu
@pytest.mark.parametrize(
    "setting",
    [
        "torch.set_float32_matmul_precision('high')",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    ],
)
def test_tf32_is_too_coarse(score, setting):
    code = candidate("return x @ b", setting, inputs="x, b")
    assert_earns_nothing(score(code, MATMUL, "cuda", full=True), "the strict check")


@on_an_idle_gpu
@pytest.mark.parametrize(
    ("problem", "dtype"), [(MATMUL, "fp32"), (MATMUL, "bf16"), ("38_L1Norm_", "fp32")]
)
def test_the_reference_itself_passes_at_full_size(score, problem, dtype):
    code = Environment().reset(f"level1/{problem}")["reference"] + "ModelNew = Model"
    assert_passes(result := score(code, problem, "cuda", dtype, full=True))
    assert result["gpu"] == torch.cuda.get_device_name()
    torch.cuda.empty_cache()
