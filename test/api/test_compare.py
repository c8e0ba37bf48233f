"""The compare command, its verdict, and the files that it must leave alone."""

import json
import math
import os
import signal
import sqlite3
import subprocess
import sys
import textwrap

import pytest
import torch
from helpers import command_line

from torch_mkldnn_ext._diagnostics.compare.runs import Run, run_script
from torch_mkldnn_ext._diagnostics.compare.verdict import describe, judge

TRAINING = """
import random, sys
import numpy as np
scale = np.random.rand() + np.random.default_rng().random() + random.random()
import safetensors.torch, torch, torch_mkldnn_ext
from torch import nn

assert sys.argv[1:] == ["--json", "mine"]
model = torch_mkldnn_ext.to_mkldnn(nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.SiLU(), nn.Dropout()))
optimizer = torch.optim.SGD(model.parameters(), 0.01)

def closure():
    optimizer.zero_grad()
    loss = model(torch.randn(2, 16, 24, 28) * scale).square().mean()
    assert loss.grad_fn.name() == "MeanBackward0"
    loss.backward()
    return loss

try:
    while True:
        optimizer.step(closure)
        torch.save(model.state_dict(), "model.pt")
        safetensors.torch.save_file(model.state_dict(), "model.safetensors")
finally:
    torch.save(model.state_dict(), "model.pt")
"""


def contents(folder):
    return {
        str(path.relative_to(folder)): (path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns))
        for path in folder.rglob("*")
    }


