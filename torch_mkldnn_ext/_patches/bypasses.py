"""The few parts of torch's Python interface that go round the dispatcher, and so round our dispatch keys.

Each wrapper passes a tensor without those keys straight on.
"""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._native import KEYS, has_route_key, native


def _is_ours(tensor: Tensor) -> bool:
    return not torch.compiler.is_dynamo_compiling() and has_route_key(tensor)


def _plain_like(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=tensor.dtype, device="cpu")


def _keyless(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method that mistakes a tensor's highest dispatch key for its device. It gets a tensor without our keys."""

    @functools.wraps(method)
    def wrapper(self: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        needs_stand_in = _is_ours(self) and not torch.overrides.has_torch_function_unary(self)
        return method(_plain_like(self) if needs_stand_in else self, *args, **kwargs)

    return wrapper


def _wrap_legacy_type_check() -> None:
    """`isinstance(x, torch.FloatTensor)` makes the same mistake."""
    metaclass = type(torch.FloatTensor)
    # The metaclass takes no assignment from Python, so this reaches the dict behind its read-only proxy.
    (members,) = gc.get_referents(vars(metaclass))
    check = members["__instancecheck__"]

    def instancecheck(cls: type, value: object) -> Any:
        if isinstance(value, Tensor) and _is_ours(value) and not value.is_mkldnn:
            value = _plain_like(value)
        return check(cls, value)

    members["__instancecheck__"] = instancecheck
    native.type_modified(metaclass)


for _name in ("new", "new_tensor"):
    setattr(Tensor, _name, _keyless(getattr(Tensor, _name)))
_wrap_legacy_type_check()

# Higher-order operators such as torch.cond dispatch in Python, and have no kernels for our keys, so they are told to
# skip them. The operators inside them reach us as usual.
torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.extend(KEYS)
for _operator in torch._ops._higher_order_ops.values():
    for _key in KEYS:
        _operator.fallthrough(_key)
