"""A model of a training step on many cores, for machines that have few.

One thread runs the plans made for T threads, and times each task. The times are dealt to T imagined threads as the real
scheduler would deal them. So this shows whether there are enough even tasks, and what cutting them finer costs. It
assumes that memory and shared caches keep up, which on a real machine they will not.
"""

import argparse
import json
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from contest import Workload, make_step
from networks import HEADLINE, OTHERS

from torch_mkldnn_ext._native import ops


class Timing(NamedTuple):
    step: float
    threads: list[int]  # of each parallel region
    tasks: list[list[float]]  # and the seconds that its tasks took


def timed(step: Callable[[], None], threads: int) -> Timing:
    ops.model_threads(threads)
    start = time.perf_counter()
    step()
    return Timing(time.perf_counter() - start, *ops.model_threads(0))


def makespan(timings: list[Timing]) -> float:
    """Each task counts with its best time, since one interrupted task would hold up all imagined threads."""
    regions = zip(timings[0].threads, *(timing.tasks for timing in timings), strict=True)
    return sum(ops.makespan(threads, list(map(min, zip(*tasks, strict=True)))) for threads, *tasks in regions)


def model(name: str, counts: list[int], rounds: int) -> dict[str, float]:
    """The speed-up of the parallel regions at each count, and the share of a one-thread step outside them."""
    # Plans depend on the share of zeros, so the weights have to stay as they are.
    step = make_step(Workload(f"networks:{name}", (HEADLINE | OTHERS)[name], learning_rate=0), "ours")
    runs = [{threads: timed(step, threads) for threads in (1, *counts)} for _ in range(1 + rounds)][1:]
    spans = {threads: makespan([run[threads] for run in runs]) for threads in (1, *counts)}
    serial = min(1 - sum(map(sum, run[1].tasks)) / run[1].step for run in runs)
    return {**{str(threads): round(spans[1] / spans[threads], 1) for threads in counts}, "serial": round(serial, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(HEADLINE), help=", ".join(HEADLINE))
    parser.add_argument("--threads", nargs="+", type=int, default=[16, 64])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    results = {name: model(name, args.threads, args.rounds) for name in args.names}
    if args.json:
        print(json.dumps(results))
        return
    print("| Network |", *(f"{count} threads |" for count in args.threads), "Serial |")
    print("|---|" + "--:|" * (len(args.threads) + 1))
    for name, result in results.items():
        print(f"| {name} |", *(f"{result[str(count)]}x |" for count in args.threads), f"{result['serial']:.1%} |")


if __name__ == "__main__":
    main()
