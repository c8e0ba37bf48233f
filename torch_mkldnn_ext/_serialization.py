"""Pickling, copying and sharing of MKLDNN tensors.

torch has no extension point for these, so two Tensor methods and one multiprocessing reducer are wrapped. Each passes
every other tensor straight on.
"""

import copy
import functools
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing import reductions

_FORMAT = 1  # the version of a pickled MKLDNN tensor
_torch_reduce_ex, _torch_deepcopy = Tensor.__reduce_ex__, Tensor.__deepcopy__


def _rebuild_mkldnn_tensor(version: int, values: Tensor, requires_grad: bool, attributes: dict[str, Any]) -> Tensor:
    """Saved files name this function and hold its arguments."""
    if version > _FORMAT:
        raise RuntimeError(f"this MKLDNN tensor was saved in format {version} by a newer torch_mkldnn_ext")
    # The meta device, where map_location may have put the values, has no MKLDNN layout.
    tensor = values.to_mkldnn() if values.is_cpu else values
    tensor.requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


def _reduce(tensor: Tensor) -> tuple[Any, ...]:
    return _rebuild_mkldnn_tensor, (_FORMAT, tensor.detach().to_dense(), tensor.requires_grad, dict(vars(tensor)))


def _is_mkldnn(tensor: Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return tensor.is_mkldnn


@functools.wraps(_torch_reduce_ex)
def _reduce_ex(self: Tensor, protocol: int) -> Any:
    return _reduce(self) if _is_mkldnn(self) else _torch_reduce_ex(self, protocol)


@functools.wraps(_torch_deepcopy)
def _deepcopy(self: Tensor, memo: dict[int, Any]) -> Any:
    if not _is_mkldnn(self) or not self.is_leaf:  # torch raises for a non-leaf
        return _torch_deepcopy(self, memo)
    result = self.detach().clone().requires_grad_(self.requires_grad)
    memo[id(self)] = result
    result.grad = copy.deepcopy(self.grad, memo)
    vars(result).update(copy.deepcopy(vars(self), memo))
    return result


def _reduce_for_process(tensor: Tensor) -> Any:
    return tensor.__reduce_ex__(2) if _is_mkldnn(tensor) else reductions.reduce_tensor(tensor)


Tensor.__reduce_ex__ = _reduce_ex  # type: ignore[method-assign]
Tensor.__deepcopy__ = _deepcopy  # type: ignore[method-assign]
for _type in (Tensor, torch.nn.Parameter):
    ForkingPickler.register(_type, _reduce_for_process)
torch.serialization.add_safe_globals([_rebuild_mkldnn_tensor])
