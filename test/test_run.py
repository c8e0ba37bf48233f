"""The run command: a script behaves as under python, and is accelerated."""

import os
import signal
import subprocess
import sys

import pytest
from helpers import command_line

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
    own = [*options[:-1], "-O"] if len(options) > 1 else []
    plain, ours = (
        subprocess.run(
            [sys.executable, *words, *program], input="typed", capture_output=True, text=True, cwd=tmp_path, env=env
        )
        for words in (own, [*options, *RUN[1:]])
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


DISTRIBUTED = """
import torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(16, 16, 1))
model(torch.full((2, 16, 8, 8), 2.0 * torch.distributed.get_rank())).sum().backward()
assert model.module.weight.grad.eq(128).all()
torch.distributed.destroy_process_group()
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.mark.parametrize("words", [[*TORCHRUN, *RUN, "--report"], [*RUN, "--report", *TORCHRUN]])
def test_each_rank_of_torchrun_is_accelerated(words, tmp_path):
    (tmp_path / "train.py").write_text(DISTRIBUTED)
    result = subprocess.run([sys.executable, *words, "train.py"], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert all(f"rank {rank}: Of" in result.stderr for rank in range(2))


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
        (["--report", "empty.py"], 0, "Nothing was accelerated: this process never imported torch"),
        (["--report", "idle.py"], 0, "Nothing was accelerated: no torch.nn.Module was called"),
    ],
)
def test_it_says_why_nothing_happened(words, status, message, tmp_path):
    (tmp_path / "empty.py").touch()
    (tmp_path / "idle.py").write_text("import torch")
    result = command_line("run", *words, cwd=tmp_path)
    assert result.returncode == status and message in result.stderr
