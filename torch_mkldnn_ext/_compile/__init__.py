"""Routing under torch.compile and torch.export, which trace Python and so never reach the dispatcher's fallback.

A TorchFunctionMode sees the traced calls instead. Under torch.compile it claims each convolution, which means that it
marks the graph's node for `backend.py`. An exported program has only torch's operators, with the casts that bf16
weights need.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .._native import is_foreign_function
from .._routing.casts import cast_to
from .._routing.scope import state
from .._versions import trace_item_assignment_through
from .backend import claim_convolution, graph_being_traced
from .lowering import CONVOLUTIONS, TRANSPOSED
from .precision import call_with_casts, cast_of

WEIGHTED = (nn.modules.conv._ConvNd, nn.Linear)  # the layers that get bf16 weights
_ATTENTION = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)


def _rounded_to_bf16(value: Any) -> Any:
    return tree_map_only(Tensor, lambda t: cast_to(t, torch.bfloat16), value)


class _Precision(TorchFunctionMode):
    """The mode under torch.export: it casts each call as the operator table says."""

    def __init__(self, bf16_weights: bool) -> None:
        super().__init__()
        self.bf16_weights = bf16_weights

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        cast = None if torch.is_autocast_enabled("cpu") else cast_of(func, args, kwargs, self.bf16_weights)
        result = func(*args, **kwargs) if cast is None else call_with_casts(func, cast, args, kwargs)
        return self.finish(func, result)

    def finish(self, func: Callable[..., Any], result: Any) -> Any:
        return result


class _Routing(_Precision):
    """The mode under torch.compile: it also claims each convolution."""

    def finish(self, func: Callable[..., Any], result: Any) -> Any:
        return _claim(result) if func in CONVOLUTIONS or func in TRANSPOSED else result


def _claim(result: Tensor) -> Tensor:
    """Claim the convolution that was traced last, which gave `result`."""
    if not result.is_cpu:
        return result
    if torch.compiler.is_dynamo_compiling() and type(result) is Tensor:
        claim_convolution(state.winograd, state.onednn)
    return result.contiguous()  # Any view of it can then be traced. A compiler drops the copy where it can.


def _in_higher_order_operator() -> bool:
    """Whether Dynamo is tracing a branch of torch.cond or the like, where no mode may be entered."""
    return graph_being_traced().current_tracer.parent is not None


class _DeeperRecursion:
    """Raises Python's recursion limit, and restores it when it is called at the end of the trace.

    Dynamo recurses into each call, and with our wrappers a module takes up to four calls in place of one. With five
    times the limit, modules may nest as deeply as in stock.
    """

    def __init__(self) -> None:
        self.limit = sys.getrecursionlimit()
        sys.setrecursionlimit(min(5 * self.limit, 2**31 - 1))

    def __call__(self) -> None:
        sys.setrecursionlimit(self.limit)


def allow_deeper_recursion() -> None:
    graph = graph_being_traced()
    if not any(isinstance(hook, _DeeperRecursion) for hook in graph.cleanup_hooks):
        graph.add_cleanup_hook(_DeeperRecursion())


def _prepare_dynamo() -> None:
    trace_item_assignment_through(_Precision)
    allow_deeper_recursion()


# Dynamo runs these functions while it traces, and does not trace them. The mark is the one that
# torch.compiler.assume_constant_result sets, which would import all of Dynamo.
for _function in (
    _in_higher_order_operator,
    _prepare_dynamo,
    allow_deeper_recursion,
    claim_convolution,
    is_foreign_function,
):
    vars(_function)["_dynamo_marked_constant"] = True


def _is_mode_active() -> bool:
    modes = [torch._C._get_function_stack_at(i) for i in range(torch._C._len_torch_function_stack())]
    return any(isinstance(mode, _Precision) for mode in modes)


def traced_forward(module: nn.Module, forward: Callable[..., Any], bf16_weights: bool) -> Callable[..., Any]:
    """Return what a tracer is to call in place of a converted module's `forward`."""
    if bf16_weights and isinstance(module, _ATTENTION):
        forward = functools.partial(_without_fast_path, forward)
    if _is_mode_active():  # An outer module has entered it, and it sees all that this one does.
        return forward
    return functools.partial(_call_outermost, module, forward, bf16_weights)


def _without_fast_path(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Attention's fast path is one private function, which Dynamo hides from modes, so it would get no casts."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha._is_fastpath_enabled = False  # Dynamo does not trace the setter.
    try:
        return forward(*args, **kwargs)
    finally:
        torch.backends.mha._is_fastpath_enabled = was_enabled


def _call_outermost(
    module: nn.Module, forward: Callable[..., Any], bf16_weights: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """Enter the mode for the length of the call."""
    is_exporting = torch.compiler.is_exporting()
    if is_exporting and not any(p.dtype == torch.bfloat16 for p in module.parameters()):
        return forward(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling():
        if _in_higher_order_operator():
            return _call_without_mode(module, forward, args, kwargs)
        _prepare_dynamo()
    mode = _Precision(bf16_weights) if is_exporting else _Routing(bf16_weights)
    with mode:
        return forward(*args, **kwargs)


def _call_without_mode(
    module: nn.Module, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Do for one layer what the mode would do for its operator: round its input, and claim its convolution."""
    if isinstance(module, WEIGHTED) and module.weight.dtype == torch.bfloat16:
        args, kwargs = _rounded_to_bf16((args, kwargs))
    result = forward(*args, **kwargs)
    is_stock_convolution = (
        isinstance(module, nn.modules.conv._ConvNd) and type(module).__module__ == nn.Conv2d.__module__
    )
    return _claim(result) if is_stock_convolution and not torch.compiler.is_exporting() else result
