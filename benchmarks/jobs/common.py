"""What the jobs share: data, and a line for each step. No job knows of torch_mkldnn_ext."""

import os
import time

import torch
import torch.nn.functional as F
import torchvision_schemas  # noqa: F401

STEPS = int(os.environ.get("JOB_STEPS", 36))  # By default a job is long enough for `compare`.


def log_step(loss: torch.Tensor, updates: int = 1) -> None:
    """Prints the time, the number of optimizer updates since the last line, and the loss."""
    print(f"\nstep {time.perf_counter()} {updates} {loss.detach().sum().item()}", flush=True)


def blobs(count: int, channels: int, *size: int) -> torch.Tensor:
    """Smooth random images or volumes, with some noise."""
    coarse = torch.randn(count, channels, *[6] * len(size))
    smooth: torch.Tensor = F.interpolate(coarse, size, mode="bilinear" if len(size) == 2 else "trilinear")
    return smooth + torch.randn_like(smooth) / 10
