"""Judges each operator of a model and of its loss, by repeating it on our kernels and on stock's with equal operands.

Both get the script's real operands, and one random gradient for the output. So no error passes from one layer to the
next, and a training run that amplifies rounding can neither hide a fault nor fake one.
"""

import collections
import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import get_torch_function_mode_stack, set_torch_function_mode_stack
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from ..._native import KEYS
from ..._routing.operator_table import conventions_of
from ..report.modules import unused_name
from ..tensors import float_tensors, relative_distance
from ..training import nesting, unobserved

# The largest relative L2 distance that passes. Each is at least twice the limit of one operator in docs/numerics.md.
_LIMITS = {"f32": 1e-3, "tf32": 5e-3, "bf16": 2e-2}
_STOCK_ERROR_FACTOR = 4  # A distance above the limit is a fault only if it is this many times stock's own error.
_PERTURBATION = 2.0**-16  # This relative change of f32 operands shows whether a result is all rounding error.
_MAX_EQUAL_CALLS = 2  # Of equal calls by one module, as in a loop over time, only the first few are judged.
# These are the starts of the names of functions that compute nothing, leave a result undefined or have side effects.
_SKIPPED = re.compile("__get|__set|__deepcopy|detach|re(quires|size|tain|gister)|empty|new|set_|share_|grad|backward")
_ROUTING = torch._C.DispatchKeySet(KEYS[0])
_LOSS = "the loss"  # This is the name of the layer for all that runs outside modules.
_OUTPUT = -1  # This is the output's key among an operator's results. A gradient's key is its operand's position.


def _distance(got: Tensor, expected: Tensor) -> float | None:
    """Returns None where there is no evidence: stock has NaNs, or neither side has a finite value but zero."""
    distance = relative_distance([got], [expected])
    is_blank = distance == 0 and not expected.nan_to_num(0, 0, 0).any()
    return None if is_blank or expected.isnan().any() else distance


def _is_repeatable(function: Any, operands: list[Any]) -> bool:
    is_operator = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    if is_operator and not str(function).startswith(("aten.", "torchvision.")):
        return False
    if torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return False
    tensors: list[Any] = [operand for operand in operands if isinstance(operand, Tensor)]
    is_plain = all(t.is_cpu and t.layout == torch.strided and not t._python_dispatch for t in tensors)
    return is_plain and bool(float_tensors(tensors)) and not any(isinstance(o, torch.Generator) for o in operands)


