"""The run command: a script behaves as under python, and is accelerated."""

import ast
import json
import os
import re
import signal
import subprocess
import sys
import venv

import pytest
from helpers import ROOT, command_line

RUN = ["-m", "torch_mkldnn_ext", "run"]

SURROUNDINGS = """
import os, sys
os.environ["OMP_NUM_THREADS"] = "1"
import torch
main = sys.modules["__main__"]
print(sys.argv, __name__, __file__, main.__spec__ and main.__spec__.name, sorted(vars(main)), sys.path)
print(torch.get_num_threads(), sys.flags, sys.stdin.read(), sys.modules["sitecustomize"].MINE)
raise ValueError("mine")
"""


@pytest.mark.parametrize(
    ("options", "program"),
    [
        (["-m"], ["folder/script.py", "--report", "-m", "--", "-h"]),
        (["-X", "utf8", "-Om"], ["-m", "folder.script", "a b"]),
    ],
)
def test_the_surroundings_are_python_s(options, program, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "script.py").write_text(SURROUNDINGS)
    (tmp_path / "sitecustomize.py").write_text("MINE = 'mine ran'")
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path[1:]])}
    plain_options = [*options[:-1], "-O"] if len(options) > 1 else []
    plain, ours = (
        subprocess.run(
            [sys.executable, *words, *program], input="typed", capture_output=True, text=True, cwd=tmp_path, env=env
        )
        for words in (plain_options, [*options, *RUN[1:]])
    )
    assert "typed mine ran" in plain.stdout and plain.stderr.endswith("ValueError: mine\n")
    assert (ours.returncode, ours.stdout, ours.stderr) == (1, plain.stdout, plain.stderr)


TRAINING = """
import sys
import torch_mkldnn_ext
import torch
from torch import nn

class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return nn.AvgPool2d(2)(torch.ones(16, 32, 32))

if __name__ == "__main__":
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU())
    for context in ("fork", "spawn"):
        for x in torch.utils.data.DataLoader(Images(), 2, num_workers=1, multiprocessing_context=context):
            model(x).sum().backward()
    sys.exit(7)
"""


