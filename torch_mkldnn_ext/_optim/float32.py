"""float32 copies of 16-bit tensors.

A copy holds the digits that the original has lost. Other code may write to the original at any time, so an element of
the copy is trusted only while it still rounds to the original's.
"""

import torch
from torch import Tensor

LOW_PRECISION = (torch.bfloat16, torch.float16)


def dense(tensor: Tensor) -> Tensor:
    """Return the values without history, as an ordinary tensor if they are in an MKLDNN one."""
    return tensor.detach().to_dense() if tensor.is_mkldnn else tensor.detach()


def is_distributed(tensor: Tensor) -> bool:
    """Whether this is a DTensor. The class itself is slow to import."""
    return hasattr(tensor, "to_local")


def widen(tensor: Tensor) -> Tensor:
    """Return the values in at least float32, and contiguous, since fused kernels walk their arguments side by side."""
    tensor = dense(tensor)
    if tensor.dtype in LOW_PRECISION:
        tensor = tensor.float()
    return tensor if tensor.is_sparse else tensor.contiguous()


def same(rounded: Tensor, original: Tensor) -> bool:
    """Whether two 16-bit tensors are equal. torch.equal is not vectorized, so it gets four elements as one int64."""
    if is_distributed(original):  # Each rank answers for its own shard.
        rounded, original = rounded.to_local(), original.to_local()  # type: ignore[attr-defined]
    count = original.numel()
    if original.is_contiguous() and count % 4 == 0 and original.storage_offset() % 4 == 0 and count > 0:
        rounded, original = rounded.view(-1).view(torch.int64), original.view(-1).view(torch.int64)
    return torch.equal(rounded, original)


def follow(wide: Tensor, original: Tensor) -> Tensor:
    """Overwrite the elements of `wide` that no longer round to the original's, and return it.

    Values are compared, not version counters, which miss writes through `.data` and would discard good copies when the
    original is loaded second.
    """
    original = dense(original)
    rounded = wide.to(original.dtype)
    return wide if same(rounded, original) else wide.copy_(torch.where(rounded == original, wide, original))
