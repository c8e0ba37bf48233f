"""Judges each operator that a model calls, by repeating it on our kernels and on stock's with equal operands.

Both get the script's real operands, and one random gradient for the output. So no error passes from one layer to the
next, and a training run that amplifies rounding can neither hide a fault nor fake one.
"""

import collections
import contextlib
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from ..._native import KEYS
from ..report.modules import unused_name
from ..tensors import float_tensors
from ..training import nesting

# The largest relative L2 distance that passes. Each is at least twice the limit of one operator in docs/numerics.md.
_LIMITS = {"f32": 1e-3, "tf32": 5e-3, "bf16": 2e-2}
_SLACK = 4  # a distance beyond the limit is a fault only if it is so many times stock's own error
_NUDGE = 2.0**-16  # the relative change of f32 operands that shows whether a result is all rounding error
_REPEATS = 2  # of equal calls by one module, as in a loop over time
# Functions that compute nothing, leave their result undefined or have side effects, by the start of their names.
_NOT_JUDGED = re.compile(
    "__get|__set|__deepcopy|detach|re(quires|size|tain|gister)|empty|new|set_|share_|grad|backward"
)
_ROUTING = torch._C.DispatchKeySet(KEYS[0])

Results = dict[int | None, Tensor]  # the outputs under None, and each gradient under its operand's position


