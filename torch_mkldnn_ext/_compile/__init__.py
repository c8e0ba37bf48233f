"""Routing under torch.compile and torch.export, which trace Python and so never reach the dispatcher's fallback.

Under torch.compile, each convolution is claimed for `backend.py`. An exported program has only torch's operators, with
the casts that bf16 weights need.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .._native import ops
from .._scope import state
from .backend import claim_convolution
from .lowering import CONVOLUTIONS, TRANSPOSED

WEIGHTED = (nn.modules.conv._ConvNd, nn.Linear)  # the layers that get bf16 weights
_LAYERS = (*CONVOLUTIONS, *TRANSPOSED, torch.nn.functional.linear)
_WITHOUT_BF16 = tuple(ops.widening_operators(True))
_MIXING = (*ops.widening_operators(False), "cross_entropy", "grid_sample", "nll_loss")  # as Python names the last three


def _rounded(value: Any) -> Any:
    return tree_map_only(Tensor, lambda t: t.bfloat16() if t.dtype == torch.float32 else t, value)


def _widened(value: Any) -> Any:
    return tree_map_only(Tensor, lambda t: t.float() if t.dtype == torch.bfloat16 else t, value)


class _Precision(TorchFunctionMode):
    """Rounds what enters a bf16 layer, and runs in f32 what torch would refuse."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if torch.is_autocast_enabled("cpu") or not (func in _LAYERS or name in _WITHOUT_BF16 or name in _MIXING):
            return self.run(func, args, kwargs)
        dtypes = [t.dtype for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        if torch.bfloat16 in dtypes and func in _LAYERS:
            args, kwargs = _rounded((args, kwargs))
        elif torch.bfloat16 in dtypes and (name in _WITHOUT_BF16 or torch.float32 in dtypes):
            args, kwargs = _widened((args, kwargs))
        return self.run(func, args, kwargs)

    def run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


def _claimed(result: Tensor) -> Tensor:
    """For the result of the convolution that was traced last."""
    if not result.is_cpu:
        return result
    if torch.compiler.is_dynamo_compiling() and type(result) is Tensor:
        claim_convolution(state.winograd, state.onednn)
    return result.contiguous()  # so that any view traces; a compiler drops the copy where it can


class _Routing(_Precision):
    def run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        return _claimed(result) if func in CONVOLUTIONS or func in TRANSPOSED else result


def _in_higher_order_operator() -> bool:
    """Whether Dynamo is tracing a branch of torch.cond or the like, where no mode may be entered."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output.current_tracer.parent is not None


# What torch.compiler.assume_constant_result does, without its import of all Dynamo.
for _function in (_in_higher_order_operator, claim_convolution):
    vars(_function)["_dynamo_marked_constant"] = True


def call_traced(module: nn.Module, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    modes = [torch._C._get_function_stack_at(i) for i in range(torch._C._len_torch_function_stack())]
    exporting = torch.compiler.is_exporting()
    if any(isinstance(mode, _Precision) for mode in modes) or (
        exporting and not any(p.dtype == torch.bfloat16 for p in module.parameters())
    ):
        return forward(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling() and _in_higher_order_operator():
        rounds = isinstance(module, WEIGHTED) and module.weight.dtype == torch.bfloat16
        result = forward(*_rounded(args), **_rounded(kwargs)) if rounds else forward(*args, **kwargs)
        is_stock_layer = isinstance(module, nn.modules.conv._ConvNd) and type(module).__module__ == nn.Conv2d.__module__
        return _claimed(result) if is_stock_layer and not exporting else result
    with _Precision() if exporting else _Routing():
        return forward(*args, **kwargs)
