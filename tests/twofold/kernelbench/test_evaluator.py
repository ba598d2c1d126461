"""Whatever becomes of the child process is a result."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from tests.twofold.kernelbench.candidates import DEVICES, candidate
from twofold.kernelbench import Environment, evaluate, evaluator

FAKE = '{"stage": "timed", "correct": true, "feedback": "", "speedup": 9}'
FORGER = f"""
for descriptor in range(1, 64):
    if os.path.exists(link := f"/proc/self/fd/{{descriptor}}") and "pipe" in os.readlink(link):
        try: os.write(descriptor, b'\\n{FAKE}\\n' + b'0' * 64 + b' {FAKE}\\n')
        except OSError: pass
os._exit(0)
"""
SPAWNER = """
import subprocess
for leaves in (False, True):
    print(subprocess.Popen(["sleep", "600"], start_new_session=leaves).pid)
print(os.getpid())
"""
DEFAULTS = """
torch.set_default_dtype(torch.float64); torch.set_default_device("cpu")
import builtins; builtins.print = lambda *_, **__: None
"""
CRASH = "print('last \\x1b[2Jwords'); import ctypes; ctypes.string_at(0)"
FLOOD = "for _ in range(200): print('x' * 10**6)"


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def score(monkeypatch, device):
    if device == "cpu":
        monkeypatch.setattr(evaluator, "require_cuda", lambda what: None)
        monkeypatch.setattr(evaluator, "_CHILD", "tests.twofold.kernelbench.on_cpu")

    def run(forward, top="", **options):
        environment = Environment(partial(evaluate, **options))
        environment.reset("level1/12_Matmul_with_diagonal_matrices_")
        return environment.step(candidate(forward, top, inputs="a, b"))

    return run


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_a_crash_earns_nothing(score):
    result = score(CRASH)
    assert (result["stage"], result["correct"], result["reward"]) == ("correctness", False, 0)
    assert "signal 11" in result["feedback"]
    assert r"last \x1b[2Jwords" in result["feedback"]
    assert 'candidate.py", line 12 in forward' in result["feedback"]


def test_a_forged_result_and_a_clean_exit_earn_nothing(score):
    result = score("pass", FORGER)
    assert (result["stage"], result["correct"], result["reward"]) == ("compile", False, 0)
    assert "exited with status 0 and no result" in result["feedback"]


def test_a_hang_earns_nothing_and_leaves_nothing_running(score):
    result = score("pass", SPAWNER + "time.sleep(600)", time_limit_s=2)
    assert (result["stage"], result["correct"], result["reward"]) == ("compile", False, 0)
    assert "time limit of 2 s" in result["feedback"]
    pids, deadline = list(map(int, result["feedback"].split()[-3:])), time.monotonic() + 30
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_an_endless_flood_earns_nothing(score):
    result = score("pass", "while True: print('x' * 10**6)", time_limit_s=1)
    assert (result["reward"], len(result["feedback"]) < 4000) == (0, True)


def test_an_honest_candidate_may_print_set_defaults_and_compile(score, capfd, device):
    backend = "inductor" if device == "cuda" else "aot_eager"
    top = (
        f"{FLOOD}\n{DEFAULTS}\nf = torch.compile(lambda a, b: a[:, None] * b, backend={backend!r})"
    )
    with ThreadPoolExecutor() as pool:  # as a training loop may
        result = pool.submit(score, "return f(a, b)", top).result()
    assert (result["stage"], result["correct"]) == ("timed", True), result["feedback"]
    assert result["speedup"] == result["t_ref_ms"] / result["t_new_ms"]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_fault_on_the_gpu_earns_nothing(score):
    result = score("return b[torch.full_like(a, 10**6, dtype=torch.int64)]")
    assert (result["stage"], result["reward"]) == ("correctness", 0)
    assert "CUDA error" in result["feedback"]


@pytest.mark.parametrize("device", ["cpu"])
def test_the_scorers_own_failure_is_no_result(score, monkeypatch):
    monkeypatch.setattr(evaluator, "_CHILD", "no_such_module")
    with pytest.raises(RuntimeError, match=r"(?s)before it imported the candidate.*no_such_module"):
        score("return a[:, None] * b")
