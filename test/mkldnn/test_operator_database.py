"""Every differentiable operator in torch's own database, on MKLDNN input, against the same call on dense input."""

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, F32, assert_close, dense64, mkldnn, mkldnn_channels_last, sample_inputs
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLES = 8  # for each operator, spread over all that it has
REFUSED = ("as_strided", "resize", "to_sparse", "view_as_complex", "masked.", "sparse.")
CNN_OPERATORS = (
    *("conv", "pool", "_norm", "relu", "silu", "gelu", "hard", "sigmoid", "tanh", "softmax", "linear", "dropout"),
    *("interpolate", "pad", "pixel_", "cross_entropy", "mse_loss"),
)
CNN_FUNCTIONS = {"add", "mul", "cat", "mean", "sum", "flatten", "view", "permute", "softmax", "log_softmax", "sigmoid"}
DIFFERENTIABLE = [op for op in op_db if op.supports_autograd and F32 in op.supported_backward_dtypes("cpu")]
SUPPORTED = [op for op in DIFFERENTIABLE if not op.name.startswith(REFUSED)]


def each(ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.full_name)


def samples(op, dtype):
    """Return evenly spaced samples. Those might all be empty tensors, so one that has elements comes first."""
    found = sample_inputs(op, dtype, requires_grad=True)
    filled = [s for s in found if all(t.numel() for t in tree_leaves(s.input) if torch.is_tensor(t))]
    return filled[-1:] + found[:: max(1, len(found) // SAMPLES)][:SAMPLES]


def to_mkldnn(tensor):
    if tensor.dtype not in (F32, BF16) or tensor.layout != torch.strided or tensor.dim() == 0:
        return tensor.detach().clone()
    return mkldnn_channels_last(tensor) if tensor.dim() in (4, 5) else mkldnn(tensor)


def run(function, sample, convert, convert_others=torch.clone):
    """The results, and the gradients of a fixed loss."""

    def copies(tree, how):
        return tree_map_only(torch.Tensor, lambda t: how(t.detach()).requires_grad_(t.requires_grad), tree)

    first, args, kwargs = copies(sample.input, convert), *copies((sample.args, sample.kwargs), convert_others)
    leaves = [t for t in tree_leaves((first, args, kwargs)) if torch.is_tensor(t) and t.requires_grad]
    torch.default_generator.manual_seed(0)
    output = tree_map_only(torch.Tensor, lambda t: t.to_dense(), function(first, *args, **kwargs))
    results = [t for t in tree_leaves(sample.output_process_fn_grad(output)) if torch.is_tensor(t)]
    losses = [
        (t * torch.arange(t.numel()).view(t.shape).cos().bfloat16()).real.sum() for t in results if t.requires_grad
    ]
    grads = torch.autograd.grad(losses, leaves, allow_unused=True) if losses else []
    for leaf, grad in zip(leaves, grads, strict=False):
        assert grad is None or (grad.is_mkldnn, grad.dtype) == (leaf.is_mkldnn, leaf.dtype)
    return [t.to_dense() for t in (*results, *grads) if t is not None]


def assert_all_same(pairs):
    """Each pair is (got, expected) for one sample. NaN must stand where it is expected, and some number is compared."""
    for got, expected in pairs:
        torch.testing.assert_close(got, expected, rtol=2e-4, atol=2e-4, equal_nan=True)
    assert any(t.isfinite().any() for _, expected in pairs for t in expected), "no sample gave a number"


def contiguous(tensor):
    return tensor.contiguous().clone()


@each(SUPPORTED)
def test_values_and_gradients(op):
    assert_all_same([(run(op, sample, to_mkldnn), run(op, sample, contiguous)) for sample in samples(op, F32)])


# float_power_ takes only float64, which has no MKLDNN layout.
@each([op for op in SUPPORTED if op.inplace_variant and op.supports_inplace_autograd and op.name != "float_power"])
def test_in_place(op):
    def function(x, *args, **kwargs):
        target = tree_map_only(torch.Tensor, torch.clone, x)
        op.inplace_variant(target, *args, **kwargs)
        return target

    pairs = []
    for sample in samples(op, F32):
        try:
            expected = run(function, sample, contiguous)
        except RuntimeError:
            with pytest.raises(RuntimeError):
                run(function, sample, to_mkldnn)
        else:
            pairs.append((run(function, sample, to_mkldnn), expected))
    assert_all_same(pairs)


# torch.lu resizes its outputs, and _batch_norm_with_update has no `out` in Python.
@each([op for op in SUPPORTED if op.supports_out and op.name not in ("lu", "_batch_norm_with_update")])
@torch.no_grad()
def test_out(op):
    def function(convert):
        def call(x, *args, **kwargs):
            out = tree_map_only(torch.Tensor, lambda t: convert(torch.zeros_like(t.to_dense())), op(x, *args, **kwargs))
            op(x, *args, **kwargs, out=out)
            return out

        return call

    first, *spread = samples(op, F32)
    chosen = [first, *spread[::2]]
    assert_all_same([[run(function(how), sample, how) for how in (to_mkldnn, torch.clone)] for sample in chosen])


def used_in_cnns(op):
    return op.name in CNN_FUNCTIONS or (
        op.name.startswith("nn.functional") and any(n in op.name for n in CNN_OPERATORS)
    )


@each(
    [
        op
        for op in SUPPORTED
        if used_in_cnns(op) and not any(n in op.name for n in ("rrelu", "fractional", "dropout", "linear_cross"))
    ]
)
def test_bf16(op):
    def widen(tensor):
        return tensor.double() if tensor.dtype == BF16 else tensor.clone()

    compared = 0
    for sample in samples(op, BF16):
        expected = run(op, sample, widen, widen)
        # torch's own bf16 kernels, which the bridge calls, set the bar where they are less accurate than ours must be.
        stock = run(op, sample, torch.clone) if BF16 in op.supported_backward_dtypes("cpu") else expected
        for got, want, theirs in zip(run(op, sample, to_mkldnn), expected, stock, strict=True):
            compared += assert_as_accurate(*map(dense64, (got, want, theirs)))
    assert compared, "no sample gave a number"


@pytest.mark.parametrize("pool", [F.max_pool3d, F.max_pool3d_with_indices, F.avg_pool3d, F.adaptive_max_pool3d])
def test_one_volume_in_the_order_of_images(pool):
    x = torch.randn(3, 4, 6, 8)
    assert_close(tree_leaves(pool(mkldnn_channels_last(x), 2))[0], tree_leaves(pool(x.double(), 2))[0])


def assert_as_accurate(got, want, theirs):
    """As a whole and in each element, `got` is within 1% of `want` or twice as far as `theirs`. Returns the count."""
    finite = want.isfinite()
    torch.testing.assert_close(got[~finite], want[~finite], equal_nan=True)
    if not finite.any():
        return 0
    error, their_error, want = (got - want)[finite].abs(), (theirs - want)[finite].nan_to_num(0, 0, 0), want[finite]
    assert error.norm() <= max(1e-2 * want.norm(), 2 * their_error.norm(), 1e-4)
    size = want.abs().clamp_min(want.square().mean().sqrt())  # A small element may be a difference of typical ones.
    assert (error <= (1e-2 * size).clamp_min(max(2 * their_error.abs().max(), 1e-4))).all()
    return want.numel()


@pytest.mark.parametrize(("index", "value"), [(slice(None), torch.nan), (1, torch.nan), (1, 1.1), (0, 1)])
def test_the_bf16_comparison_notices_a_wrong_element(index, value):
    want = torch.ones(1000)
    want[0] = torch.nan
    got = want.clone()
    assert assert_as_accurate(got, want, want) == 999
    got[index] = value
    with pytest.raises(AssertionError):
        assert_as_accurate(got, want, want)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.as_strided((2,), (1,)),
        lambda x: x.resize_(3),
        lambda x: x.resize_as_(x[0]),
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse_csr(),
        torch.view_as_complex,
        lambda x: torch.masked.sum(x, 0, mask=x > 0),
    ],
)
def test_what_exposes_strides_raises_and_names_the_layout(function):
    with pytest.raises((RuntimeError, ValueError), match=r"(?i)mkldnn"):
        function(mkldnn(torch.randn(3, 2)))
