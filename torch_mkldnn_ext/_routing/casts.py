"""The casts that let code written for f32 run on bf16 activations.

The dispatcher's fallback (csrc/dispatch/casts.cpp), torch.compile, torch.export and TorchScript all take them from
the operator table.

| Policy | For an operator that | The operands become f32 if |
|---|---|---|
| f32 | has no sound bf16 kernel on the CPU, forward or backward | any is bf16 |
| promote | refuses mixed dtypes | some are bf16 and some f32 |
| norm | takes bf16 input with f32 parameters, but no other mixture | they are mixed in another way |

Where an in-place variant is promoted, the operands take the written tensor's
dtype instead. Any other bf16 tensor that is written is replaced by an f32 copy, which is copied back. A `_foreach_`
operator is cast separately at each position of its lists.

Two rules go by the schema. Every `out=` variant is promoted, if the table gives it no cast. Another library's
operator runs in f32 in a model that `to_mkldnn` gave bf16 weights, unless it writes to a bf16 tensor.

test/test_cast_table.py checks the table against torch's operator database.
"""

from typing import NamedTuple

import torch
from torch import Tensor

BF16_MARK = "_mkldnn_ext_bf16"  # an attribute of each module of a model that to_mkldnn gave bf16 weights


class Cast(NamedTuple):
    policy: str
    keeps_dtype: bool = False  # results go back to bf16 if the first operand had it
    is_layer: bool = False  # f32 input is first rounded if the weight is bf16


F32, PROMOTE, NORM = Cast("f32"), Cast("promote"), Cast("norm")
# An operator keeps its dtype if it stands between bf16 layers, or if torch gives bf16 for some of its arguments.
F32_KEPT, PROMOTE_KEPT = Cast("f32", keeps_dtype=True), Cast("promote", keeps_dtype=True)
# Our own kernels come first. What they decline runs in f32, because some of oneDNN's bf16 kernels are wrong.
CONVOLUTION = Cast("f32", keeps_dtype=True, is_layer=True)
LINEAR = Cast("promote", keeps_dtype=True, is_layer=True)


# Dynamo traces the functions below, and TorchScript compiles them.


def common_dtypes(operands: list[Tensor], policy: str, in_place: bool, calls: int) -> list[torch.dtype | None]:
    """The dtype that the operands take, or None if they stay as they are.

    There is one for each of `calls`, which is the length of a `_foreach_` operator's lists, and otherwise 1.
    """
    dtypes: list[torch.dtype | None] = []
    for call in range(calls):
        is_low = [int(t.dtype == torch.bfloat16 and t.is_cpu) for t in operands[call::calls]]
        mixed = any([t.dtype == torch.float32 for t in operands[call::calls]])  # TorchScript's any takes a list
        if sum(is_low) == 0 or (policy != "f32" and not mixed) or (policy == "norm" and sum(is_low[1:]) == 0):
            dtypes.append(None)
        elif policy == "promote" and in_place and is_low[0] == 1:
            dtypes.append(torch.bfloat16)
        else:
            dtypes.append(torch.float32)
    return dtypes


def cast_to(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Only f32 and bf16 are cast."""
    if dtype is None:
        return tensor
    return tensor.to(dtype) if tensor.dtype == torch.float32 or tensor.dtype == torch.bfloat16 else tensor


def layer_input(input: Tensor, weight: Tensor) -> Tensor:
    return cast_to(input, torch.bfloat16) if weight.dtype == torch.bfloat16 else input


def copied_back(original: Tensor, copy: Tensor) -> Tensor:
    """Give `original` what an operator wrote to its cast."""
    if original.dtype != copy.dtype:
        if original.shape != copy.shape:
            original.resize_(copy.shape)
        original.copy_(copy)
    return original
