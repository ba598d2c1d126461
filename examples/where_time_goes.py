"""Where the GEMM's time goes on one shape, by the roofline and by clock stamps."""

import argparse
from functools import partial

import torch

from twofold import measure
from twofold.common.device import card_of
from twofold.common.gemm.case import Case
from twofold.common.gemm.problem import Variant
from twofold.common.gemm.random_inputs import gaussian
from twofold.common.harness import integers
from twofold.hopper.kernel.dense_gemm import heuristic
from twofold.hopper.kernel.gemm.driver import PHASES
from twofold.hopper.kernel.gemm.launch import bind


def investigate(m: int, n: int, k: int) -> None:
    device = torch.cuda.current_device()
    case = Case.of_variant(m, n, k, 1, Variant())
    problem, (operands, _) = case.problem, case.tensors(gaussian)
    plan = heuristic.choose(problem, card_of(device))
    print(f"{m}x{n}x{k} on an {torch.cuda.get_device_name()}: {plan}")

    launch, nbytes = partial(bind(problem, plan, device), operands), (m + n) * k + 2 * m * n
    report = measure.bench(launch, flops=problem.flops, bytes=nbytes, dtype="fp8")
    print(f"one launch: {1000 * report['median_ms']:.1f} us at {report['clock_ghz']:.2f} GHz")
    if floor := report["roofline"]:
        print(f"the floor:  {1000 * floor['t_min_ms']:.1f} us, {floor['bound']}-bound")

    stamps = measure.alloc_stamps(len(PHASES) + 1, blocks=2**16)
    stamped = measure.bench(partial(bind(problem, plan, device, stamps=stamps), operands))
    found = measure.read_stamps(stamps, PHASES, stamped["clock_ghz"])
    print(f"with stamps: {1000 * stamped['median_ms']:.1f} us, {found['blocks_reporting']} CTAs")
    for phase in found["phases"]:
        print(
            "  {phase:<24}{us:8.2f} us{ticks:9.0f} cycles ({ticks_min} to {ticks_max})".format(
                **phase
            )
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnk", type=integers, default=(2048, 2048, 2048))
    investigate(*parser.parse_args().mnk)
