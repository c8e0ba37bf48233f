"""Data-parallel training on gloo, with bf16 weights, that resumes from its checkpoint after a rank dies.

    torchrun --standalone --nproc-per-node 2 --max-restarts 1 examples/distributed.py run.pt --kill-at 25

The data is synthetic: each image is one of ten patterns under noise.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # before there is a process group, which this module's default arguments would keep alive
import torch.nn.functional as F
from torch import Tensor, nn

import torch_mkldnn_ext


def batch(step: int, rank: int) -> tuple[Tensor, Tensor]:
    """It depends only on its arguments, so a resumed run sees what an unbroken one would."""
    patterns = torch.randn(10, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(1 + step * dist.get_world_size() + rank)
    labels = torch.randint(10, (16,), generator=generator)
    return patterns[labels] + 2 * torch.randn(16, 3, 16, 16, generator=generator), labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="a file that every rank can read")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--kill-at", type=int, help="in the first attempt, the last rank kills itself at this step")
    args = parser.parse_args()

    # torchrun's store outlives a restart, so each attempt keeps its addresses under a prefix of its own.
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    store, rank, ranks = next(dist.rendezvous("env://"))
    dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=ranks)

    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.ReLU()),
        *(nn.MaxPool2d(4), nn.Flatten(), nn.Linear(512, 10)),
    )
    torch_mkldnn_ext.to_mkldnn(model, torch.bfloat16)  # before DDP, whose buckets take the parameters' dtypes
    optimizer = torch_mkldnn_ext.master_weights(torch.optim.AdamW(model.parameters(), fused=True))
    first = 0
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"]
        print(f"rank {rank} resumes at step {first}", flush=True)
    parallel = nn.parallel.DistributedDataParallel(model)

    for step in range(first, args.steps):
        if step == args.kill_at and attempt == "0" and rank == ranks - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        images, labels = batch(step, rank)
        loss = F.cross_entropy(parallel(images).float(), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and ((step + 1) % args.save_every == 0 or step + 1 == args.steps):
            partial = Path(f"{args.checkpoint}.partial")  # a kill while writing leaves the last checkpoint whole
            torch.save({"step": step + 1, "model": model.state_dict(), "optimizer": optimizer.state_dict()}, partial)
            partial.replace(args.checkpoint)
            print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)
    dist.barrier()
    # gloo's threads stop when the group's last holder is gone. One that outlives the interpreter can abort the process.
    del parallel
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
