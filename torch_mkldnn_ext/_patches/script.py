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
from .._routing.casts import F32, PROMOTE, Cast, cast_to, common_dtypes, copied_back, layer_input
from .._routing.operator_table import CASTS

# The functions up to `_narrowed` are compiled by TorchScript, and inlined.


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


def _narrowed(result: Tensor, first: Tensor) -> Tensor:
    return cast_to(result, torch.bfloat16) if first.dtype == torch.bfloat16 else result


_compiled = functools.cache(_script.script)  # which torch 2.16 no longer exports


def _call(graph: Any, function: Callable[..., Any], *args: Value | str | int) -> Value:
    """Add `function(*args)` at the graph's insertion point."""
    values = [arg if isinstance(arg, Value) else graph.insertConstant(arg) for arg in args]
    result: Value = graph.insertGraph(_compiled(function).graph, values)[0]
    return result


_CASTERS: dict[str, Callable[..., Any]] = {
    "Tensor": _cast_tensor,
    "Optional[Tensor]": _cast_optional,
    "List[Tensor]": _cast_list,
}


def _cast_of(node: Node) -> Cast | None:
    namespace, name = node.kind().split("::")
    if namespace != "aten":
        return F32 if is_foreign_function(namespace, name) else None
    if name.endswith("layer_norm") and node.inputsAt(2).type() == torch.NoneType.get():
        return PROMOTE  # its backward refuses an f32 bias without a weight
    cast = CASTS.get(node.kind())
    if "!)" not in node.schema():
        return cast
    schema = torch._C.parse_schema(node.schema())
    outs = {str(argument.type) for argument in schema.arguments if argument.is_out}
    if "List[Tensor]" in outs or schema.overload_name == "dtype_out":
        return None  # only single tensors are copied back
    return PROMOTE if outs and (cast is None or cast.policy != "f32") else cast


def _add_casts(graph: Graph, node: Node, cast: Cast) -> None:
    schema = torch._C.parse_schema(node.schema())
    declared = schema.arguments
    graph.setInsertPoint(node)
    if cast.is_layer:
        node.replaceInput(0, _call(graph, layer_input, node.inputsAt(0), node.inputsAt(1)))
    given = {i: value for i, value in enumerate(node.inputs()) if str(value.type()) in _CASTERS}
    operands = _call(graph, _no_tensors)
    for value in given.values():
        operands = _call(graph, _plus_list if str(value.type()) == "List[Tensor]" else _plus_optional, operands, value)
    calls = _call(graph, _length, given[0]) if node.kind().startswith("aten::_foreach_") else 1
    dtypes = _call(graph, common_dtypes, operands, cast.policy, node.kind().endswith("_"), calls)
    for i, value in given.items():
        node.replaceInput(i, _call(graph, _CASTERS[str(value.type())], value, dtypes))

    graph.setInsertPoint(_after(node))
    results = [(result, result.uses()) for result in node.outputs()]
    written: list[Value] = []
    for i, value in given.items():
        if str(value.type()) == "List[Tensor]":
            continue
        if str(value.type()) == "Tensor" and declared[i].is_write:
            written.append(_call(graph, copied_back, value, node.inputsAt(i)))
        elif declared[i].name.startswith("running_") or not node.kind().startswith("aten::"):
            _call(graph, _copy_back_if_modified, value, node.inputsAt(i))
    has_dtype = any(a.name == "dtype" and not node.inputsAt(i).node().mustBeNone() for i, a in enumerate(declared))
    for i, (result, uses) in enumerate(results):
        if schema.returns[i].is_write:
            replacement = written[i]
        elif cast.keeps_dtype and not has_dtype and str(result.type()) == "Tensor":
            replacement = _call(graph, _narrowed, result, given[0])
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
    while calls := [(node, callee) for node in _nodes(graph) if (callee := _callee(node)) is not None]:
        for node, callee in calls:
            function, *args = node.inputs()
            graph.setInsertPoint(node)
            node.output().replaceAllUsesWith(graph.insertGraph(callee.graph, args)[0])
            node.destroy()
            if not function.uses():
                function.node().destroy()


def _add_casts_to_graph(graph: Graph) -> None:
    _inline_functions(graph)
    for node in list(_nodes(graph)):
        if cast := _cast_of(node):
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
            if (own := routed_forward(module)) is not None and own.is_forward_of(module):
                taken[module] = vars(module).pop("forward")
                if own.replaced is not None:
                    vars(module)["forward"] = own.replaced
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
        # A shared type's graphs serve other models too.
        scripted = _torch_create(nn_module, stubs_fn, share_types and not needs_casts)
    if needs_casts:
        _add_casts_to_module(nn_module, scripted)
    return scripted


_recursive.create_script_module = _create
