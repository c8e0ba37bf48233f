"""What becomes of a graph that Dynamo has captured from a converted model.

Inductor's norms and activations take several times as long as ours, which hide inside the convolutions. So a graph
that is mostly convolutions runs as a converted model does. Any other goes to the user's backend, with our convolutions.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from .._native import native, untag
from .lowering import CONVOLUTIONS, TRANSPOSED, lowered

_Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
_FLAGS = "mkldnn_ext_flags"  # the key in a node's `meta` that marks a claimed convolution, and holds its flags
_PRODUCTS = (torch.nn.functional.linear, torch.matmul, torch.mm, torch.bmm, operator.matmul, "matmul", "mm", "bmm")


def _sizes(node: fx.Node) -> list[int]:
    """The sizes of a node's result. A symbolic size counts as its value in this trace."""
    return [size if isinstance(size, int) else size.node.hint or 1 for size in node.meta["example_value"].shape]


def _multiplications(node: fx.Node) -> int:
    """Count the multiplications of a convolution, a matrix product or an attention. Any other node has none."""
    operands = [value for value in (*node.args, *node.kwargs.values()) if isinstance(value, fx.Node)]
    if node.target in (*CONVOLUTIONS, *TRANSPOSED):
        image = operands[0] if node.target in TRANSPOSED else node
        return math.prod(_sizes(image)) * math.prod(_sizes(operands[1])[1:])
    if node.target in _PRODUCTS and node.op != "placeholder":
        return math.prod(_sizes(node)) * _sizes(operands[0])[-1]
    if node.target is torch.nn.functional.scaled_dot_product_attention:
        return 2 * math.prod(_sizes(node)) * _sizes(operands[1])[-2]
    return 0


def _suits_our_fusion(graph: fx.Graph) -> bool:
    """Whether our kernels can take the graph's tensors, and claimed convolutions do at least half of its work."""
    values = [node.meta.get("example_value") for node in graph.nodes]
    tensors = [value for value in values if isinstance(value, Tensor) and value.dim() > 0]
    if any(not tensor.is_cpu or tensor.dtype in (torch.float16, torch.float64) for tensor in tensors):
        return False
    if any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in graph.nodes):
        return False  # some of them are slow unless they are compiled
    ours = sum(_multiplications(node) for node in graph.nodes if _FLAGS in node.meta)
    return 2 * ours >= sum(map(_multiplications, graph.nodes))


def _is_default(compiler: Any) -> bool:
    """Whether torch.compile was given no backend, mode or options."""
    ddp_optimizer = getattr(compiler, "__self__", None)  # Under DDP, a method of this object wraps the backend.
    compiler = getattr(ddp_optimizer, "backend_compile_fn", compiler)
    chosen = getattr(compiler, "_torchdynamo_orig_backend", compiler)
    return isinstance(chosen, torch._TorchCompileInductorWrapper) and not chosen.config


def _run_eagerly(module: fx.GraphModule) -> Callable[..., Any]:
    """Return a function that runs the graph as a converted model."""

    def run(*args: Any) -> Any:
        native.set_bf16_weights(False)  # The graph holds its casts already.
        outputs = native.call_routed(module.forward, args, {}, False, None)
        untag([leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)])
        return outputs

    return run


def _lower_claimed_convolutions(module: fx.GraphModule) -> None:
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                if _FLAGS in node.meta:
                    node.target = lowered(node.target, node.meta[_FLAGS])
            part.recompile()


class _Backend:
    """Stands in front of the user's backend, for one graph that has claimed convolutions."""

    def __init__(self, users_backend: _Compiler) -> None:
        self.users_backend = users_backend
        self.__name__ = getattr(users_backend, "__name__", "torch_mkldnn_ext")

    def __call__(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        if _is_default(self.users_backend) and _suits_our_fusion(module.graph):
            return _run_eagerly(module)
        _lower_claimed_convolutions(module)
        return self.users_backend(module, example_inputs)


def graph_being_traced() -> Any:
    """Dynamo's OutputGraph for the trace that is running."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def claim_convolution(winograd: bool, onednn: bool) -> None:
    """Dynamo calls this while it traces, just after a convolution, and guards on the arguments."""
    graph = graph_being_traced()
    for node in reversed(graph.current_tracer.graph.nodes):
        if node.target in CONVOLUTIONS + TRANSPOSED:
            node.meta[_FLAGS] = winograd, onednn
            break
    if not isinstance(graph.compiler_fn, _Backend):
        graph.compiler_fn = _Backend(graph.compiler_fn)
