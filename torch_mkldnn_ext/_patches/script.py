"""torch.jit.script for converted models.

TorchScript compiles the model's source, which has no casts. For bf16 weights they are added to its graphs as torch's
own operators, so the saved program loads without this package. A graph does not know its dtypes, so each cast is
decided as it runs.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import Block, Graph, Node, Value
from torch.jit import _recursive, _script, _state

from .._forward import routed_forward
from .._native import is_foreign_function
from .._routing.casts import F32, PROMOTE, Cast, Policy, cast_to, common_dtypes, copied_back, layer_input
from .._routing.operator_table import CASTS, conventions_of

# TorchScript compiles the functions from here to `_rounded_like`, and they are inlined into the model's graphs.


def _no_tensors() -> list[Tensor]:
    return []


def _plus_optional(operands: list[Tensor], tensor: Tensor | None) -> list[Tensor]:
    if tensor is not None:
        operands.append(tensor)
    return operands


def _plus_list(operands: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
    return operands + tensors


def _length(tensors: list[Tensor]) -> int:
    return len(tensors)


def _cast_tensor(tensor: Tensor, dtypes: list[torch.dtype | None]) -> Tensor:
    return cast_to(tensor, dtypes[0])


def _cast_optional(tensor: Tensor | None, dtypes: list[torch.dtype | None]) -> Tensor | None:
    return None if tensor is None else cast_to(tensor, dtypes[0])


def _cast_list(tensors: list[Tensor], dtypes: list[torch.dtype | None]) -> list[Tensor]:
    return [cast_to(tensor, dtypes[i % len(dtypes)]) for i, tensor in enumerate(tensors)]


def _copy_back_if_modified(original: Tensor | None, copy: Tensor | None) -> None:
    if original is None or copy is None or original.dtype == copy.dtype:
        return
    if not torch.allclose(original.to(copy.dtype), copy, 0.0, 0.0, equal_nan=True):
        original.copy_(copy)


def _rounded_like(result: Tensor, first: Tensor) -> Tensor:
    return cast_to(result, torch.bfloat16) if first.dtype == torch.bfloat16 else result


_compiled = functools.cache(_script.script)  # torch 2.16 no longer exports it as torch.jit.script.


def _call(graph: Any, function: Callable[..., Any], *args: Value | str | int) -> Value:
    """Add `function(*args)` at the graph's insertion point."""
    values = [arg if isinstance(arg, Value) else graph.insertConstant(arg) for arg in args]
    result: Value = graph.insertGraph(_compiled(function).graph, values)[0]
    return result


# The types of operand that are cast, as TorchScript prints them.
_TENSOR, _TENSOR_LIST = "Tensor", "List[Tensor]"
_CASTERS: dict[str, Callable[..., Any]] = {
    _TENSOR: _cast_tensor,
    "Optional[Tensor]": _cast_optional,
    _TENSOR_LIST: _cast_list,
}


def _cast_of(node: Node) -> Cast | None:
    """Return the cast that a node needs, if any."""
    namespace, name = node.kind().split("::")
    if namespace != "aten":
        return F32 if is_foreign_function(namespace, name) else None
    cast = CASTS.get(node.kind())
    if cast is not None and cast.needs_weight and node.inputsAt(2).type() == torch.NoneType.get():
        return PROMOTE
    writes = "!)" in node.schema()  # A schema marks a written argument as in `Tensor(a!)`.
    if not writes:
        return cast
    schema = torch._C.parse_schema(node.schema())
    out_types = {str(argument.type) for argument in schema.arguments if argument.is_out}
    if _TENSOR_LIST in out_types or schema.overload_name == "dtype_out":
        return None  # Only single tensors are copied back, and `dtype_out` is told its result's dtype.
    return PROMOTE if out_types and (cast is None or cast.policy != Policy.F32) else cast


def _cast_operands(graph: Graph, node: Node, cast: Cast) -> dict[int, Value]:
    """Give the node casts of its tensors. Return the values that it had before, by their positions."""
    conventions = conventions_of(node.kind().removeprefix("aten::"))
    graph.setInsertPoint(node)
    if cast.is_layer:
        node.replaceInput(0, _call(graph, layer_input, node.inputsAt(0), node.inputsAt(1)))
    originals = {i: value for i, value in enumerate(node.inputs()) if str(value.type()) in _CASTERS}
    operands = _call(graph, _no_tensors)
    for value in originals.values():
        append = _plus_list if str(value.type()) == _TENSOR_LIST else _plus_optional
        operands = _call(graph, append, operands, value)
    calls = _call(graph, _length, originals[0]) if conventions.per_element else 1
    is_f32_policy, is_norm_policy = cast.policy == Policy.F32, cast.policy == Policy.NORM
    dtypes = _call(graph, common_dtypes, operands, is_f32_policy, is_norm_policy, conventions.in_place, calls)
    for i, value in originals.items():
        node.replaceInput(i, _call(graph, _CASTERS[str(value.type())], value, dtypes))
    return originals


