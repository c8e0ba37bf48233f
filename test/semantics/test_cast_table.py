"""The table of casts against torch's databases: whatever works in f32 works on bf16 and on mixed operands."""

import copy
import functools
import random

import pytest
import torch
from helpers import BF16, F32, Lambda, sample_inputs
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import torch_mkldnn_ext as ext
from torch_mkldnn_ext._compile import _Precision
from torch_mkldnn_ext._routing.operator_table import CASTS
from torch_mkldnn_ext._versions import TRANSIENT_OPERATORS

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLES = 2  # for each operator, drawn from all that it has
# A relative tolerance, and the smallest magnitude that it is applied to.
ONE_OPERATOR = 1e-2, 1e-4  # as docs/numerics.md promises for bf16
SEVERAL_CASTS = 5e-2, 0.2  # for Python code that rounds after each of its operators
CHAINS = ("linear_cross_entropy", "lowrank", "multi_head_attention", "MultiheadAttention", "Transformer")
MODEL = ext.to_mkldnn(Lambda(lambda _, call: call()), BF16)
LEFT_OUT = {
    "linalg.pinv.singular",  # it makes its singular matrix by a product, which bf16 rounds to a regular one
    "view_as_complex",  # no view of bf16 memory is complex, and a copy would lose what is written through it
    *(
        "empty",
        "empty_like",
        "empty_permuted",
        "empty_strided",
        "new_empty",
        "new_empty_strided",
        "resize_",
        "resize_as_",
    ),  # their values are arbitrary
}
# The first two draw other random numbers in bf16. Attention on these samples magnifies the rounding of its scores.
NOT_COMPARABLE = ("normal", "uniform", "nn.functional.multi_head_attention_forward")
FOREACH = [
    op
    for kind in ("unary", "binary", "pointwise", "reduce", "other")
    for op in getattr(database, f"foreach_{kind}_op_db")
]


def traced(call):
    """As torch.export and torch.compile see it."""
    with _Precision(bf16_weights=True):
        return call()


def is_f32(value):
    return torch.is_tensor(value) and value.dtype == F32


def loss_of(result):
    weights = torch.arange(result.numel()).view(result.shape).cos().to(BF16).float()
    return ((result.abs() if result.is_complex() else result) * weights).sum()


def outcome(function, operands, low, backward, run=lambda call: call()):
    """The results and gradients, with the f32 operands at the positions `low` in bf16. All hold bf16's values."""
    leaves, structure = tree_flatten(operands)
    for i, leaf in enumerate(leaves):
        if is_f32(leaf):
            leaves[i] = (
                leaf.detach().to(BF16).to(BF16 if i in low else F32).requires_grad_(backward and leaf.requires_grad)
            )
        elif torch.is_tensor(leaf):
            leaves[i] = leaf.detach().clone()
    args, kwargs = tree_unflatten(leaves, structure)
    torch.default_generator.manual_seed(0)
    results = tree_leaves(run(lambda: function(*args, **kwargs)))
    losses = [loss_of(t.to_dense()) for t in results if torch.is_tensor(t) and t.requires_grad]
    inputs = [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.requires_grad]
    return [*results, *(torch.autograd.grad(losses, inputs, allow_unused=True) if losses and inputs else ())]


def on_stock(*args):
    try:
        return outcome(*args)
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
        return None


def agrees(got, expected, tolerance=0, floor=0):
    """Element by element. A sum in bf16 may cancel, so the tolerance also counts from the largest value."""
    if not torch.is_tensor(expected):
        return got == expected or (got != got and expected != expected)
    got, expected = (t.detach().to_dense().to(torch.cdouble) for t in (got, expected))
    finite = expected.abs().nan_to_num(0, 0, 0)
    slack = tolerance * max(finite.max().item(), floor) if finite.numel() else 0
    return got.shape == expected.shape and torch.allclose(got, expected, tolerance, slack, equal_nan=True)


def check(function, operands, backward=True, tolerance=ONE_OPERATOR, writes_first=False):
    """Each mixture gives what f32 gives, or exactly what stock gives. Returns how many of them stock refuses."""
    floats = [i for i, leaf in enumerate(tree_leaves(operands)) if is_f32(leaf)]
    expected = on_stock(function, operands, (), backward) if floats else None
    if expected is None:
        return check(function, operands, False, tolerance, writes_first) if backward and floats else 0
    refused = 0
    for low in sorted({tuple(floats), tuple(floats[:1]), tuple(floats[1:]), tuple(floats[-1:])} - {()}):
        stock = on_stock(function, operands, low, backward)
        refused += stock is None
        # The other operands follow a bf16 tensor that is written, or a convolution's bf16 weight.
        convolves = getattr(function, "__name__", "").startswith("conv") and floats[1] in low
        if stock is None and (convolves or (writes_first and floats[0] in low)):
            stock = on_stock(function, operands, floats, backward)
        for run in (MODEL, traced):
            got = outcome(function, operands, low, backward, run)
            assert len(got) == len(expected)
            for i, (value, want) in enumerate(zip(got, expected, strict=True)):
                assert (stock is not None and agrees(value, stock[i])) or agrees(value, want, *tolerance), (
                    f"result {i} with bf16 at {low}, {'traced' if run is traced else 'eager'}: {value} for {want}"
                )
    return refused


