"""The casts that let code written for f32 run on bf16 activations.

The dispatcher's fallback (csrc/dispatch/casts.cpp), torch.compile, torch.export and TorchScript all take them from
the operator table.

| Policy | For an operator that | The operands become f32 if |
|---|---|---|
| f32 | has no sound bf16 kernel on the CPU, forward or backward | any is bf16 |
| promote | refuses mixed dtypes | some are bf16 and some f32 |
| norm | takes bf16 input with f32 parameters, but no other mixture | they are mixed in another way |

If an in-place variant is promoted, the operands take the dtype of the tensor that it writes. Any other bf16 tensor that
is written is replaced by an f32 copy, which is copied back. A `_foreach_` operator is cast separately at each position
of its lists.

Two rules follow from the schema. Every `out=` variant is promoted, unless its policy is f32. In a model to which
`to_mkldnn` gave bf16 weights, another library's operator runs in f32, unless it writes to a bf16 tensor.

test/semantics/test_cast_table.py checks the table against torch's operator database.
"""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

BF16_MARK = "_mkldnn_ext_bf16"  # an attribute of each module of a model to which to_mkldnn gave bf16 weights


class Policy(IntEnum):
    """The numbers are those of csrc/dispatch/casts.h."""

    PROMOTE = 1
    NORM = 2
    F32 = 3


class Cast(NamedTuple):
    policy: Policy
    keeps_dtype: bool = False  # results are rounded back to bf16 if the first operand was bf16
    is_layer: bool = False  # if the weight is bf16, f32 input is rounded to bf16 first
    needs_weight: bool = False  # if argument 2, the weight, is None, torch's backward refuses an f32 bias


F32 = Cast(Policy.F32)
PROMOTE = Cast(Policy.PROMOTE)
NORM = Cast(Policy.NORM)
LAYER_NORM = Cast(Policy.NORM, needs_weight=True)
# An operator keeps its dtype if it stands between bf16 layers, or if torch gives bf16 for some of its arguments.
F32_KEPT = Cast(Policy.F32, keeps_dtype=True)
PROMOTE_KEPT = Cast(Policy.PROMOTE, keeps_dtype=True)
# Our own kernels come first. What they decline runs in f32, because some of oneDNN's bf16 kernels are wrong.
CONVOLUTION = Cast(Policy.F32, keeps_dtype=True, is_layer=True)
LINEAR = Cast(Policy.PROMOTE, keeps_dtype=True, is_layer=True)


# Dynamo traces the functions below, and TorchScript compiles them.


def common_dtypes(
    operands: list[Tensor], is_f32_policy: bool, is_norm_policy: bool, in_place: bool, calls: int
) -> list[torch.dtype | None]:
    """Return, for each of `calls`, the dtype that its operands take, or None if they stay as they are.

    `calls` is the length of a `_foreach_` operator's lists, and otherwise 1. The policy comes as two flags, which
    are plain constants in a TorchScript graph. With neither, it is PROMOTE.
    """
    dtypes: list[torch.dtype | None] = []
    for call in range(calls):
        tensors = operands[call::calls]
        is_bf16 = [t.dtype == torch.bfloat16 and t.is_cpu for t in tensors]
        has_f32 = any([t.dtype == torch.float32 for t in tensors])  # TorchScript's any() takes only a list
        needs_cast = any(is_bf16) and (is_f32_policy or has_f32)
        suits_norm = is_norm_policy and not any(is_bf16[1:])  # bf16 input with f32 parameters
        if not needs_cast or suits_norm:
            dtypes.append(None)
        elif in_place and is_bf16[0] and not (is_f32_policy or is_norm_policy):
            dtypes.append(torch.bfloat16)
        else:
            dtypes.append(torch.float32)
    return dtypes


def cast_to(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Cast an f32 or bf16 tensor. A tensor of any other dtype is returned as it is."""
    if dtype is None:
        return tensor
    return tensor.to(dtype) if tensor.dtype == torch.float32 or tensor.dtype == torch.bfloat16 else tensor


def layer_input(input: Tensor, weight: Tensor) -> Tensor:
    """Round the input of a layer whose weight is bf16."""
    return cast_to(input, torch.bfloat16) if weight.dtype == torch.bfloat16 else input


def copied_back(original: Tensor, copy: Tensor) -> Tensor:
    """Copy into `original` what an operator has written to its cast `copy`."""
    if original.dtype != copy.dtype:
        if original.shape != copy.shape:
            original.resize_(copy.shape)
        original.copy_(copy)
    return original