def _distance(got: Tensor, expected: Tensor) -> float | None:
    """Relative, in the L2 norm. It is None where there is no evidence: stock has NaNs, or both sides have zeros."""
    if got.shape != expected.shape:
        return math.inf
    if expected.isnan().any():
        return None
    gap = torch.where(got == expected, 0, got.double() - expected).norm().nan_to_num(math.inf, math.inf).item()
    size = expected.nan_to_num(0, 0, 0).double().norm().item()
    return gap / size if size else math.inf if gap else None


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
    if type(tensor) is nn.Parameter and tensor.requires_grad and torch.is_grad_enabled() and not tensor._backward_hooks:
        return tensor  # autograd forbids a write to it
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def _stock_operand(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    copy = torch.empty_like(tensor, dtype=dtype if tensor.is_floating_point() else None).copy_(tensor.detach().clone())
    if copy.dtype == dtype == torch.float64:
        copy *= 1 + _NUDGE * torch.randn(copy.shape, generator=torch.Generator().manual_seed(1))
    return copy.requires_grad_(tensor.requires_grad).clone()


def _repeat(call: Callable[[list[Any]], Any], operands: list[Any], copy: Callable[[Tensor], Tensor]) -> Results:
    """Leaves the operands, the random generator and any enclosing checkpoint as they were."""
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    is_hooked = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    with torch.random.fork_rng(devices=[]), unhooked if is_hooked else contextlib.nullcontext():
        copies = [copy(operand) if isinstance(operand, Tensor) else operand for operand in operands]
        trained = [i for i, operand in enumerate(copies) if isinstance(operand, Tensor) and operand.requires_grad]
        edges = [torch.autograd.graph.get_gradient_edge(copies[i]) for i in trained]  # before a write moves them
        outputs = float_tensors(call(copies))
        results: Results = {}
        if roots := [output for output in outputs if output.requires_grad]:
            generator = torch.Generator().manual_seed(0)
            weights = [torch.randn(root.shape, generator=generator, dtype=torch.bfloat16) for root in roots]
            with torch.autocast("cpu", enabled=False):
                gradients = torch.autograd.grad(roots, edges, weights, allow_unused=True)
            results = {i: found.to_dense() for i, found in zip(trained, gradients, strict=True) if found is not None}
        return {None: torch.cat([output.detach().flatten() for output in outputs])} | results


def _precision(tensors: list[Tensor]) -> str:
    """The coarsest in which an operator on these tensors may compute."""
    allowed = {torch._C._get_fp32_precision_getter("mkldnn", operator) for operator in ("conv", "matmul")}
    if "bf16" in allowed or any(tensor.element_size() < 4 for tensor in tensors):
        return "bf16"
    return "tf32" if "tf32" in allowed else "f32"


def _errors(call: Callable[[list[Any]], Any], operands: list[Any]) -> dict[int | None, tuple[float | None, float]]:
    """The distance of each result from stock's, and its limit."""
    try:
        with torch._C._ExcludeDispatchKeyGuard(_ROUTING):
            stock = _repeat(call, operands, _stock_operand)
    except (RuntimeError, ValueError, TypeError):  # as when an operator has no derivative
        return {}
    found = _repeat(call, operands, _our_operand)
    precision = _precision(float_tensors([*operands, stock[None]]))
    with torch._C._ExcludeDispatchKeyGuard(_ROUTING), torch.autocast("cpu", enabled=False):
        ours = {key: found[key] if key in found else torch.zeros_like(value) for key, value in stock.items()}
        errors, limit = {key: _distance(ours[key], stock[key]) for key in stock}, _LIMITS[precision]
        if suspects := {key: error for key, error in errors.items() if error and error > limit}:
            # Stock has errors too, so a wider dtype decides which side is off.
            wider = torch.float32 if precision == "bf16" else torch.float64
            with contextlib.suppress(RuntimeError):  # the operator may not take that dtype
                exact = _repeat(call, operands, lambda tensor: _stock_operand(tensor, wider))
                for key, error in suspects.items():
                    if (own_error := _distance(ours[key], exact[key])) is None or own_error <= limit:
                        errors[key] = own_error
                    elif error <= _SLACK * (_distance(exact[key], stock[key]) or 0):
                        errors[key] = None
    return {key: (error, limit) for key, error in errors.items()}


class Judge(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # For each layer, operator and result: the largest distance so far, and its limit.
        self.errors: dict[tuple[str, str, str], tuple[float | None, float]] = {}
        self.weighted: set[tuple[str, str]] = set()  # the layers and operators with weights, which must give evidence
        self._names = WeakIdKeyDictionary()  # of modules and parameters

    def watch(self, model: nn.Module) -> "Judge":
        """Prepares for one call of an outermost module."""
        if model not in self._names:
            root = unused_name(model, set(self._names.values()))
            self._names.update({module: name for name, module in model.named_modules(prefix=root)})
            self._names.update({value: name.rpartition(".")[2] for name, value in model.named_parameters()})
        self._trains = torch.is_grad_enabled()
        self._calls: collections.Counter[object] = collections.Counter()
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or _NOT_JUDGED.match(name := getattr(func, "__name__", "")):
            return func(*args, **kwargs)
        if kwargs.get("inplace") or name.startswith("__i") or (name.endswith("_") and not name.endswith("__")):
            self._judge(func, name, args, kwargs)
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            given = {id(tensor._base if tensor._is_view() else tensor) for tensor in float_tensors([args, kwargs])}
            is_computed = any(id(t._base if t._is_view() else t) not in given for t in float_tensors(result))
        if is_computed:
            self._judge(func, name, args, kwargs)
        return result

    def _judge(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        operands, structure = pytree.tree_flatten((args, kwargs))

        def call(copies: list[Any]) -> Any:
            args, kwargs = pytree.tree_unflatten(copies, structure)
            return function(*args, **kwargs)

        # A reentrant checkpoint turns gradients off for the part of a model that it will train later.
        with torch._C.DisableTorchFunction(), torch.set_grad_enabled(self._trains):
            if not _is_repeatable(function, operands):
                return
            layer = next((self._names[module] for module in reversed(nesting.modules) if module in self._names), "")
            parameters = {
                i: self._names[o] for i, o in enumerate(operands) if isinstance(o, Tensor) and o in self._names
            }
            signature = layer, name, *(id(t) if t in self._names else t.shape for t in float_tensors(operands))
            self._calls[signature] += 1
            errors = _errors(call, operands) if self._calls[signature] <= _REPEATS else {}
        has_weight = name.startswith(("conv", "linear"))
        labels = dict(enumerate(["input", "weight", "bias"] if has_weight else ["input"])) | parameters
        if errors and (has_weight or parameters):
            self.weighted.add((layer, name))
        for position, (error, limit) in errors.items():
            result = "output" if position is None else f"{labels.get(position, f'operand {position}')} gradient"
            worst, its_limit = self.errors.get((layer, name, result), (None, limit))
            if worst is None or (error is not None and error / limit > worst / its_limit):
                self.errors[layer, name, result] = error, limit

    def findings(self) -> dict[str, Any]:
        """The verdict, and the results that are furthest from stock's."""
        rows: list[dict[str, Any]] = [
            {"layer": layer, "operator": operator, "result": result, "difference": error, "limit": limit}
            for (layer, operator, result), (error, limit) in self.errors.items()
            if error is not None
        ]
        rows.sort(key=lambda row: -row["difference"] / row["limit"])
        wrong = [row for row in rows if row["difference"] > row["limit"]]
        layers = self.weighted or {key[:2] for key in self.errors}
        unjudged = layers & {key[:2] for key, (error, _) in self.errors.items() if error is None}
        return {
            "verdict": "disagree" if wrong else "agree" if 2 * len(unjudged) < len(layers) else "undecided",
            "judged_results": len(rows),
            "differences": wrong or rows[:1],
            "unjudged_layers": sorted({layer for layer, _ in unjudged}),
        }
