"""What the jobs share: data, and a line for each step. No job knows of torch_mkldnn_ext."""

import time

import torch
import torch.nn.functional as F
import torchvision_schemas  # noqa: F401

STEPS = 12


def log_step(loss: torch.Tensor, updates: int = 1) -> None:
    print(f"\nstep {time.perf_counter()} {updates} {loss.detach().sum().item()}", flush=True)


def photos(count: int, side: int) -> torch.Tensor:
    """Random squares of the two sample photos that scikit-learn ships, normalized as for a pretrained network."""
    from sklearn.datasets import load_sample_images

    images = [torch.tensor(image).permute(2, 0, 1) / 255 for image in load_sample_images().images]
    squares = [image.unfold(1, side, 1).unfold(2, side, 1) for image in images]
    places = zip(*(torch.randint(size, [count]).tolist() for size in squares[0].shape[1:3]), strict=True)
    return (torch.stack([squares[i % 2][:, top, left] for i, (top, left) in enumerate(places)]) - 0.45) / 0.23


def blobs(count: int, channels: int, *size: int) -> torch.Tensor:
    """Smooth random images or volumes, with some noise."""
    coarse = torch.randn(count, channels, *[6] * len(size))
    smooth: torch.Tensor = F.interpolate(coarse, size, mode="bilinear" if len(size) == 2 else "trilinear")
    return smooth + torch.randn_like(smooth) / 10
