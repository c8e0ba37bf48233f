"""What becomes of a graph that Dynamo has captured from a converted model.

Inductor's norms and activations take several times as long as ours, which hide inside the convolutions. So a graph
that is mostly convolutions runs as a converted model does. Any other goes to the user's backend, with our convolutions.
"""

import itertools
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
_FLAGS = "mkldnn_ext_flags"  # in the `meta` of each convolution of a converted module
_PRODUCTS = (torch.nn.functional.linear, torch.matmul, torch.mm, torch.bmm, operator.matmul, "matmul", "mm", "bmm")


def _sizes(node: fx.Node) -> list[int]:
    return [size if isinstance(size, int) else size.node.hint or 1 for size in node.meta["example_value"].shape]


def _multiplications(node: fx.Node) -> int:
    """Of a convolution, a matrix product or an attention."""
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
    tensors = [value for node in graph.nodes if isinstance(value := node.meta.get("example_value"), Tensor)]
    if any(not tensor.is_cpu or tensor.dtype in (torch.float16, torch.float64) for tensor in tensors if tensor.dim()):
        return False
    if any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in graph.nodes):
        return False  # some of them are slow unless they are compiled
    ours = sum(_multiplications(node) for node in graph.nodes if _FLAGS in node.meta)
    return 2 * ours >= sum(map(_multiplications, graph.nodes))


def _is_default(compiler: Any) -> bool:
    """Whether torch.compile was given no backend, mode or options."""
    compiler = getattr(getattr(compiler, "__self__", None), "backend_compile_fn", compiler)  # under DDP
    chosen = getattr(compiler, "_torchdynamo_orig_backend", compiler)
    return isinstance(chosen, torch._TorchCompileInductorWrapper) and not chosen.config


class _Backend:
    def __init__(self, given: _Compiler) -> None:
        self.given, self.__name__ = given, getattr(given, "__name__", "torch_mkldnn_ext")

    def __call__(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        if _is_default(self.given) and _suits_our_fusion(module.graph):

            def run(*args: Any) -> Any:
                native.set_bf16_weights(False)  # the graph holds its casts
                outputs = native.call_routed(module.forward, args, {}, False, None)
                untag([leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)])
                return outputs

            return run
        for part in module.modules():
            if isinstance(part, fx.GraphModule):
                for node in part.graph.nodes:
                    if _FLAGS in node.meta:
                        node.target = lowered(node.target, node.meta[_FLAGS])
                part.recompile()
        return self.given(module, example_inputs)


def claim_convolution(winograd: bool, onednn: bool) -> None:
    """Dynamo calls this while it traces, just after a convolution, and guards on the arguments."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output: Any = InstructionTranslator.current_tx().output
    traced = (node for node in reversed(output.current_tracer.graph.nodes) if node.target in CONVOLUTIONS + TRANSPOSED)
    for node in itertools.islice(traced, 1):
        node.meta[_FLAGS] = winograd, onednn
    if not isinstance(output.compiler_fn, _Backend):
        output.compiler_fn = _Backend(output.compiler_fn)
