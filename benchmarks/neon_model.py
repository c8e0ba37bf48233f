"""A model, not a measurement: the share of the FMA peak that llvm-mca gives the NEON microkernel's inner loops.

It sees the core's pipelines and takes every load for a hit in the first cache. It needs aarch64-linux-gnu-g++, and an
llvm-mca of LLVM 19 or later. The exit status is 1 if a loop on a whole panel is under 85%.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[1] / "csrc"
PIPES = {"neoverse-n1": 2, "neoverse-v1": 4, "neoverse-v2": 4}
WIDTHS = {"neoverse-n1": 4, "neoverse-v1": 8, "neoverse-v2": 8}  # instructions in a cycle; llvm-mca allows more
LOOPS = {  # by layout and format
    ("ListedRows", "f32"): "direct convolutions",
    ("ListedRows", "bf16"): "the same in bf16",
    ("BlockRows", "f32"): "Winograd",
    ("ColumnRows", "f32"): "Winograd's weight gradient",
}
PROGRAM = """
#include "kernels/prelude.h"
#define TIER neon
#define TIER_LANES 4
#define TIER_REGISTERS 32
#define TIER_NEON_INTRINSICS
#include "kernels/gemm/microkernel.h"
namespace mkldnn_ext::kernels::neon {
template void gemm_panel<Format::%s, kPanelVectors>(const Gemm<%s>&);
}
"""


def inner_loops(layout: str, number_format: str) -> Iterator[list[str]]:
    """The blocks of the compiled microkernel that branch back to their own start."""
    flags = ["-std=c++20", "-O2", "-fwrapv", "-ffp-contract=fast", "-fPIC", "-Wno-psabi", f"-I{SOURCES}"]
    command = ["aarch64-linux-gnu-g++", *flags, "-xc++", "-", "-S", "-o", "-"]
    assembly = subprocess.check_output(command, input=PROGRAM % (number_format, layout), text=True)
    for label, body in re.findall(r"^(\.L\d+):\n(.*?)(?=^\.L\d+:)", assembly, re.M | re.S):
        lines = [line.strip() for line in body.splitlines() if re.match(r"\s+[a-z]", line)]
        if ends := [i for i, line in enumerate(lines) if line.endswith(label)]:
            yield [f"{label}:", *lines[: ends[0] + 1]]


def products_of(loop: list[str]) -> int:
    return sum(line.startswith(("fmla", "bfdot")) for line in loop)


def share_of_peak(loop: list[str], core: str, mca: str) -> float:
    command = [mca, "-mtriple=aarch64", f"-mcpu={core}", f"-dispatch={WIDTHS[core]}", "-iterations=500"]
    output = subprocess.check_output(command, input="\n".join(loop), text=True, stderr=subprocess.DEVNULL)
    return 500 * products_of(loop) / PIPES[core] / int(re.findall(r"Total Cycles:\s*(\d+)", output)[0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca-19")
    parser.add_argument("--show", action="store_true", help="print the loops")
    args = parser.parse_args()
    print(f"| Loop | Terms in a turn | {' | '.join(PIPES)} |\n|---|--:|--:|--:|--:|")
    shares: list[float] = []
    for (layout, number_format), name in LOOPS.items():
        found = {
            products_of(loop) // 24: loop
            for loop in inner_loops(layout, number_format)
            if products_of(loop) in (24, 96)
        }
        if not found:
            sys.exit(f"{name}: the compiled code has no loop on a whole tile")
        for terms, loop in sorted(found.items(), reverse=True):
            own = {
                core: share_of_peak(loop, core, args.mca)
                for core in PIPES
                if number_format == "f32" or "n1" not in core
            }
            print(f"| {name} | {terms} | {' | '.join(f'{own[c]:.0%}' if c in own else 'none' for c in PIPES)} |")
            shares += own.values()
            if args.show:
                print("\n".join(loop))
    return int(min(shares) < 0.85)


if __name__ == "__main__":
    sys.exit(main())
