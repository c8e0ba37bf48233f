"""Times the training scripts in jobs/ under plain python and under `run`, and compares their losses."""

import argparse
import itertools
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
CONTENDERS: dict[str, tuple[list[str], dict[str, str]]] = {
    "stock": ([], {}),
    "tuned": ([], KEEP_PAGES),
    "run": (["-m", "torch_mkldnn_ext", "run"], {}),
}


def train(job: str, contender: str) -> tuple[float, list[float]]:
    """The median seconds from one step to the next, and the losses."""
    words, settings = CONTENDERS[contender]
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        env = {**os.environ, **settings, "PYTHONPATH": path, "YOLO_OFFLINE": "1", "YOLO_CONFIG_DIR": folder}
        command = [sys.executable, *words, str(HERE / "jobs" / f"with_{job}.py")]
        result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{job} failed as {contender}:\n{result.stderr}")
    times, losses = zip(*(map(float, s) for s in re.findall(r"^step (\S+) (\S+)$", result.stdout, re.M)), strict=True)
    return statistics.median(b - a for a, b in itertools.pairwise(times)), list(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS, help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, default=2, help="the contenders take turns, and the best round counts")
    args = parser.parse_args()
    print("| Job | Stock, ms | Under `run`, ms | Speed | Against tuned | First loss differs by | Any loss, at most |")
    print("|---|" + "--:|" * 6)
    for job in args.jobs:
        rounds = [{name: train(job, name) for name in CONTENDERS} for _ in range(args.rounds)]
        stock, tuned, ours = (min(own[name][0] for own in rounds) for name in CONTENDERS)
        errors = [abs(got / want - 1) for got, want in zip(rounds[0]["run"][1], rounds[0]["stock"][1], strict=True)]
        speeds = f"{stock * 1e3:.0f} | {ours * 1e3:.0f} | {stock / ours:.2f}x | {tuned / ours:.2f}x"
        print(f"| {job} | {speeds} | {errors[0]:.0e} | {max(errors):.0e} |", flush=True)


if __name__ == "__main__":
    main()
