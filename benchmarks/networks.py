"""The networks that the benchmarks run: four in plain torch.nn, and others as their libraries define them."""

import importlib
import itertools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, 1, groups, bias=False), nn.BatchNorm2d(outputs)]


class _Skip(nn.Module):
    def __init__(self, branch: list[nn.Module], projection: list[nn.Module]) -> None:
        super().__init__()
        self.branch, self.projection = nn.Sequential(*branch), nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.branch(x)
        return total.add_(self.projection(x))


def _classify(features: list[nn.Module], width: int) -> nn.Module:
    return nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


def _resnet(blocks: dict[int, int], expansion: int) -> nn.Module:
    relu, width = nn.ReLU(inplace=True), 64
    features = [*_unit(3, width, 7, 2), relu, nn.MaxPool2d(3, 2, 1)]
    for inner, count in blocks.items():
        for stride in [1 if inner == 64 else 2] + [1] * (count - 1):
            outer = inner * expansion
            if expansion == 1:
                branch = [*_unit(width, inner, 3, stride), relu, *_unit(inner, outer, 3)]
            else:
                branch = [*_unit(width, inner, 1), relu, *_unit(inner, inner, 3, stride), relu, *_unit(inner, outer, 1)]
            features += [_Skip(branch, _unit(width, outer, 1, stride) if width != outer else []), relu]
            width = outer
    return _classify(features, width)


def resnet18() -> nn.Module:
    return _resnet({64: 2, 128: 2, 256: 2, 512: 2}, 1)


def resnet50() -> nn.Module:
    return _resnet({64: 3, 128: 4, 256: 6, 512: 3}, 4)


def mobilenet_v2() -> nn.Module:
    relu6 = nn.ReLU6(inplace=True)
    features = [*_unit(3, 32, 3, 2), relu6, *_unit(32, 32, 3, groups=32), relu6, *_unit(32, 16, 1)]
    widths = [16, *[24] * 2, *[32] * 3, *[64] * 4, *[96] * 3, *[160] * 3, 320]
    for before, after in itertools.pairwise(widths):
        wide, stride = 6 * before, 2 if before != after and after not in (96, 320) else 1
        branch = [*_unit(before, wide, 1), relu6, *_unit(wide, wide, 3, stride, wide), relu6, *_unit(wide, after, 1)]
        features += [_Skip(branch, [])] if before == after else branch
    return _classify([*features, *_unit(320, 1280, 1), relu6], 1280)


def _twice(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for width in (inputs, outputs):
        layers += [
            nn.Conv3d(width, outputs, 3, 1, 1),
            nn.InstanceNorm3d(outputs, affine=True),
            nn.LeakyReLU(0.01, True),
        ]
    return nn.Sequential(*layers)


class _Level(nn.Module):
    """One resolution of a U-Net, around all the coarser ones."""

    def __init__(self, inputs: int, width: int, below: int) -> None:
        super().__init__()
        self.encode, self.decode = _twice(inputs, width), _twice(2 * width, width)
        coarser = _Level(width, 2 * width, below - 1) if below > 1 else _twice(width, 2 * width)
        self.detour = nn.Sequential(nn.MaxPool3d(2), coarser, nn.ConvTranspose3d(2 * width, width, 2, 2))

    def forward(self, x: Tensor) -> Tensor:
        x = self.encode(x)
        y: Tensor = self.decode(torch.cat([x, self.detour(x)], 1))
        return y


def unet3d() -> nn.Module:
    return nn.Sequential(_Level(1, 16, 3), nn.Conv3d(16, 3, 1))


def tiny() -> nn.Module:
    features = [nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(256, 84), nn.ReLU(), nn.Linear(84, 10))


def library(name: str) -> ModuleType:
    importlib.import_module("torchvision_schemas")
    return importlib.import_module(name)


def __getattr__(name: str) -> Any:
    """The factory called `<library>__<model>`. Only that library has to be installed."""
    source, _, model = name.partition("__")
    if source == "torchvision":
        return lambda: library(source).models.get_model(model)
    if source == "timm":
        return lambda: library(source).create_model(model)
    if source == "transformers":
        return lambda: (hf := library(source)).AutoModelForImageClassification.from_config(
            hf.AutoConfig.for_model(model)
        )
    if source == "monai":
        options: dict[str, Any] = {"channels": (16, 32, 64, 128), "strides": (2, 2, 2), "num_res_units": 2}
        sizes = {"spatial_dims": 3, "in_channels": 1, "out_channels": 3}
        return lambda: getattr(library("monai.networks.nets"), model)(**sizes, **options if model == "UNet" else {})
    raise AttributeError(name)


IMAGES, VOLUMES = (16, 3, 224, 224), (2, 1, 64, 64, 64)
HEADLINE = {"resnet18": IMAGES, "resnet50": IMAGES, "mobilenet_v2": IMAGES, "unet3d": VOLUMES}
OTHERS = {
    **{f"torchvision__{name}": IMAGES for name in ("vgg11_bn", "densenet121", "resnext50_32x4d", "mobilenet_v3_large")},
    **{f"timm__{name}": IMAGES for name in ("efficientnet_b0", "regnety_008", "convnext_atto")},
    **{f"transformers__{name}": IMAGES for name in ("resnet", "mobilenet_v2")},
    **{f"monai__{name}": VOLUMES for name in ("UNet", "BasicUNet", "SegResNet")},
    "tiny": (1, 1, 28, 28),
}
