"""Adds up a 16-bit parameter's gradients in float32, within one backward pass and over several.

`.grad` keeps the parameter's dtype, which DistributedDataParallel and code that assigns to it require. It holds the
rounded sum. An element that is changed there, by clearing, clipping or reducing, replaces the float32 one.
"""

import functools
import threading
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._native import ops
from .float32 import LOW_PRECISION, dense, follow, is_distributed, widen

_HANDLE_KEY = "torch_mkldnn_ext.accumulation"  # of our hook's handle, in an AccumulateGrad node's metadata


class _GradientSum:
    """The float32 sum over several backward passes.

    It is registered as a hook of its parameter, which thereby owns it. It has no reference to the parameter.
    """

    __torch_unserializable__ = True  # torch.save drops it without a warning.

    def __init__(self) -> None:
        self.total: Tensor | None = None  # exists from the second pass until the step
        self._lock = threading.Lock()

    def __call__(self, _: Tensor) -> None:
        """Attach to the running node: torch makes a new one after a change of dtype, or if nothing held the last."""
        if not torch.compiler.is_compiling():
            node: Any = torch._C._current_autograd_node()
            if hasattr(node, "variable") and node.variable.dtype in LOW_PRECISION:
                self.attach(node)

    def attach(self, node: Any) -> None:
        """Make `_accumulate` the node's last hook, since it consumes the gradient."""
        with self._lock:
            handle = node.metadata.get(_HANDLE_KEY)
            if handle:
                is_last = max(handle.hooks_dict_ref()) == handle.id
                if is_last:
                    return
                handle.remove()
            # Compiled autograd has to call the hook, whose side effects Dynamo cannot trace.
            hook = torch.compiler.disable(functools.partial(self._accumulate, node.variable))
            node.metadata[_HANDLE_KEY] = node.register_prehook(hook)

    def widened(self, grad: Tensor) -> Tensor:
        """Return `.grad` in float32, with the digits that the sum has kept."""
        total = self.total
        if total is None or not _is_dense_16_bit(grad) or total.shape != grad.shape:
            return widen(grad)
        return follow(total, grad)

    def _accumulate(self, param: Tensor, incoming: tuple[Tensor | None]) -> tuple[None] | None:
        """Add the gradient if AccumulateGrad would round the sum. The node then only runs its remaining hooks."""
        (new,) = incoming
        if new is None:
            return None
        with self._lock:
            grad = param.grad
            if grad is None or not _is_dense_16_bit(grad):
                self.total = None
                return None
            total = self.widened(grad).add_(dense(new))
            self.total = total
            if torch.is_grad_enabled():  # With create_graph=True, `.grad` needs the history of the sum.
                grad = grad + new
                param.grad = grad
            grad.detach().copy_(total.to_mkldnn(grad.dtype) if grad.is_mkldnn else total)
        return (None,)


def _is_dense_16_bit(grad: Tensor) -> bool:
    return grad.dtype in LOW_PRECISION and not grad.is_sparse


def _sum_of(param: Tensor) -> _GradientSum | None:
    return next((hook for hook in (param._backward_hooks or {}).values() if isinstance(hook, _GradientSum)), None)


def _widen_shard(param: Tensor) -> None:
    """FSDP2 adds to a shard's `.grad` outside autograd, so there `.grad` itself is float32."""
    if param.grad is not None and param.grad.dtype in LOW_PRECISION:
        param.grad_dtype = None
        param.grad = param.grad.float()


@functools.cache
def _follow_unsharding() -> None:
    """Without gradient sync, FSDP2 accumulates on a full-size parameter of its own, to which it offers no hook."""
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    torch_init = FSDPParam.init_unsharded_param

    @functools.wraps(torch_init)
    def init_unsharded_param(self: Any) -> None:
        torch_init(self)
        if not torch.compiler.is_compiling() and _sum_of(self.sharded_param):
            self._mkldnn_ext_node = accumulate_in_float32(self._unsharded_param)

    FSDPParam.init_unsharded_param = init_unsharded_param  # type: ignore[method-assign]


def _mark(param: Tensor) -> _GradientSum:
    required_grad = param.requires_grad
    param.requires_grad_()  # torch refuses hooks on a frozen parameter, which may thaw later.
    gradient_sum = _GradientSum()
    param.register_hook(gradient_sum)
    if is_distributed(param):
        param.register_post_accumulate_grad_hook(_widen_shard)
        _follow_unsharding()
    param.requires_grad_(required_grad)
    return gradient_sum


def accumulate_in_float32(param: Tensor) -> object:
    """Mark a parameter for the rest of its life, with effect whenever its dtype has 16 bits.

    The result is its AccumulateGrad node, or None. While the caller holds that, every operator's gradients of one
    backward pass add up in float32; otherwise only those of convolutions and linear layers do.
    """
    if is_lazy(param) or not param.is_floating_point() or not param.is_leaf:
        return None
    gradient_sum = _sum_of(param) or _mark(param)
    node = None
    if param.dtype in LOW_PRECISION and param.requires_grad:
        with torch.inference_mode(False), torch.enable_grad():
            node = param.view_as(param).grad_fn
        while node is not None and node.next_functions:  # An MKLDNN tensor's view has several nodes.
            node = node.next_functions[0][0]
        gradient_sum.attach(node)
    ops.sum_gradients_in_f32.default(param)
    return node


def take_gradient(param: Tensor) -> Tensor | None:
    """Return the gradient in float32 for an optimizer's step. Accumulation after that goes on from `.grad`."""
    gradient_sum = _sum_of(param) or _GradientSum()
    # Ranks that have averaged `.grad` must step on the same values, and each has a float32 sum of its own.
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        gradient_sum.total = None
    widened = None if param.grad is None else gradient_sum.widened(param.grad)
    gradient_sum.total = None
    return widened
