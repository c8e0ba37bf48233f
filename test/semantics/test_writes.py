"""Every operator in torch's database that can write, on a lazy operand that shares its buffer with other tensors."""

import pytest
import torch
import torch.nn.functional as F
from helpers import F32, is_lazy, routed, sample_inputs
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

pytestmark = pytest.mark.filterwarnings("ignore")

FEWEST = 1100  # just over 4 KB of elements. A smaller tensor is materialized by any operator that has no capture
UNDEFINED = ("empty", "new_empty", "resize", "sparse.", "to_sparse", "jiterator", "as_strided")
# The results of these would be too large if their operands were grown.
EXPLOSIVE = ("cartesian_prod", "combinations", "meshgrid", "broadcast_tensors", "kron", "diag_embed", "diagflat")
OPERATORS = [op for op in op_db if F32 in op.supported_dtypes("cpu") and not op.name.startswith(UNDEFINED)]


def is_plain(t):
    return torch.is_tensor(t) and t.dtype == F32 and t.layout == torch.strided and t.numel() > 1


def lazy_copy(t, whole):
    """The same values, as all of a kernel's result or as a part of one. A product with 1 leaves them as they are."""
    if not is_plain(t):
        return t.clone()
    channels = t.shape[1] if t.dim() > 2 else 1
    rows = t.reshape(len(t) if t.dim() > 2 else 1, channels, -1)
    rows = rows if whole else torch.cat([rows, rows.new_zeros(FEWEST // rows[0].numel() + 1, *rows.shape[1:])])
    result = F.conv1d(rows.contiguous(), torch.ones(channels, 1, 1), groups=channels)
    return result[: len(t) if t.dim() > 2 else 1].view(t.shape)


def grown(arguments):
    """Each dimension of each tensor is repeated until the largest operand has enough elements, if that is possible."""
    tensors = [t for t in tree_leaves(arguments) if torch.is_tensor(t)]
    dimensions = [sum(size > 1 for size in t.shape) for t in tensors]
    factor = 1
    while max(t.numel() * factor**count for t, count in zip(tensors, dimensions, strict=True)) < FEWEST:
        factor += 1
    return tree_map_only(torch.Tensor, lambda t: t.repeat([factor if n > 1 else 1 for n in t.shape]), arguments)


def cases(op):
    """The arguments of some samples, and whether they are to be whole results."""
    found = [(s.input, s.args, s.kwargs) for s in sample_inputs(op, F32, False)]
    found = [arguments for arguments in found if any(map(is_plain, tree_leaves(arguments)))]
    for arguments in found[:: len(found) // 2 + 1]:
        yield arguments, False
        is_strided = all(t.layout == torch.strided for t in tree_leaves(arguments) if torch.is_tensor(t))
        if is_strided and op.name not in EXPLOSIVE:
            yield grown(arguments), True


def relatives(tensors):
    """A clone, a view and an earlier result of each. Only the view may see a write."""
    return [(t.clone(), t.view(t.shape), t * 2) for t in tensors if is_plain(t)]


def check(op, call):
    """`call` gets the arguments and a function that makes operands, and returns all that is to be compared."""
    compared = []
    for arguments, whole in cases(op):

        def run(arguments=arguments, whole=whole):
            torch.default_generator.manual_seed(0)
            given = tree_map_only(torch.Tensor, lambda t: lazy_copy(t, whole), arguments)
            compared.extend(is_lazy(t) for t in tree_leaves(given) if is_plain(t))
            others = relatives(tree_leaves(given))
            results = call(*given, lambda t: lazy_copy(t, whole))
            return [t.to_dense() for t in tree_leaves((results, given, others)) if torch.is_tensor(t)]

        try:
            expected = run()
        except (AssertionError, RuntimeError, TypeError, ValueError, IndexError):
            continue  # stock takes no such arguments
        torch.testing.assert_close(routed(run)(), expected, rtol=2e-4, atol=2e-4, equal_nan=True)
    if not any(compared):
        pytest.skip("stock takes none of the samples")


@pytest.mark.parametrize("op", [op for op in OPERATORS if op.inplace_variant], ids=lambda op: op.full_name)
def test_in_place(op):
    check(op, lambda x, args, kwargs, _: op.inplace_variant(x, *args, **kwargs))


@pytest.mark.parametrize("op", [op for op in OPERATORS if op.supports_out], ids=lambda op: op.full_name)
def test_out(op):
    def call(x, args, kwargs, make):
        out = tree_map_only(torch.Tensor, lambda t: make(torch.ones(t.shape, dtype=t.dtype)), op(x, *args, **kwargs))
        others = relatives(tree_leaves(out))
        op(x, *args, **kwargs, out=out)
        return out, others

    check(op, call)


@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.full_name)
def test_a_write_to_the_result(op):
    """It reaches the operands if and only if stock's result is a view."""

    def call(x, args, kwargs, _):
        results = [t for t in tree_leaves(op(x, *args, **kwargs)) if is_plain(t)]
        return [t.zero_() for t in results]

    check(op, call)


@pytest.mark.parametrize("columns", [slice(None), slice(64)])
def test_a_low_rank_update_in_place(columns):
    def update(x):
        y = F.linear(x, weight)
        scaled = y * 0.5
        before = y.clone(), scaled.clone()
        for target in (y, scaled):
            target[:, columns].addmm_(low, up[:, columns])
        return y, scaled, before

    x, weight, low, up = torch.randn(256, 128), torch.randn(128, 128) / 10, torch.randn(256, 8), torch.randn(8, 128)
    torch.testing.assert_close(routed(update)(x), update(x))
