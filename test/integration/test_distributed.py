"""DistributedDataParallel, collectives, FSDP2, ZeRO and distributed checkpoints on gloo, under torchrun.

This file is also the script that the ranks run.
"""

import contextlib
import copy
import itertools
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.checkpoint as dcp
from helpers import BF16, F32, IMAGE, LIMITS, ROOT, Block, assert_close, like_stock, mkldnn, small_network
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import torch_mkldnn_ext as ext


def torchrun(script, *args, restarts=0):
    command = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", f"--max-restarts={restarts}", script, *map(str, args)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=env)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def test_on_two_ranks(tmp_path):
    output = torchrun(__file__, tmp_path)
    assert [output.count(f"passed {check.__name__}") for check in CHECKS] == [2] * len(CHECKS)


def test_the_example_resumes_exactly_after_a_rank_is_killed(tmp_path):
    script, options = ROOT / "examples" / "distributed.py", ("--steps=12", "--save-every=4")
    torchrun(script, tmp_path / "unbroken.pt", *options)
    assert "rank 1 resumes at step 4" in torchrun(script, tmp_path / "broken.pt", *options, "--kill-at=6", restarts=1)
    unbroken, broken = (torch.load(tmp_path / name) for name in ("unbroken.pt", "broken.pt"))
    assert unbroken["step"] == broken["step"] == 12
    torch.testing.assert_close(broken["model"], unbroken["model"], rtol=0, atol=0)


def gradients_are_those_of_one_process():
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


def collectives_on_deferred_tensors():
    def body(m, x):
        y = m.first(x + dist.get_rank())
        normed, exchanged, received = m.norm(y), torch.empty(IMAGE), m.second(x)
        dist.all_to_all_single(exchanged, y)
        dist.send(m.norm(y), 1) if dist.get_rank() == 0 else dist.recv(received, 0)
        dist.all_reduce(y, async_op=True).wait()
        return y, normed, exchanged, received, funcol.all_reduce(m.second(x), "sum", dist.group.WORLD) + 0

    like_stock(torch.no_grad()(lambda m: m(torch.randn(IMAGE))), Block(body))


def sharded_training(seed):
    torch.manual_seed(seed)
    model = fully_shard(ext.to_mkldnn(nn.Conv2d(16, 5, 1), BF16), mesh=init_device_mesh("cpu", (2,)))
    return model, ext.master_weights(torch.optim.AdamW(model.parameters(), 1e-4))


def train(model, optimizer):
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.linspace(-1, 1, 16 * 9).view(1, 16, 3, 3)).float().square().sum().backward()
        optimizer.step()
    optimizer.zero_grad()


def masters(optimizer):
    return [master.full_tensor() for master in optimizer.state_dict()["master_weights"]["weights"].values()]


def uneven_shards_resume_from_a_distributed_checkpoint():
    for i, options in enumerate([StateDictOptions(), StateDictOptions(flatten_optimizer_state_dict=True)]):
        first, second, folder = sharded_training(0), sharded_training(1), f"{sys.argv[1]}/{i}"
        train(*first)
        dcp.save(dict(zip("mo", get_state_dict(*first, options=options), strict=True)), checkpoint_id=folder)
        dcp.load(state := dict(zip("mo", get_state_dict(*second, options=options), strict=True)), checkpoint_id=folder)
        set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"], options=options)
        train(*first)
        train(*second)
        torch.testing.assert_close(masters(second[1]), masters(first[1]), rtol=0, atol=0)
        assert not torch.equal(masters(first[1])[0], first[0].weight.full_tensor().float())


def a_distributed_checkpoint_without_masters_opens():
    first, second, folder = sharded_training(0), sharded_training(1), f"{sys.argv[1]}/old"
    train(*first)
    weights, state = get_state_dict(*first)
    for own in state["state"].values():
        del own["master_weight"]
    dcp.save({"m": weights, "o": state}, checkpoint_id=folder)
    loaded = dict(zip("mo", get_state_dict(*second), strict=True))
    dcp.load(loaded, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_state_dict(*second, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    train(*first)
    train(*second)
    assert_close(masters(second[1])[0], masters(first[1])[0], LIMITS[BF16])


def zero_is_refused_outside_and_works_inside():
    torch.manual_seed(0)
    model = ext.to_mkldnn(nn.Conv2d(16, 5, 1), BF16)
    alone = copy.deepcopy(model)
    with pytest.raises(TypeError, match="optimizer_class="):
        ext.master_weights(ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1))

    def make(params, **options):
        return ext.master_weights(torch.optim.AdamW(params, **options))

    train(model, ZeroRedundancyOptimizer(model.parameters(), make, lr=1e-3))
    train(alone, make(alone.parameters(), lr=1e-3))
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=0)


def micro_batches_add_up_in_f32():
    def accumulate(model, context=contextlib.nullcontext):
        x = torch.full((1, 8, 1, 1), 1.0 + 2 * dist.get_rank())
        with context():
            for _ in range(319):
                model(x).sum().backward()
        model(x).sum().backward()

    for wraps_first, as_view in itertools.product((True, False), repeat=2):
        model = ext.to_mkldnn(nn.Conv2d(8, 8, 1), BF16)
        optimizer = torch.optim.SGD(model.parameters(), 1)
        optimizer = ext.master_weights(optimizer) if wraps_first else optimizer
        parallel = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=as_view)
        optimizer = ext.master_weights(optimizer)
        for _ in range(2):
            optimizer.zero_grad(set_to_none=False)
            accumulate(parallel, parallel.no_sync)
            assert model.weight.grad.eq(640).all() and model.bias.grad.eq(320).all()

    model = fully_shard(ext.to_mkldnn(nn.Conv2d(8, 5, 1), BF16), mesh=init_device_mesh("cpu", (2,)))
    optimizer = ext.master_weights(torch.optim.SGD(model.parameters(), 1))

    @contextlib.contextmanager
    def no_sync():
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    for context in (contextlib.nullcontext, no_sync, no_sync):
        optimizer.zero_grad()
        accumulate(model, context)
        assert model.weight.grad.full_tensor().eq(640).all()
    before = masters(optimizer)[0]
    optimizer.step()
    assert torch.equal(masters(optimizer)[0], before - 640)


def replicas_step_alike_though_their_sums_differ():
    model = ext.to_mkldnn(nn.Conv2d(1, 1, 1, bias=False), BF16)
    nn.init.zeros_(model.weight)
    optimizer = ext.master_weights(torch.optim.SGD(model.parameters(), 1))
    parallel = nn.parallel.DistributedDataParallel(model)
    with parallel.no_sync():
        parallel(torch.ones(1, 1, 1, 1)).sum().backward()
    parallel(torch.full((1, 1, 1, 1), 2.0**-10 * dist.get_rank())).sum().backward()
    optimizer.step()
    assert optimizer.state_dict()["master_weights"]["weights"][0] == -1


CHECKS = [
    micro_batches_add_up_in_f32,
    replicas_step_alike_though_their_sums_differ,
    gradients_are_those_of_one_process,
    collectives_on_deferred_tensors,
    uneven_shards_resume_from_a_distributed_checkpoint,
    a_distributed_checkpoint_without_masters_opens,
    zero_is_refused_outside_and_works_inside,
]

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for check in CHECKS:
        check()
        print(f"passed {check.__name__}\n", end="", flush=True)
    dist.barrier()
    # DTensor's caches keep the group, and so gloo's threads, alive. A thread that frees its last work while the
    # interpreter shuts down aborts the process, so the rank leaves without that shutdown.
    os._exit(0)
