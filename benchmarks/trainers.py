"""Times the training scripts in jobs/ from outside, under python and under `run`, and then with `compare`."""

import argparse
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
RUN = ["-m", "torch_mkldnn_ext", "run"]
CONTENDERS: dict[str, tuple[list[str], dict[str, str]]] = {
    "stock": ([], {}),
    "tuned": ([], KEEP_PAGES),
    "run": (RUN, {}),
}


def output_of(job: str, words: list[str], settings: dict[str, str]) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        env = {**os.environ, **settings, "PYTHONPATH": path, "YOLO_OFFLINE": "1", "YOLO_CONFIG_DIR": folder}
        command = [sys.executable, *words, str(HERE / "jobs" / f"with_{job}.py")]
        result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{job} failed under {words or 'python'}:\n{result.stderr}{result.stdout}")
    return result


def step_seconds(job: str, contender: str) -> float:
    """The median from one optimizer step to the next, by the job's own log."""
    steps = re.findall(r"^step (\S+) (\d+)", output_of(job, *CONTENDERS[contender]).stdout, re.M)
    return statistics.median((float(b) - float(a)) / int(updates) for (a, _), (b, updates) in itertools.pairwise(steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS, help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, default=2, help="the contenders take turns, and the best round counts")
    parser.add_argument("--report", action="store_true", help="print each job's report, and time nothing")
    args = parser.parse_args()
    if args.report:
        for job in args.jobs:
            print(job, output_of(job, [*RUN, "--report"], {}).stderr.rpartition("torch_mkldnn_ext: ")[2], sep="\n")
        return
    print("| Job | Stock, ms | Under `run`, ms | Speed | Against tuned | By `compare` | Against tuned | Answers |")
    print("|---|" + "--:|" * 6 + "---|")
    for job in args.jobs:
        rounds = [{name: step_seconds(job, name) for name in CONTENDERS} for _ in range(args.rounds)]
        stock, tuned, ours = (min(own[name] for own in rounds) for name in CONTENDERS)
        # The shortest jobs have 12 steps.
        found = json.loads(output_of(job, ["-m", "torch_mkldnn_ext", "compare", "--json", "--steps=12"], {}).stdout)
        speeds = f"{stock * 1e3:.0f} | {ours * 1e3:.0f} | {stock / ours:.2f}x | {tuned / ours:.2f}x"
        compared = f"{found['speedup']:.2f}x | {found['tuned_speedup']:.2f}x | {found['verdict']}"
        print(f"| {job} | {speeds} | {compared} |", flush=True)


if __name__ == "__main__":
    main()
