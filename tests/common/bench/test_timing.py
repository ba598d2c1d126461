import random

from twofold.common.bench import timing


def test_each_round_shuffles_the_contenders(monkeypatch):
    ran, state = [], random.getstate()

    class Graph:
        def __init__(self, calls):
            self.name = calls

        def time(self, window_ms):
            ran.append(self.name)
            return float(ord(self.name))

    monkeypatch.setattr(timing, "_Graph", Graph)
    times = timing.sustained({name: name for name in "abc"}, rounds=200)
    rounds = {"".join(ran[i : i + 3]) for i in range(3, len(ran), 3)}
    assert rounds == {"abc", "acb", "bac", "bca", "cab", "cba"}
    assert times == {name: ord(name) for name in "abc"}
    assert random.getstate() == state