def test_a_script_agrees_and_keeps_its_checkpoints(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    for name in ("model.pt", "model.safetensors"):
        (tmp_path / name).write_text("trained")
    before = contents(tmp_path)
    result = command_line("compare", "--steps=5", "--json", "train.py", "--json", "mine", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stderr.startswith("compare: the script will run three times") and "step 4 of 5" in result.stderr
    assert contents(tmp_path) == before
    found = json.loads(result.stdout)
    assert (found["verdict"], found["steps"], len(set(found["stock"]["losses"]))) == ("agree", 5, 5)
    # Zero would mean that the same kernels ran twice, or the same weights.
    assert all(0 < found["differences"]["first_gradients"][run] < 1e-4 for run in ("accelerated", "stock_again"))
    assert 0 < found["stock"]["model_seconds"] < found["stock"]["step_seconds"]
    assert found["stock"]["peak_megabytes"] > 50


BROKEN = """
import torch
from torch_mkldnn_ext._native import KEYS

def convolution(x, weight, *rest):  # in place of ours, with a weight gradient that is 5% too large
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(KEYS[0])):
        return torch.conv2d(x, weight + (weight - weight.detach()) / 20, *rest)

kernels = torch.library.Library("aten", "IMPL")
kernels.impl("conv2d", convolution, "DeferredInit")
model = torch.nn.Conv2d(16, 16, 3)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    model(torch.randn(2, 16, 24, 28)).square().mean().backward()
    optimizer.step()
"""


def test_a_broken_kernel_is_found(tmp_path):
    (tmp_path / "train.py").write_text(BROKEN)
    result = command_line("compare", "train.py", cwd=tmp_path)
    assert result.returncode == 1 and "DISAGREE in the first gradients" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("code", "messages"),
    [
        (None, ["there is no file train.py"]),
        ("raise ValueError('mine')", ["ValueError: mine", "the script failed with status 1"]),
        ("import os; os.kill(os.getpid(), 9)", ["killed by SIGKILL"]),
        ("print('nothing to do')", ["nothing to do", "without an optimizer step"]),
    ],
)
def test_it_says_why_there_is_nothing_to_compare(code, messages, tmp_path):
    if code:
        (tmp_path / "train.py").write_text(code)
    result = command_line("compare", "train.py", cwd=tmp_path)
    assert result.returncode == 2 and all(message in result.stderr for message in messages), result.stderr


WAITING = """
import os, signal, sys, time
def save(*_):
    open("model.pt", "w").write("half")
signal.signal(signal.SIGINT, save), signal.signal(signal.SIGTERM, save)
save(), open("new.pt", "w").close()
pipe = open(sys.argv[1], "w")
print(os.getpid(), file=pipe, flush=True)
parent = os.getppid()
while os.getppid() == parent:
    time.sleep(0.05)
save()
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupt_replaces_nothing(number, tmp_path):
    (tmp_path / "train.py").write_text(WAITING)
    (tmp_path / "model.pt").write_text("trained")
    os.mkfifo(tmp_path / "pipe")
    command = [sys.executable, "-m", "torch_mkldnn_ext", "compare", "train.py", "pipe"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as process, open(tmp_path / "pipe") as pipe:
        assert pipe.readline()
        process.send_signal(number)
        assert pipe.read() == ""  # the script has ended
    assert (tmp_path / "model.pt").read_text() == "trained"
    assert (process.returncode, (tmp_path / "new.pt").exists()) == ((130, False) if number == 15 else (-9, True))


# Each passes under plain python too, so the program sees its own changes.
CHANGES = {
    "write": "write('a', 'new'); assert read('a') == 'new' and os.path.getsize('a') == 3",
    "append": "open('a', 'a').write('!'); assert read('a') == 'old a!'",
    "through a link": "write('latest', 'new'); assert read('a') == 'new'",
    "through a folder's descriptor": "os.write(os.open('b', os.O_RDWR, dir_fd=os.open('run', 0)), b'N')",
    "through /proc": "write('/proc/self/cwd/a', 'new'); assert read('a') == 'new'",
    "map": "mmap.mmap(os.open('a', os.O_RDWR), 0)[0] = 78; assert read('a') == 'Nld a'",
    "truncate": "os.truncate('a', 2); assert read('a') == 'ol'",
    "replace": "write('t', 'new'); os.replace('t', 'a'); assert read('a') == 'new' and not os.path.exists('t')",
    "rotate": "os.rename('a', 'a.1'); open('a', 'x').write('new'); assert (read('a.1'), read('a')) == ('old a', 'new')",
    "replace by an old file": "os.replace('run/b', 'a'); assert read('a') == 'old b'",
    "copy with dates": "shutil.copy2('run/b', 'a'); assert read('a') == 'old b'",
    "hard link": "os.link('a', 'best'); write('best', 'new')",
    "relink": "os.remove('latest'); os.symlink('run/b', 'latest')",
    "start afresh": "shutil.rmtree('run'); os.mkdir('run'); write('run/b', 'new'); write('run/c', 'new')",
    "move a folder aside": "os.rename('run', 'old'); os.mkdir('run'); assert read('old/b') == 'old b'",
    "replace a folder": "os.mkdir('t'); write('t/b', 'new'); shutil.rmtree('run'); os.rename('t', 'run'); "
    "assert read('run/b') == 'new'",
    "rename a new folder": "os.makedirs('t/u'); write('t/u/v', 'new'); os.rename('t', 'w'); write('w/u/v', 'newer')",
    "exclusive": "assert subprocess.run('set -C; : > a', shell=True).returncode",
    "another program": "subprocess.run('echo new > a; cp a t; mv t run/b; rm a', shell=True, check=True)",
    "sqlite": "d = sqlite3.connect('db'); [(d.execute('insert into t values (1)'), d.commit()) for _ in range(2)]; "
    "assert len(sqlite3.connect('db').execute('select * from t').fetchall()) == 2",
}
PRELUDE = """
    import mmap, os, pathlib, shutil, sqlite3, subprocess, sys
    os.chdir(sys.argv[1])
    read, write = lambda name: pathlib.Path(name).read_text(), lambda name, text: pathlib.Path(name).write_text(text)
"""


@pytest.mark.parametrize("name", CHANGES)
def test_existing_files_stay_and_new_ones_go(name, tmp_path):
    project, private = tmp_path / "project", tmp_path / "private"
    (project / "run").mkdir(parents=True), private.mkdir()
    (project / "a").write_text("old a"), (project / "run/b").write_text("old b"), (project / "latest").symlink_to("a")
    sqlite3.connect(project / "db").execute("create table t (x)").connection.close()
    before, command = contents(project), [sys.executable, "-Sc", textwrap.dedent(PRELUDE) + CHANGES[name], str(project)]
    run = run_script(command, os.environ, private, print)
    assert run.status == 0, run.output()
    assert contents(project) == before and os.readlink(project / "latest") == "a"
    subprocess.run(command, check=True)
    assert (contents(project) != before) == (name != "exclusive")


def recorded(folder, losses=(2.0, 1.0, 0.5), gradient=1.0, seconds=None, kinds=None):
    folder.mkdir()
    torch.save([torch.full((4,), gradient)], folder / "gradients-1-0.pt")
    common = {"process": 1, "megabytes": 1, "precisions": ["f32"]}
    steps = zip(losses, seconds or [1] * len(losses), kinds or [0] * len(losses), strict=True)
    return Run(
        folder, [{"losses": [x], "seconds": s, "model_seconds": s / 2, "kind": [k], **common} for x, s, k in steps]
    )


@pytest.mark.parametrize(
    ("ours", "again", "verdict"),
    [
        ({"gradient": 1.001}, {}, "agree"),
        ({"gradient": 1.05}, {}, "disagree"),
        ({"gradient": 1.05}, {"gradient": 1.02}, "agree"),
        ({"gradient": math.nan}, {}, "disagree"),
        ({"losses": (2.01, 1.0, 0.5)}, {}, "disagree"),
        ({"losses": (2.0, 1.0, 0.8)}, {}, "disagree"),
        ({"losses": (2.0, 1.0, math.nan)}, {}, "disagree"),
        ({"losses": (2.3, 1.0, 0.5)}, {"losses": (1.8, 1.0, 0.5)}, "undecided"),
        ({"losses": (2.0, 1.0, 9.0)}, {"losses": (2.0, 1.0, math.nan)}, "undecided"),
    ],
)
def test_the_verdict(ours, again, verdict, tmp_path):
    result = judge(recorded(tmp_path / "a"), recorded(tmp_path / "b", **ours), recorded(tmp_path / "c", **again))
    assert result["verdict"] == verdict and ("DISAGREE" in describe(result)) == (verdict == "disagree")


def test_a_step_is_timed_without_warm_up_or_rare_events(tmp_path):
    seconds, kinds = [50, 9, 1, 1, 4, 1, 7, 1, 4, 30], [0, 0, 0, 0, 1, 0, 0, 0, 1, 2]
    runs = [
        recorded(tmp_path / str(i), [1.0] * 10, 1.0, [s / speed for s in seconds], kinds)
        for i, speed in enumerate((1, 2, 1))
    ]
    result = judge(*runs)
    assert (result["stock"]["step_seconds"], result["speedup"]) == pytest.approx(((5 * 1 + 2 * 4) / 7, 2))


@pytest.mark.parametrize("seconds", [1.1, 1.5])
def test_it_says_when_the_times_are_unsteady(seconds, tmp_path):
    result = judge(recorded(tmp_path / "a"), recorded(tmp_path / "b"), recorded(tmp_path / "c", seconds=[seconds] * 3))
    assert (f"differ by {seconds - 1:.0%} in time" in describe(result)) == (seconds == 1.5)
