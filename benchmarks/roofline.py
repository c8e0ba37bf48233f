"""Where a converted network's step goes, against this machine's measured FMA peak and memory bandwidth.

A convolution's rate counts a direct convolution's operations, and the tensors that it has to read.
"""

import argparse
import collections
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from contest import Workload, make_step
from networks import HEADLINE
from timing import fastest

import torch_mkldnn_ext as ext
from torch_mkldnn_ext._diagnostics.check import environment


def fma_peak() -> float:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "peak"), Path(__file__).with_name("fma_peak.cpp")
        subprocess.run(["g++", "-O2", "-march=native", "-fopenmp", source, "-o", program], check=True)
        return float(subprocess.check_output(program))


def read_bandwidth() -> float:
    x = torch.ones(1 << 27)
    return x.nbytes / fastest(x.sum)[0] / 1e9


def convolution_work(workload: Workload) -> dict[bool, tuple[float, float]]:
    """The operations, and the bytes read, of all depthwise (True) and all other convolutions."""
    work = {True: (0.0, 0.0), False: (0.0, 0.0)}

    def count(conv: torch.nn.modules.conv._ConvNd, inputs: tuple[torch.Tensor], y: torch.Tensor) -> None:
        passes = 3 if inputs[0].requires_grad else 2
        operations = 2 * (inputs[0] if conv.transposed else y).numel() * conv.weight[0].numel()
        before = work[conv.groups > 1]
        work[conv.groups > 1] = (
            before[0] + passes * operations,
            before[1] + 2 * inputs[0].nbytes + (passes - 1) * y.nbytes,
        )

    model, x = workload.build()
    for module in model.modules():
        if isinstance(module, torch.nn.modules.conv._ConvNd):
            module.register_forward_hook(count)
    model.to("meta")(x.to("meta"))
    return work


def profile(name: str, rounds: int, peak: float, bandwidth: float) -> None:
    workload = Workload(f"networks:{name}", HEADLINE[name])
    step, runs = make_step(workload, "ours"), []
    for _ in range(rounds):
        with ext.report() as report:
            start = time.perf_counter()
            step()
            runs.append((time.perf_counter() - start, report))
    total, report = min(runs, key=lambda run: run[0])

    seconds: dict[str, float] = collections.defaultdict(float)
    for row in report.rows:
        if row.operator == "convolution" and row.implementation != "fused":
            part = "depthwise convolution" if row.implementation == "depthwise" else "convolution"
        else:
            part = "passes over memory" if row.implementation == "fused" else "Python, optimizer, fallbacks"
        seconds[part] += row.seconds
    seconds["Python, optimizer, fallbacks"] += total - sum(seconds.values())

    dense, depthwise = (convolution_work(workload)[kind] for kind in (False, True))
    work = {"convolution": dense, "depthwise convolution": depthwise}
    for part, spent in sorted(seconds.items(), key=lambda item: -item[1]):
        operations, size = work.get(part, (0, 0))
        rates = [
            f"{amount / spent / 1e9 / limit:.0%}" if amount else ""
            for amount, limit in ((operations, peak), (size, bandwidth))
        ]
        print(f"| {name} | {part} | {spent * 1e3:.0f} | {spent / total:.0%} | {' | '.join(rates)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(HEADLINE), help=", ".join(HEADLINE))
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()
    peak, bandwidth = fma_peak(), read_bandwidth()
    print(f"{environment()['cpu']}: FMA peak {peak:.0f} GFLOP/s, reads from memory {bandwidth:.0f} GB/s\n")
    print("| Network | Part | ms | Of the step | Of the FMA peak | Of the bandwidth |\n|---|---|--:|--:|--:|--:|")
    for name in args.names:
        profile(name, args.rounds, peak, bandwidth)


if __name__ == "__main__":
    main()