def test_the_report_follows_workers_and_an_exit(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    result = command_line("run", "--report", "--chart=chart.svg", "train.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (7, "")
    assert result.stderr.count("torch_mkldnn_ext: Of") == 1 and "weight gradient" in result.stderr
    assert "Sequential.0" in result.stderr and "Sequential.0" in (tmp_path / "chart.svg").read_text()


LEAVING = """
import multiprocessing, signal, sys, torch

class Interrupting:
    def write(self, text):
        signal.raise_signal(signal.SIGTERM)
        print(text, flush=True)

    def flush(self):
        pass

def train():
    torch.nn.Conv2d(32, 32, 3)(torch.randn(2, 32, 24, 24)).sum().backward()
    sys.stderr = Interrupting()

torch.set_num_threads(1)
multiprocessing.get_context("fork").Process(target=train).start()
"""


def test_a_child_that_is_terminated_while_it_reports_goes_on(tmp_path):
    (tmp_path / "train.py").write_text(LEAVING)
    assert "went to our kernels" in command_line("run", "--report", "train.py", cwd=tmp_path).stdout


CHILDREN = """
import multiprocessing, threading, torch, torch_mkldnn_ext

def train(_=None):
    with torch_mkldnn_ext.report() as report:
        torch.nn.Conv2d(32, 32, 3)(torch.randn(2, 32, 24, 24)).sum().backward()
    found = {row.implementation for row in report.rows if row.direction == "weight gradient"}
    print(*found, torch.backends.mkldnn.conv.fp32_precision, torch.get_float32_matmul_precision(), flush=True)

if __name__ == "__main__":
    torch.set_num_threads(1)
    train()
    for kind in (threading.Thread, *(multiprocessing.get_context(name).Process for name in ("fork", "spawn"))):
        worker = kind(target=train)
        worker.start()
        worker.join()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(train, [0])
"""


def test_settings_reach_threads_and_children_and_each_child_reports_its_own_work(tmp_path):
    (tmp_path / "train.py").write_text(CHILDREN)
    result = command_line("run", "--report", "--onednn", "--fp32-precision=tf32", "train.py", cwd=tmp_path)
    assert result.stdout.splitlines() == ["oneDNN tf32 high"] * 5, result.stderr
    assert re.findall(r"^convolution forward +oneDNN +(\d+)", result.stderr, re.M) == ["1", "1", "1", "2"]
    assert len(set(re.findall(r"torch_mkldnn_ext, process (\d+):", result.stderr))) == 3


LAUNCHER = """
import multiprocessing

def infer():
    import torch
    with torch.no_grad():
        torch.nn.Conv2d(32, 32, 3)(torch.randn(2, 32, 24, 24))

worker = multiprocessing.get_context("fork").Process(target=infer)
worker.start()
worker.join()
"""


@pytest.mark.parametrize("imports", ["", "import torch"])
def test_a_parent_leaves_the_report_to_its_workers(imports, tmp_path):
    (tmp_path / "launch.py").write_text(imports + LAUNCHER)
    printed = command_line("run", "--report", "launch.py", cwd=tmp_path).stderr
    assert printed.count("went to our kernels") == 1 and "Nothing was accelerated" not in printed


def test_a_notebook_runs_as_a_script(tmp_path):
    sources = [
        ["%matplotlib inline\n", "import asyncio, sys, torch, neighbour\n", "!echo shell"],
        "%%time\nawait_me = asyncio.sleep(0, 'größe')",
        "torch.nn.Conv2d(16, 16, 3)(torch.randn(2, 16, 24, 24))\nprint(await await_me, __name__, sys.argv)",
        "raise ValueError('mine')",
        "print('too far')",
    ]
    cells = [{"cell_type": "markdown", "source": "# Title"}, *({"cell_type": "code", "source": s} for s in sources)]
    (tmp_path / "work").mkdir()
    (tmp_path / "work/neighbour.py").touch()
    (tmp_path / "work/a b.ipynb").write_text(json.dumps({"cells": cells}, ensure_ascii=False), "utf-8-sig")
    result = command_line("run", "--report", "work/a b.ipynb", "-x", cwd=tmp_path)
    assert "shell" in result.stdout and result.stdout.endswith("größe __main__ ['work/a b.ipynb', '-x']\n")
    assert result.returncode == 1 and "ValueError: mine" in result.stderr and "cell 5 of" in result.stderr
    assert "went to our kernels" in result.stderr


# Nothing may hold the group when it is destroyed, or gloo's threads live on and can abort the exit. The model holds it,
# and so would the default arguments in torch.distributed.nn, if torch imported that module after the group was made.
DISTRIBUTED = """
import weakref, torch, torch.distributed.nn
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(16, 16, 1))
model(torch.full((2, 16, 8, 8), 2.0 * torch.distributed.get_rank())).sum().backward()
assert model.module.weight.grad.eq(128).all()
holders = weakref.ref(model.reducer), weakref.ref(model.process_group)
del model
torch.distributed.destroy_process_group()
assert all(holder() is None for holder in holders)
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.mark.parametrize("words", [[*TORCHRUN, *RUN, "--report"], [*RUN, "--report", *TORCHRUN]])
def test_each_rank_of_torchrun_is_accelerated(words, tmp_path):
    (tmp_path / "train.py").write_text(DISTRIBUTED)
    result = subprocess.run([sys.executable, *words, "train.py"], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert all(f"rank {rank}: Of" in result.stderr for rank in range(2))


CORES = """
import os
before = os.sched_getaffinity(0)
import torch
torch.ones(1 << 20).exp()
threads = [os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")]
print(sorted(before), sorted(os.sched_getaffinity(0)), sorted(set().union(*threads)), torch.get_num_threads())
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="binding changes nothing on one core")
@pytest.mark.parametrize("name", ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"])
def test_bound_threads_get_the_cores_that_python_gives_them(name, tmp_path):
    cores = sorted(os.sched_getaffinity(0))
    value = {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads", "GOMP_CPU_AFFINITY": " ".join(map(str, cores[::-1]))}
    (tmp_path / "cores.py").write_text(CORES)
    plain, ours = (
        subprocess.check_output(
            [sys.executable, *words, "cores.py"], text=True, cwd=tmp_path, env=os.environ | {name: value[name]}
        )
        for words in ([], RUN)
    )
    assert plain.startswith(str(cores)) and not plain.startswith(f"{cores} {cores}")  # The import of torch binds.
    assert ours == plain


PARENT = """
import os, subprocess, sys
probe = "import sys; print(sys.path, sorted(sys.modules), len(sys.meta_path), sys.modules.get('sitecustomize'))"
subprocess.run([*sys.argv[1:], probe], check=True)
"""
# -S leaves `site` to this code, which first takes on the version of another Python in the same prefix.
OTHER_VERSION = "import site, sys; sys.version = '3.6.15'; site.main(); exec(sys.argv[1])"


@pytest.mark.parametrize(
    ("other", "sitecustomize"),
    [("environment", None), ("environment", "import absent"), ("version", "print('own ran')")],
)
def test_a_child_of_another_python_starts_as_under_python(other, sitecustomize, tmp_path):
    (tmp_path / "parent.py").write_text(PARENT)
    if sitecustomize:
        (tmp_path / "sitecustomize.py").write_text(sitecustomize)
    venv.create(tmp_path / "other", symlinks=True)
    child = ["other/bin/python", "-c"] if other == "environment" else [sys.executable, "-SPc", OTHER_VERSION]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    plain, ours = (
        subprocess.run(
            [sys.executable, *words, "parent.py", *child], capture_output=True, text=True, cwd=tmp_path, env=env
        )
        for words in ([], RUN)
    )
    launcher = "own ran\n" if other == "version" else ""  # The launcher is one more process that runs it.
    assert (plain.returncode, ours.returncode) == (0, 0) and "'site'" in plain.stdout
    assert ours.stdout.removeprefix(launcher) == plain.stdout
    assert set(ours.stderr.splitlines()) == set(plain.stderr.splitlines())


def test_the_file_that_every_python_imports_has_only_syntax_that_all_accept():
    tree = ast.parse((ROOT / "torch_mkldnn_ext/_cli/startup/sitecustomize.py").read_text("ascii"))
    statements = {ast.Module, ast.Import, ast.alias, ast.If, ast.Assign, ast.Expr}
    values = {ast.Name, ast.Constant, ast.Attribute, ast.Call, ast.Subscript, ast.Slice, ast.Load, ast.Store}
    operations = {ast.Compare, ast.Eq, ast.NotEq, ast.BinOp, ast.Add, ast.ListComp, ast.comprehension}
    assert {type(node) for node in ast.walk(tree)} <= statements | values | operations
    assert {node.name for node in ast.walk(tree) if isinstance(node, ast.alias)} == {"os", "sys"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_reach_the_script(number, tmp_path):
    code = "import signal, time; signal.signal(2, signal.default_int_handler); print(flush=True); time.sleep(60)"
    (tmp_path / "wait.py").write_text(code)
    with subprocess.Popen([sys.executable, *RUN, "wait.py"], stdout=subprocess.PIPE, cwd=tmp_path) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait() == -number


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "name a script"),
        (["absent.py"], 2, "can't open file"),
        (["--chart=absent/chart.png", "empty.py"], 2, "no folder absent"),
        (["empty.ipynb"], 2, "cannot read the notebook empty.ipynb"),
        (["--compare", "empty.py"], 0, "never imported torch"),
        (["--chart=.", "empty.py"], 2, "is a folder"),
        (["--report", "empty.py"], 0, "Nothing was accelerated: this process never imported torch"),
    ],
)
def test_it_says_why_nothing_happened(words, status, message, tmp_path):
    (tmp_path / "empty.py").touch()
    (tmp_path / "empty.ipynb").touch()
    result = command_line("run", *words, cwd=tmp_path)
    assert result.returncode == status and message in result.stderr


def test_an_idle_run_says_so_and_replaces_an_earlier_chart(tmp_path):
    (tmp_path / "idle.py").write_text("import torch")
    (tmp_path / "chart.svg").write_text("earlier")
    result = command_line("run", "--report", "--chart=chart.svg", "idle.py", cwd=tmp_path)
    message = "Nothing was accelerated: no torch.nn.Module was called"
    assert result.returncode == 0 and message in result.stderr and message in (tmp_path / "chart.svg").read_text()
