"""Times the training scripts in jobs/: from outside, under python and under `run`, and from inside, with `compare`.

Either way a side's time is the median of at least eight steps that follow a warm-up.
"""

import argparse
import dataclasses
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
JOBS = [path.stem.removeprefix("with_") for path in sorted(HERE.glob("jobs/with_*.py"))]
KEEP_PAGES = {"GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 40}"}
PACKAGE = ["-m", "torch_mkldnn_ext"]
# Each side has python's arguments before the script, and environment variables.
SIDES: dict[str, tuple[list[str], dict[str, str]]] = {
    "stock": ([], {}),
    "tuned_stock": ([], KEEP_PAGES),
    "accelerated": ([*PACKAGE, "run"], {}),
}
WARM_UP_STEPS, TIMED_STEPS = 3, 9  # These are for each run that is timed from outside.
COMPARED_STEPS = 36  # `compare` times 9 of them on stock, 8 on tuned stock and 9 on our kernels.


@dataclasses.dataclass
class Timing:
    seconds: dict[str, float]  # It has the time of a step on each side.
    memory_ratio: str = ""
    verdict: str = ""

    def speedup(self, side: str) -> float:
        return self.seconds[side] / self.seconds["accelerated"]


def run_job(job: str, steps: int, arguments: list[str], variables: dict[str, str]) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        settings = {"PYTHONPATH": path, "JOB_STEPS": str(steps), "YOLO_OFFLINE": "1", "YOLO_CONFIG_DIR": folder}
        command = [sys.executable, *arguments, str(HERE / "jobs" / f"with_{job}.py")]
        env = os.environ | settings | variables
        result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{job} failed under {' '.join(['python', *arguments])}:\n{result.stderr}{result.stdout}")
    return result


def logged_seconds(job: str, side: str) -> list[float]:
    """Returns the times from one optimizer update to the next after the warm-up, by the job's own log."""
    output = run_job(job, WARM_UP_STEPS + TIMED_STEPS, *SIDES[side]).stdout
    log = [(float(time), int(updates)) for time, updates in re.findall(r"^step (\S+) (\d+)", output, re.M)]
    return [(end - start) / updates for (start, _), (end, updates) in itertools.pairwise(log[WARM_UP_STEPS - 1 :])]


def time_from_outside(job: str, rounds: int) -> Timing:
    """The sides take turns, so that a noisy machine slows all alike."""
    samples: dict[str, list[float]] = {side: [] for side in SIDES}
    for _ in range(rounds):
        for side in SIDES:
            samples[side] += logged_seconds(job, side)
    return Timing({side: statistics.median(samples[side]) for side in SIDES})


def time_with_compare(job: str) -> Timing:
    output = run_job(job, COMPARED_STEPS, [*PACKAGE, "compare", "--json", f"--steps={COMPARED_STEPS}"], {}).stdout
    result = json.loads(output)
    memory_ratio = result["accelerated"]["peak_megabytes"] / result["stock"]["peak_megabytes"]
    return Timing({side: result[side]["step_seconds"] for side in SIDES}, f"{memory_ratio:.2f}x", result["verdict"])


def print_table(jobs: list[str], method: str, rounds: int) -> None:
    print(f"\nTimed {'from outside' if method == 'outside' else 'by `compare`'}:\n")
    print("| Job | Stock, ms | Accelerated, ms | Speed | Against tuned | Peak memory | Answers |")
    print("|---|--:|--:|--:|--:|--:|---|")
    timings = []
    for job in jobs:
        timing = time_from_outside(job, rounds) if method == "outside" else time_with_compare(job)
        timings.append(timing)
        times = [f"{timing.seconds[side] * 1e3:.0f}" for side in ("stock", "accelerated")]
        speedups = [f"{timing.speedup(side):.2f}x" for side in ("stock", "tuned_stock")]
        print("|", " | ".join([job, *times, *speedups, timing.memory_ratio, timing.verdict]), "|", flush=True)
    print()
    for side, label in (("stock", "stock"), ("tuned_stock", "tuned stock")):
        ratios = [timing.speedup(side) for timing in timings]
        print(f"Against {label}: {min(ratios):.2f}x to {max(ratios):.2f}x, median {statistics.median(ratios):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS, help=", ".join(JOBS))
    parser.add_argument("--method", choices=["outside", "compare"], help="time in this way alone")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each side from outside (default: %(default)s)")
    parser.add_argument("--report", action="store_true", help="print each job's report, and time nothing")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"there is no job {', '.join(sorted(unknown))}; the jobs are {', '.join(JOBS)}")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {args.rounds}")
    if args.report:
        for job in args.jobs:
            errors = run_job(job, WARM_UP_STEPS + TIMED_STEPS, [*PACKAGE, "run", "--report"], {}).stderr
            print(job, errors.rpartition("torch_mkldnn_ext: ")[2], sep="\n")
        return
    for method in [args.method] if args.method else ["outside", "compare"]:
        print_table(args.jobs, method, args.rounds)


if __name__ == "__main__":
    main()
