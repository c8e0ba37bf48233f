"""What is installed, and whether it computes the right numbers."""

import copy
import platform
from typing import Any

import torch
from torch import Tensor, nn

from .. import __version__, _prices
from .._native import ops
from .._routing.convert import to_mkldnn

_LIMITS = {torch.float32: 2e-5, torch.bfloat16: 1e-2}
_FEATURES = ("avx2", "fma3", "avx512_f", "avx512_bf16", "amx_bf16", "neon", "sve", "bf16")


def environment() -> dict[str, Any]:
    capabilities, source = torch.cpu.get_capabilities(), _prices.in_use[ops.tier()].source
    return {
        "torch_mkldnn_ext": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "cpu": capabilities["cpu_name"],
        "features": [name for name in _FEATURES if capabilities.get(name)],
        "tier": ops.tier(),
        "prices": f"{source}{'' if 'this CPU' in source else '; `python -m torch_mkldnn_ext tune` fits them here'}",
        "bf16": "in hardware" if ops.has_native_bf16() else "stored as bf16, computed in f32",
        "threads": torch.get_num_threads(),
    }


def _cases() -> dict[str, tuple[nn.Module, tuple[int, ...]]]:
    return {
        "3x3": (nn.Conv2d(48, 40, 3, padding=1), (2, 48, 15, 14)),
        "3x3x3": (nn.Conv3d(24, 32, 3, padding=1), (2, 24, 8, 8, 8)),
        "wide 1x1": (nn.Conv1d(200, 600, 1), (1, 200, 300)),
        "strided": (nn.Conv2d(3, 20, 5, 2), (2, 3, 17, 17)),
        "depthwise": (nn.Conv2d(36, 36, 3, groups=36), (2, 36, 9, 9)),
        "dilated": (nn.Conv2d(8, 8, 3, padding=12, dilation=12), (2, 8, 16, 16)),
        "transposed": (nn.ConvTranspose2d(16, 9, 2, 2), (2, 16, 5, 5)),
        "norm and activation": (nn.Sequential(nn.BatchNorm2d(20), nn.SiLU()), (4, 20, 9, 9)),
    }


def _results(layer: nn.Module, x: Tensor) -> list[Tensor]:
    y = layer(x.requires_grad_()).to_dense()
    grad = torch.arange(y.numel()).view(y.shape).square().remainder(7).sub(3).to(y.dtype)
    return [t.detach().to_dense().double() for t in (y, *torch.autograd.grad(y, [x, *layer.parameters()], grad))]


def _largest_error(layer: nn.Module, x: Tensor, dtype: torch.dtype) -> float:
    converted, x = to_mkldnn(copy.deepcopy(layer), dtype), x.to(dtype)
    reference = copy.deepcopy(layer).double()
    reference.load_state_dict(converted.state_dict())
    pairs = zip(_results(converted, x.to_mkldnn()), _results(reference, x.double()), strict=True)
    return float(torch.stack([(got - want).norm() / want.norm() for got, want in pairs]).max())


def check() -> dict[str, Any]:
    torch.manual_seed(0)
    tests = []
    for name, (layer, shape) in _cases().items():
        for dtype, limit in _LIMITS.items():
            try:
                error = _largest_error(layer, torch.randn(shape), dtype)
                passed, detail = error <= limit, f"relative error {error:.1e}, limit {limit:.0e}"
            except RuntimeError as failure:
                passed, detail = False, str(failure)
            tests.append({"name": f"{name}, {str(dtype).removeprefix('torch.')}", "passed": passed, "detail": detail})
    return {"environment": environment(), "tests": tests, "passed": all(test["passed"] for test in tests)}