def _our_operand(tensor: Tensor) -> Tensor:
    """The clone of a lazy tensor is lazy, so that the kernel fuses as it does in the script."""
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def _stock_operand(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    copy = torch.empty_like(tensor, dtype=dtype if tensor.is_floating_point() else None)
    copy.copy_(tensor.detach().clone())  # Reading a clone leaves the script's own tensor lazy.
    if copy.dtype == dtype == torch.float64:
        copy *= 1 + _PERTURBATION * torch.randn(copy.shape, generator=torch.Generator().manual_seed(1))
    return copy.requires_grad_(tensor.requires_grad).clone()


def _repeat(function: Any, arguments: Any, copy: Callable[[Tensor], Tensor]) -> dict[int, Tensor]:
    """Returns the results for copies of the operands. The random generator and any checkpoint stay as they were."""
    neutral_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    is_hooked = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    with torch.random.fork_rng(devices=[]), neutral_hooks if is_hooked else contextlib.nullcontext():
        args, kwargs = pytree.tree_map_only(Tensor, copy, arguments)
        edges = {  # They are taken first, because an operator that writes to an operand gives it a new edge.
            position: torch.autograd.graph.get_gradient_edge(operand)
            for position, operand in enumerate(pytree.tree_leaves((args, kwargs)))
            if isinstance(operand, Tensor) and operand.requires_grad
        }
        outputs = float_tensors(function(*args, **kwargs))
        results = {}
        if roots := [output for output in outputs if output.requires_grad]:
            generator = torch.Generator().manual_seed(0)
            root_gradients = [torch.randn(root.shape, generator=generator, dtype=torch.bfloat16) for root in roots]
            with torch.autocast("cpu", enabled=False), unobserved():
                gradients = torch.autograd.grad(roots, list(edges.values()), root_gradients, allow_unused=True)
            results = {key: value.to_dense() for key, value in zip(edges, gradients, strict=True) if value is not None}
        return {_OUTPUT: torch.cat([output.detach().flatten() for output in outputs])} | results


def _precision(tensors: list[Tensor]) -> str:
    """Returns the coarsest precision in which an operator on these tensors may compute."""
    allowed = {torch._C._get_fp32_precision_getter("mkldnn", operator) for operator in ("conv", "matmul")}
    if "bf16" in allowed or any(tensor.element_size() < 4 for tensor in tensors):
        return "bf16"
    return "tf32" if "tf32" in allowed else "f32"


def _distances(function: Any, arguments: Any) -> tuple[dict[int, float | None], float]:
    """Returns the distance of each of our results from stock's, and the limit of all of them."""
    try:
        with torch._C._ExcludeDispatchKeyGuard(_ROUTING):
            stock = _repeat(function, arguments, _stock_operand)
    except (RuntimeError, ValueError, TypeError):  # The operator may have no derivative.
        return {}, 0
    ours = _repeat(function, arguments, _our_operand)
    precision = _precision(float_tensors([arguments, stock[_OUTPUT]]))
    limit = _LIMITS[precision]
    with torch._C._ExcludeDispatchKeyGuard(_ROUTING), torch.autocast("cpu", enabled=False):
        ours |= {key: torch.zeros_like(stock[key]) for key in stock.keys() - ours.keys()}
        distances = {key: _distance(ours[key], stock[key]) for key in stock}
        if suspects := {key: distance for key, distance in distances.items() if distance and distance > limit}:
            # Stock has errors too, so a wider dtype decides which side is off, if the operator takes that dtype.
            wider = torch.float32 if precision == "bf16" else torch.float64
            with contextlib.suppress(RuntimeError):
                exact = _repeat(function, arguments, functools.partial(_stock_operand, dtype=wider))
                for key, distance in suspects.items():
                    our_error = _distance(ours[key], exact[key])
                    if our_error is None or our_error <= limit:
                        distances[key] = our_error
                    elif distance <= _STOCK_ERROR_FACTOR * (_distance(exact[key], stock[key]) or 0):
                        distances[key] = None
    return distances, limit


def _share_of_limit(row: dict[str, Any]) -> float:
    return -1 if row["difference"] is None else float(row["difference"] / row["limit"])


class Judge(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.worst: dict[tuple[str, str, str], dict[str, Any]] = {}  # It has a row for each layer, operator and result.
        self.weighted_layers: set[tuple[str, str]] = set()  # A verdict needs evidence from these layers and operators.
        self._names = WeakIdKeyDictionary()  # It holds modules and parameters.

    def start(self, model: nn.Module | None) -> None:
        """Judges this thread's operators from now on: those of the model's call, or without a model those of a loss."""
        if model is not None and model not in self._names:
            root = unused_name(model, set(self._names.values()))
            self._names.update({module: name for name, module in model.named_modules(prefix=root)})
            self._names.update({value: name.rpartition(".")[2] for name, value in model.named_parameters()})
        self._is_in_loss, self._is_grad_enabled = model is None, torch.is_grad_enabled()
        self._calls: collections.Counter[object] = collections.Counter()
        # The script's own modes may end before this one, so it goes below them. A default device must stay lowest.
        default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        modes = get_torch_function_mode_stack()
        modes.insert(int(default_device in modes), self)
        set_torch_function_mode_stack(modes)

    def stop(self) -> None:
        """Within `backward`, torch holds this mode and puts it back afterwards. It then idles until the next `stop`."""
        self._is_in_loss = False
        set_torch_function_mode_stack([mode for mode in get_torch_function_mode_stack() if mode is not self])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        is_idle = torch.compiler.is_compiling() or not (nesting.modules or self._is_in_loss)
        if is_idle or _SKIPPED.match(name := getattr(func, "__name__", "")):
            return func(*args, **kwargs)
        if kwargs.get("inplace") or name.startswith("__i") or conventions_of(name).in_place:
            self._judge(func, name, (args, kwargs))
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            given = {id(tensor._base if tensor._is_view() else tensor) for tensor in float_tensors([args, kwargs])}
            returned = {id(tensor._base if tensor._is_view() else tensor) for tensor in float_tensors(result)}
        if returned - given:  # A view of an operand computes nothing.
            self._judge(func, name, (args, kwargs))
        return result

    def _judge(self, function: Any, name: str, arguments: Any) -> None:
        operands = pytree.tree_leaves(arguments)
        layer = next((self._names[m] for m in reversed(nesting.modules) if m in self._names), _LOSS)
        # A reentrant checkpoint turns gradients off for the part of a model that it will train later.
        with torch._C.DisableTorchFunction(), torch.set_grad_enabled(self._is_grad_enabled):
            if not _is_repeatable(function, operands):
                return
            signature = layer, name, *(id(t) if t in self._names else t.shape for t in float_tensors(operands))
            self._calls[signature] += 1
            if self._calls[signature] > _MAX_EQUAL_CALLS:
                return
            distances, limit = _distances(function, arguments)
        parameters = {i: self._names[o] for i, o in enumerate(operands) if isinstance(o, Tensor) and o in self._names}
        has_weight = conventions_of(name).is_weighted_layer
        labels = dict(enumerate(["input", "weight", "bias"] if has_weight else ["input"])) | parameters
        for key, distance in distances.items():
            result = "output" if key == _OUTPUT else labels.get(key, f"operand {key}") + " gradient"
            row = {"layer": layer, "operator": name, "result": result, "difference": distance, "limit": limit}
            self.worst[layer, name, result] = max(self.worst.get((layer, name, result), row), row, key=_share_of_limit)
            if (has_weight or parameters) and layer != _LOSS:
                self.weighted_layers.add((layer, name))

    def findings(self) -> dict[str, Any]:
        """Returns the verdict, and the results that are furthest from stock's."""
        rows = [row for row in self.worst.values() if row["difference"] is not None]
        rows.sort(key=_share_of_limit, reverse=True)
        wrong = [row for row in rows if row["difference"] > row["limit"]]
        # A loss can disagree, but it is no evidence that the model agrees.
        layers = self.weighted_layers or {key[:2] for key in self.worst if key[0] != _LOSS}
        unjudged = layers & {key[:2] for key, row in self.worst.items() if row["difference"] is None}
        return {
            "verdict": "disagree" if wrong else "agree" if 2 * len(unjudged) < len(layers) else "undecided",
            "judged_results": len(rows),
            "differences": wrong or rows[:1],
            "unjudged_layers": sorted({layer for layer, _ in unjudged}),
        }
