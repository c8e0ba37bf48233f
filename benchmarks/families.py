"""A small network for each kind of CNN that is not an image classifier."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn


class _Added(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(super().forward(x) + x)


class _Joined(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], 1)


def _normed(conv: Any, activation: type[nn.Module] = nn.ReLU) -> nn.Module:
    norm = nn.BatchNorm1d if conv.weight.dim() == 3 else nn.BatchNorm2d
    return nn.Sequential(conv, norm(conv.out_channels), activation())


def _signal(kernel: int, dilations: list[int]) -> nn.Module:
    def conv(dilation: int) -> nn.Module:
        return nn.Conv1d(96, 96, kernel, padding="same", dilation=dilation)

    blocks = [_Added(_normed(conv(d)), _normed(conv(d), nn.Identity)) for d in dilations]
    return nn.Sequential(_normed(nn.Conv1d(8, 96, 9, 2)), *blocks, nn.Conv1d(96, 4, 1))


def long_kernels() -> nn.Module:
    return _signal(9, [1] * 5)


def dilated_signal() -> nn.Module:
    return _signal(3, [1, 3, 9, 27, 81])


def waveform() -> nn.Module:
    stages = [(nn.Conv1d(384, 384, kernel, 2, bias=False), nn.GELU()) for kernel in (3, 3, 3, 2)]
    return nn.Sequential(nn.Conv1d(1, 384, 10, 5), nn.GroupNorm(384, 384), nn.GELU(), *itertools.chain(*stages))


def electrodes() -> nn.Module:
    in_time = _normed(nn.Conv2d(1, 8, (1, 51), padding="same"), nn.Identity)
    across = _normed(nn.Conv2d(8, 32, (32, 1), groups=8), nn.ELU)
    return nn.Sequential(in_time, across, nn.AvgPool2d((1, 5)), _normed(nn.Conv2d(32, 32, (1, 15)), nn.ELU))


def autoencoder() -> nn.Module:
    pairs = list(itertools.pairwise([3, 48, 96, 192, 384]))
    down = [_normed(nn.Conv2d(a, b, 4, 2, 1), nn.LeakyReLU) for a, b in pairs]
    return nn.Sequential(*down, *(_normed(nn.ConvTranspose2d(b, a, 4, 2, 1)) for a, b in reversed(pairs)))


def agent() -> nn.Module:
    stages = [(nn.Conv2d(*sizes), nn.ReLU()) for sizes in [(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]]
    return nn.Sequential(*itertools.chain(*stages), nn.Flatten(), nn.Linear(64 * 8 * 8, 256), nn.ReLU())


def segmenter() -> nn.Module:
    stem = [_normed(nn.Conv2d(a, b, 3, 2, 1)) for a, b in itertools.pairwise([3, 48, 96, 192])]
    pyramid = _Joined(*(_normed(nn.Conv2d(192, 96, 3, padding="same", dilation=d)) for d in (1, 3, 6, 9)))
    return nn.Sequential(*stem, pyramid, nn.Conv2d(384, 19, 1), nn.Upsample(scale_factor=4, mode="bilinear"))


def detector() -> nn.Module:
    def stage(inputs: int, width: int) -> nn.Module:
        refine = _Added(*(_normed(nn.Conv2d(width, width, 3, padding=1), nn.SiLU) for _ in range(2)))
        merge = _normed(nn.Conv2d(2 * width, width, 1), nn.SiLU)
        return nn.Sequential(_normed(nn.Conv2d(inputs, width, 3, 2, 1), nn.SiLU), _Joined(nn.Identity(), refine), merge)

    pools = _Joined(*(nn.MaxPool2d(k, 1, k // 2) for k in (1, 5, 9, 13)))
    stages = itertools.starmap(stage, itertools.pairwise([3, 16, 32, 64, 128]))
    return nn.Sequential(*stages, pools, nn.Conv2d(512, 85, 1), nn.Upsample(scale_factor=2))


FAMILIES = {
    "long_kernels": (16, 8, 2000),
    "dilated_signal": (16, 8, 4000),
    "waveform": (4, 1, 16000),
    "electrodes": (32, 1, 32, 600),
    "autoencoder": (32, 3, 64, 64),
    "agent": (192, 4, 96, 96),
    "segmenter": (4, 3, 320, 320),
    "detector": (8, 3, 256, 256),
}
