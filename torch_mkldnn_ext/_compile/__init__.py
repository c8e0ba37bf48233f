"""Routing under torch.compile and torch.export, which trace Python and so never reach the dispatcher's fallback.

Under torch.compile, each convolution is claimed for `backend.py`. An exported program has only torch's operators, with
the casts that bf16 weights need.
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
from .backend import claim_convolution
from .lowering import CONVOLUTIONS, TRANSPOSED
from .precision import call_with_casts, cast_of

WEIGHTED = (nn.modules.conv._ConvNd, nn.Linear)  # the layers that get bf16 weights
_ATTENTION = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)


def _rounded(value: Any) -> Any:
    return tree_map_only(Tensor, lambda t: cast_to(t, torch.bfloat16), value)


class _Precision(TorchFunctionMode):
    """Casts each call as the table says."""

    def __init__(self, bf16_weights: bool) -> None:
        super().__init__()
        self.bf16_weights = bf16_weights

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        cast = None if torch.is_autocast_enabled("cpu") else cast_of(func, args, kwargs, self.bf16_weights)
        return self.finish(func, func(*args, **kwargs) if cast is None else call_with_casts(func, cast, args, kwargs))

    def finish(self, func: Callable[..., Any], result: Any) -> Any:
        return result


def _claimed(result: Tensor) -> Tensor:
    """For the result of the convolution that was traced last."""
    if not result.is_cpu:
        return result
    if torch.compiler.is_dynamo_compiling() and type(result) is Tensor:
        claim_convolution(state.winograd, state.onednn)
    return result.contiguous()  # so that any view traces; a compiler drops the copy where it can


class _Routing(_Precision):
    def finish(self, func: Callable[..., Any], result: Any) -> Any:
        return _claimed(result) if func in CONVOLUTIONS or func in TRANSPOSED else result


def _in_higher_order_operator() -> bool:
    """Whether Dynamo is tracing a branch of torch.cond or the like, where no mode may be entered."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output.current_tracer.parent is not None


class _DeeperRecursion:
    """Dynamo recurses into each call, and with our wrappers a module takes up to four in place of one. So the
    limit is five times as high until the trace ends, and modules may nest as deeply as in stock."""

    def __init__(self) -> None:
        self.limit = sys.getrecursionlimit()
        sys.setrecursionlimit(min(5 * self.limit, 2**31 - 1))

    def __call__(self) -> None:
        sys.setrecursionlimit(self.limit)


def allow_deeper_recursion() -> None:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    graph = InstructionTranslator.current_tx().output
    if not any(isinstance(hook, _DeeperRecursion) for hook in graph.cleanup_hooks):
        graph.add_cleanup_hook(_DeeperRecursion())


def _prepare_dynamo() -> None:
    trace_item_assignment_through(_Precision)
    allow_deeper_recursion()


# What torch.compiler.assume_constant_result does, without its import of all Dynamo.
for _function in (
    _in_higher_order_operator,
    _prepare_dynamo,
    allow_deeper_recursion,
    claim_convolution,
    is_foreign_function,
):
    vars(_function)["_dynamo_marked_constant"] = True


def _without_fast_path(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Attention's fast path is one private function, which Dynamo hides from modes, so it would get no casts."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha._is_fastpath_enabled = False  # Dynamo does not trace the setter
    try:
        return forward(*args, **kwargs)
    finally:
        torch.backends.mha._is_fastpath_enabled = enabled


def _is_mode_active() -> bool:
    modes = [torch._C._get_function_stack_at(i) for i in range(torch._C._len_torch_function_stack())]
    return any(isinstance(mode, _Precision) for mode in modes)


def is_traced_within_model(module: nn.Module) -> bool:
    """Whether an outer module's trace routes all that this one does, so that it can be called as it is."""
    return torch.compiler.is_compiling() and not isinstance(module, (nn.RNNBase, *_ATTENTION)) and _is_mode_active()


def call_traced(
    module: nn.Module, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], bf16_weights: bool
) -> Any:
    if bf16_weights and isinstance(module, _ATTENTION):
        forward = functools.partial(_without_fast_path, forward)
    exporting = torch.compiler.is_exporting()
    if _is_mode_active() or (exporting and not any(p.dtype == torch.bfloat16 for p in module.parameters())):
        return forward(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling() and _in_higher_order_operator():
        rounds = isinstance(module, WEIGHTED) and module.weight.dtype == torch.bfloat16
        result = forward(*_rounded(args), **_rounded(kwargs)) if rounds else forward(*args, **kwargs)
        is_stock_layer = isinstance(module, nn.modules.conv._ConvNd) and type(module).__module__ == nn.Conv2d.__module__
        return _claimed(result) if is_stock_layer and not exporting else result
    if torch.compiler.is_dynamo_compiling():
        _prepare_dynamo()
    with (_Precision if exporting else _Routing)(bf16_weights):
        return forward(*args, **kwargs)