def in_place(variant):
    def function(first, *args, **kwargs):
        target = tree_map_only(torch.Tensor, torch.clone, first)
        variant(target, *args, **kwargs)
        return target

    return function


def filling(op):
    def function(out, *args, **kwargs):
        op(*args, **kwargs, out=out)
        return out

    return function


def drawn(samples):
    return random.Random(0).sample(samples, min(SAMPLES, len(samples)))


def tolerance_of(entry):
    return SEVERAL_CASTS if any(name in entry.name for name in CHAINS) else ONE_OPERATOR


def check_operator(op):
    differentiable = op.supports_autograd and F32 in op.supported_backward_dtypes("cpu")
    refused = 0
    for sample in drawn(sample_inputs(op, F32, differentiable)):
        args, kwargs = (sample.input, *sample.args), sample.kwargs
        for function in (op.op, *(alias.op for alias in op.aliases)):
            refused += check(function, (args, kwargs), tolerance=tolerance_of(op))
        results = on_stock(op.op, (args, kwargs), (), False)
        if results and op.name not in NOT_COMPARABLE:  # stock's own bf16 answer, which `check` accepts, may be wrong
            got = outcome(op.op, (args, kwargs), range(len(tree_leaves((args, kwargs)))), False, MODEL)
            assert all(agrees(*pair, *SEVERAL_CASTS) for pair in zip(got, results, strict=True)), "far from f32"
        if "dtype" in kwargs:  # a written tensor must have that dtype
            continue
        if op.inplace_variant:
            refused += check(in_place(op.inplace_variant), (args, kwargs), writes_first=True)
        if (
            op.supports_out
            and results
            and all(torch.is_tensor(result) and result.layout == torch.strided for result in results)
        ):
            out = [torch.zeros_like(result) for result in results]
            refused += check(filling(op.op), ((out[0] if len(out) == 1 else tuple(out), *args), kwargs), False)
    return refused


def check_all(entries, function):
    """One test for many entries, since pytest takes longer to set up a test than most of them take."""
    refused, failures = 0, []
    for entry in entries:
        try:
            refused += function(entry)
        except Exception as error:
            failures.append(f"{entry.formatted_name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
    assert not failures, "\n".join(failures)
    return refused


def test_operators():
    operators = [op for op in database.op_db if F32 in op.supported_dtypes("cpu") and op.full_name not in LEFT_OUT]
    assert check_all(operators, check_operator) > 500


def test_foreach_operators():
    def check_foreach(op):
        samples = drawn(list(op.sample_inputs_func(op, "cpu", F32, False, num_input_tensors=[3])))
        variants = [f for f in (op.method_variant, op.inplace_variant and in_place(op.inplace_variant)) if f]
        operands = [
            ((s.input, *s.args), {k: v for k, v in s.kwargs.items() if k in ("alpha", "value", "ord")}) for s in samples
        ]
        return sum(check(variant, each) for variant in variants for each in operands)

    assert check_all(FOREACH, check_foreach) > 0


def call_copy(module, *args, **kwargs):
    """A recurrent module checks dtypes in Python, so it has to be converted itself."""
    module = copy.deepcopy(module)
    return (ext.to_mkldnn(module, BF16) if isinstance(module, torch.nn.RNNBase) else module)(*args, **kwargs)


def test_modules():
    def check_module(info):
        refused = 0
        for sample in drawn(info.module_inputs_func(info, "cpu", F32, requires_grad=True, training=True)):
            made, given = sample.constructor_input, sample.forward_input
            for training in (True, False) if given and not info.is_lazy else ():
                module = info.module_cls(*made.args, **made.kwargs).train(training)
                call = functools.partial(call_copy, module)
                with torch.set_grad_enabled(training):
                    refused += check(call, (given.args, given.kwargs), tolerance=tolerance_of(info))
        return refused

    assert check_all(module_db, check_module) > 50


def test_the_table_names_real_operators():
    known = {name.split(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    known |= {f"aten::{name}" for name in TRANSIENT_OPERATORS}
    assert not [name for name in CASTS if not {name, name.removesuffix("_"), f"{name}_"} & known]
