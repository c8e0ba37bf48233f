"""DistributedDataParallel on gloo, under torchrun. This file is also the script that the ranks run."""

import copy
import os
import subprocess
import sys

import torch
import torch.distributed as dist
from helpers import BF16, F32, LIMITS, ROOT, assert_close, mkldnn, small_network
from torch import nn

import torch_mkldnn_ext as ext


def torchrun(script, *args, restarts=0):
    command = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", f"--max-restarts={restarts}", script, *map(str, args)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def test_two_ranks_give_the_gradients_of_one_process():
    assert torchrun(__file__).count("agreed") == 2 * 4


def test_the_example_resumes_exactly_after_a_rank_is_killed(tmp_path):
    script, options = ROOT / "examples" / "distributed.py", ("--steps=12", "--save-every=4")
    torchrun(script, tmp_path / "unbroken.pt", *options)
    assert "rank 1 resumes at step 4" in torchrun(script, tmp_path / "broken.pt", *options, "--kill-at=6", restarts=1)
    unbroken, broken = (torch.load(tmp_path / name) for name in ("unbroken.pt", "broken.pt"))
    torch.testing.assert_close(broken["model"], unbroken["model"], rtol=0, atol=0)


def run_rank():
    dist.init_process_group("gloo")
    for dtype in (F32, BF16):
        for layout in (torch.clone, mkldnn):
            torch.manual_seed(0)
            model = ext.to_mkldnn(small_network().eval(), dtype)  # frozen statistics, so that samples are independent
            alone, data = copy.deepcopy(model), torch.randn(2, 2, 4, 3, 16, 16)
            (alone(data.flatten(0, 2)).float().square().sum() / 2).backward()

            parallel, (first, second) = nn.parallel.DistributedDataParallel(model), data[dist.get_rank()]
            with parallel.no_sync():
                parallel(layout(first)).float().square().sum().backward()
            parallel(layout(second)).float().square().sum().backward()
            for got, want in zip(model.parameters(), alone.parameters(), strict=True):
                assert_close(got.grad, want.grad, LIMITS[dtype])
            print("agreed", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank()