def _add_casts(graph: Graph, node: Node, cast: Cast) -> None:
    schema = torch._C.parse_schema(node.schema())
    declared = schema.arguments
    originals = _cast_operands(graph, node, cast)

    # Copy back what the node has written to the casts.
    graph.setInsertPoint(_after(node))
    results = [(result, result.uses()) for result in node.outputs()]  # The code that is added here uses them too.
    is_foreign = not node.kind().startswith("aten::")
    written: list[Value] = []
    for i, value in originals.items():
        if str(value.type()) == _TENSOR_LIST:
            continue
        if str(value.type()) == _TENSOR and declared[i].is_write:
            written.append(_call(graph, copied_back, value, node.inputsAt(i)))
        elif is_foreign or declared[i].name.startswith("running_"):  # These may be written without a declaration.
            _call(graph, _copy_back_if_modified, value, node.inputsAt(i))

    # Later nodes get the written originals, and results in the right dtype.
    has_dtype = any(a.name == "dtype" and not node.inputsAt(i).node().mustBeNone() for i, a in enumerate(declared))
    for i, (result, uses) in enumerate(results):
        if schema.returns[i].is_write:
            replacement = written[i]
        elif cast.keeps_dtype and not has_dtype and str(result.type()) == _TENSOR:
            replacement = _call(graph, _rounded_like, result, originals[0])
        else:
            continue
        for use in uses:
            use.user.replaceInput(use.offset, replacement)


def _after(node: Node) -> Node:
    nodes = [*node.owningBlock().nodes(), node.owningBlock().returnNode()]
    return nodes[nodes.index(node) + 1]


def _nodes(block: Graph | Block) -> Iterator[Node]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _callee(node: Node) -> Any:
    """The function that a node calls, if it was compiled from Python source."""
    if node.kind() != "prim::CallFunction":
        return None
    return _state._python_cu.find_function(node.inputsAt(0).type().annotation_str)


def _inline_functions(graph: Graph) -> None:
    """Compiled functions, such as F.batch_norm, are shared with other models, so the casts go into copies of them."""
    calls = [node for node in _nodes(graph) if _callee(node) is not None]
    for node in calls:
        function, *args = node.inputs()
        graph.setInsertPoint(node)
        result = graph.insertGraph(_callee(node).graph, args)[0]
        node.output().replaceAllUsesWith(result)
        node.destroy()
        if not function.uses():
            function.node().destroy()
    if calls:  # The inlined code may call further functions.
        _inline_functions(graph)


def _add_casts_to_graph(graph: Graph) -> None:
    _inline_functions(graph)
    for node in list(_nodes(graph)):
        cast = _cast_of(node)
        if cast is not None:
            _add_casts(graph, node, cast)
    graph.setInsertPoint(graph.return_node())


def _add_casts_to_module(module: nn.Module, scripted: Any) -> None:
    compiled = scripted._c
    methods = [compiled._get_method(name) for name in compiled._method_names()]
    for function in (*methods, *compiled._get_forward_hooks(), *compiled._get_forward_pre_hooks()):
        _add_casts_to_graph(function.graph)
    for name, child in module._modules.items():
        # A child that was scripted before shares its graphs with its other users.
        if child is not None and not isinstance(child, torch.jit.ScriptModule) and name in scripted._modules:
            _add_casts_to_module(child, scripted._modules[name])


def _has_bf16_weights(model: nn.Module) -> bool:
    converted = [module for module in model.modules() if routed_forward(module) is not None]
    return any(p.dtype == torch.bfloat16 for module in converted for p in module.parameters(recurse=False))


@contextlib.contextmanager
def _users_forwards(model: nn.Module) -> Iterator[None]:
    """Take our `forward` off each module, since TorchScript looks up names in a function's globals. The mark stays."""
    taken = {}
    try:
        for module in model.modules():
            mark = routed_forward(module)
            if mark is not None and mark.is_forward_of(module):
                taken[module] = vars(module).pop("forward")
                if mark.replaced is not None:
                    vars(module)["forward"] = mark.replaced
        yield
    finally:
        for module, forward in taken.items():
            vars(module)["forward"] = forward


_torch_create = _recursive.create_script_module


@functools.wraps(_torch_create)
def _create(nn_module: nn.Module, stubs_fn: Any, share_types: bool = True, is_tracing: bool = False) -> Any:
    if is_tracing or isinstance(nn_module, torch.jit.RecursiveScriptModule):
        return _torch_create(nn_module, stubs_fn, share_types, is_tracing)
    needs_casts = _has_bf16_weights(nn_module)
    with _users_forwards(nn_module):
        # Modules of one class usually share their graphs, and the casts must not reach other models.
        scripted = _torch_create(nn_module, stubs_fn, share_types and not needs_casts)
    if needs_casts:
        _add_casts_to_module(nn_module, scripted)
    return scripted


_recursive.create_script_module = _create
