"""The convolution operators: their contract, their autograd, and what they refuse."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, F32, ROOT, assert_close, channels_last, check_function, dense64, mkldnn, rows_of, run_python
from torch import nn

import torch_mkldnn_ext as ext

ops = torch.ops.mkldnn_ext
MIXES = [(F32, F32), (BF16, BF16), (BF16, F32)]
WINDOW = ([1, 1], [1, 1], [1, 1], 1)  # padding, stride, dilation, groups


def operands(x_dtype=F32, w_dtype=F32):
    """Input, output gradient and weight for WINDOW."""
    sizes = (2, 4, 6, 5), (2, 6, 6, 5), (6, 4, 3, 3)
    return [torch.randn(size).to(dtype) for size, dtype in zip(sizes, (x_dtype, x_dtype, w_dtype), strict=True)]


def reference_gradients(x, grad, w):
    x, grad, w = map(dense64, (x, grad, w))
    return torch.ops.aten.convolution_backward(grad, x, w, [6], [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True] * 3)


@pytest.mark.parametrize(("x_dtype", "w_dtype"), MIXES)
@pytest.mark.parametrize("name", [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)])
@pytest.mark.parametrize("w_layout", [torch.clone, mkldnn])
def test_functional_convolutions_train(name, x_dtype, w_dtype, w_layout):
    rank = int(name[-2])
    x, w, b = torch.randn(2, 8, *[9] * rank), torch.randn(8, 8, *[3] * rank), torch.randn(8)
    y = check_function(getattr(F, name), mkldnn(x.to(x_dtype)), w_layout(w.to(w_dtype)), w_layout(b.to(w_dtype)))
    assert (y.is_mkldnn, y.dtype) == (True, x_dtype)


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (F.conv2d, [(4, 7, 7), (5, 4, 3, 3)]),
        (lambda x, w: F.conv2d(x, w, padding="same"), [(2, 4, 7, 7), (5, 4, 4, 4)]),
        (lambda x, w: F.conv2d(x, w, padding="valid"), [(2, 4, 7, 7), (5, 4, 4, 4)]),
        (lambda x, w, b: F.conv2d(x, w, b[::2]), [(2, 4, 7, 7), (5, 4, 3, 3), (10,)]),
        (lambda x, w, b: F.linear(x, w, b[::2]), [(70, 4), (5, 4), (10,)]),
        (lambda x, w: F.batch_norm(x, None, None, w[::2], training=True), [(2, 4, 7, 7), (8,)]),
        (lambda x, w: F.conv2d(x, w.contiguous(memory_format=torch.channels_last)), [(2, 1, 7, 7), (5, 1, 3, 3)]),
        (lambda x, w: F.conv2d(x, w, padding=1), [(3, 16, 1, 1), (8, 16, 3, 3)]),
        (lambda x, w: F.conv2d(x, w, stride=3), [(2, 10, 29, 29), (6, 10, 5, 5)]),
        (lambda x, w: F.conv2d(x, w, padding=7), [(2, 32, 6, 6), (32, 32, 3, 3)]),
        (lambda x, w: F.conv2d(x, w, padding=1).sum((2, 3)), [(2, 32, 12, 12), (32, 32, 3, 3)]),
        (lambda x, w: F.conv2d(x, w, padding=24, dilation=24), [(1, 8, 30, 30), (8, 8, 3, 3)]),
        (lambda x, w: F.conv_transpose2d(x, w.to_mkldnn() if x.is_mkldnn else w), [(1, 2, 3, 3), (2, 2, 2, 2)]),
        (lambda x, w: F.conv_transpose2d(x, w, output_padding=1, dilation=2), [(1, 2, 3, 3), (2, 2, 2, 2)]),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_awkward_shapes(function, sizes):
    check_function(function, mkldnn(torch.randn(sizes[0])), *map(torch.randn, sizes[1:]))


def test_float16_activations_with_f32_weights():
    x, w = torch.randn(2, 4, 5, 5).half(), torch.randn(4, 3, 2, 2)
    y = F.conv_transpose2d(mkldnn(x), w)
    assert y.dtype == torch.half
    assert_close(y, F.conv_transpose2d(x.double(), w.double()), 1e-3)


@pytest.mark.parametrize("layout", [torch.clone, mkldnn])
def test_empty_batch(layout):
    x, w, b = (t.requires_grad_() for t in (layout(torch.randn(0, 4, 6, 5)), torch.randn(6, 4, 3, 3), torch.randn(6)))
    y = ops.mkldnn_convolution(x, w, b, *WINDOW)
    y.sum().backward()
    assert (y.shape, x.grad.shape) == ((0, 6, 6, 5), x.shape)
    assert not w.grad.any() and not b.grad.any()


@pytest.mark.parametrize("layout", [torch.clone, mkldnn])
def test_bf16_sums_accumulate_in_f32(layout):
    conv = ext.to_mkldnn(nn.Conv2d(2, 1, 3, padding=1), BF16)
    conv(layout(torch.ones(512, 2, 4, 4, dtype=BF16))).sum().backward()
    assert conv.weight.grad.max() == conv.bias.grad == 8192


@pytest.mark.parametrize("layout", [torch.clone, mkldnn])
@pytest.mark.parametrize("transposed", [False, True])
def test_double_backward(layout, transposed):
    def penalty(x, w, b):
        if x.dtype == F32 and not x.is_mkldnn and not transposed:
            y = ops.mkldnn_convolution(x, w, b, *WINDOW)
        else:
            y = (F.conv_transpose2d if transposed else F.conv2d)(x, w, b, padding=1)
        return torch.autograd.grad(y.tanh().sum(), (x, w, b), create_graph=True)

    check_function(penalty, layout(torch.randn(2, 4, 6, 5)), torch.randn(4, 4, 3, 3) / 6, torch.randn(4))


@pytest.mark.parametrize(("x_dtype", "w_dtype"), MIXES)
@pytest.mark.parametrize("layouts", list(itertools.product([torch.clone, mkldnn], repeat=2)))
def test_single_gradient_operators(x_dtype, w_dtype, layouts):
    x, grad, w = operands(x_dtype, w_dtype)
    x, grad, w = layouts[0](x), layouts[0](grad), layouts[1](w)
    got = [ops.mkldnn_convolution_backward_input(x.shape, grad, w, *WINDOW, True)]
    got += ops.mkldnn_convolution_backward_weights(w, grad, x, *WINDOW, True)
    for result, expected, like in zip(got, reference_gradients(x, grad, w), (x, w, w), strict=True):
        assert (result.layout, result.dtype) == (like.layout, like.dtype)
        assert_close(result, expected)
    assert ops.mkldnn_convolution_backward_weights(w, grad, x, *WINDOW, False)[1] is None


@pytest.mark.parametrize("layout", [torch.clone, channels_last, mkldnn])
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("modes", [(True, False, None), (None, True, False), (False, None, True)])
def test_backward_into_overwrites_adds_or_skips(layout, dtype, modes):
    x, grad, w = operands(dtype, dtype)
    buffers = [layout(torch.randn_like(x)), layout(torch.randn(w.shape)), torch.randn(12)[::2]]
    expected = [
        g + bool(add) * dense64(b) for g, b, add in zip(reference_gradients(x, grad, w), buffers, modes, strict=True)
    ]
    given = [None if add is None else b for b, add in zip(buffers, modes, strict=True)]
    with ext.report() as report:
        ops.mkldnn_convolution_backward_into(layout(x), grad, w, *WINDOW, *given, [bool(add) for add in modes])
    for buffer, want in zip(given, expected, strict=True):
        if buffer is not None:
            assert_close(buffer, want)
    ran = {row.direction for row in report.rows if row.operator == "convolution"}
    assert ran == {
        name for name, add in zip(("input gradient", "weight gradient"), modes, strict=False) if add is not None
    }


@pytest.mark.parametrize("layout", [torch.clone, mkldnn])
@pytest.mark.parametrize("trained", [0, 1])
def test_only_what_is_needed_is_saved_and_computed(layout, trained):
    x, grad, w = operands()
    inputs, saved = [layout(x), w], []
    inputs[trained].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        y = ops.mkldnn_convolution(*inputs, None, *WINDOW)
    with ext.report() as report:
        y.backward(layout(grad))
    assert saved == [inputs[1 - trained].shape]
    directions = [row.direction for row in report.rows if row.operator == "convolution"]
    assert directions == ["weight gradient" if trained else "input gradient"]


@pytest.mark.parametrize(("x_dtype", "w_dtype"), MIXES)
def test_opcheck(x_dtype, w_dtype):
    x, grad, w = operands(x_dtype, w_dtype)
    b = torch.randn(6, dtype=w_dtype)
    buffers = [torch.zeros_like(t) for t in (x, w, b)]
    calls = [
        (ops.mkldnn_convolution_backward_into, (x.clone(), grad.clone(), w.clone(), *WINDOW, *buffers, [True] * 3)),
        (ops.softmax_backward_into, (x.clone(), x.softmax(1), 1, torch.zeros_like(x), True)),
        (ops.mkldnn_convolution, (x.requires_grad_(), w.requires_grad_(), b.requires_grad_(), *WINDOW)),
        (ops.mkldnn_convolution_backward, (x, grad.requires_grad_(), w, *WINDOW, [True, True, True])),
        (ops.mkldnn_convolution_backward_input, (x.shape, grad, w, *WINDOW, False)),
        (ops.mkldnn_convolution_backward_weights, (w, grad, x, *WINDOW, True)),
    ]
    for op, arguments in calls:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_the_winograd_flag_of_the_forward_pass_governs_backward():
    x, w = mkldnn(torch.randn(2, 64, 16, 16)).requires_grad_(), torch.randn(64, 64, 3, 3, requires_grad=True)
    grad = mkldnn(torch.randn(x.shape))
    with ext.report() as report:
        with ext.flags(winograd=False):
            y = F.conv2d(x, w, padding=1)
        y.backward(grad)
    reasons = [r.reason.partition(";")[0] for r in report.rows if r.operator == "convolution"]
    assert reasons == ["turned off by flags()"] * 3

    with ext.report() as report:
        y = F.conv2d(x, w, padding=1)
        with ext.flags(winograd=False):
            y.backward(grad)
    assert [r.implementation for r in report.rows if r.operator == "convolution"] == ["Winograd"] * 3


@pytest.mark.parametrize("winograd", [False, True])
def test_a_nan_reaches_only_the_windows_that_hold_it(winograd):
    x, w = torch.randn(2, 64, 16, 16), torch.randn(64, 64, 3, 3)
    x[0, 0, 5, 5] = torch.nan
    with ext.flags(winograd=winograd):
        y = F.conv2d(mkldnn(x), w, padding=1)
    assert torch.equal(y.isnan(), F.conv2d(x, w, padding=1).isnan())


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_onednn_flag_governs_all_three_passes(dtype, compiled):
    model = ext.to_mkldnn(nn.Sequential(nn.Conv2d(16, 32, 3), nn.ConvTranspose2d(32, 8, 2, 2)), dtype)
    x, reference = torch.randn(2, 16, 12, 12).to(dtype), copy.deepcopy(model).double()
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    with ext.report() as report:
        check_function(reference, x, run=ext.flags(onednn=True)(lambda t: run(t)))
    passes = {row.direction for row in report.rows if row.implementation == "oneDNN"}
    assert passes == {"forward", "input gradient", "weight gradient"}
    implementations = {name for _, name in rows_of(report, "convolution")}
    assert implementations == ({"oneDNN"} if compiled else {"oneDNN", "fused"})  # "fused" is the bias gradient


def test_onednn_is_kept_from_what_it_gets_wrong():
    """The sweep begins with the layers that are known to fail."""
    run_python(
        f"import runpy; runpy.run_path({str(ROOT / 'test/support/sweep_onednn.py')!r}, run_name='__main__')", 100
    )


GOOD = dict(
    self=torch.ones(2, 4, 6, 5),
    self_size=[2, 4, 6, 5],
    weight=torch.ones(6, 4, 3, 3),
    bias=torch.ones(6),
    grad_output=torch.ones(2, 6, 6, 5),
    output=torch.ones(2, 6, 6, 5),
    grad_weight=torch.ones(6, 4, 3, 3),
    grad_bias=torch.ones(6),
    **dict(zip(("padding", "stride", "dilation", "groups"), WINDOW, strict=True)),
    output_mask=[True] * 3,
    bias_defined=True,
    dim=1,
)
BAD_TENSORS = [lambda t: t[0], lambda t: t[None, None], lambda t: t.double(), lambda t: t.long()]
BAD_BUFFERS = [*BAD_TENSORS, lambda t: t[1:], lambda t: t[:1].expand_as(t), lambda t: t.clone().requires_grad_()]
BAD = dict(
    self=[*BAD_TENSORS, lambda t: t[:, 1:], lambda t: t[:, :, :0]],
    self_size=[[], [2, 4], [2, 5, 6, 5], [-2, 4, 6, 5], [2**40, 4, 2**40, 5]],
    weight=[*BAD_TENSORS, lambda t: t[:, 1:], lambda t: t[..., :0], lambda t: t.bfloat16(), torch.ones(6, 4, 9, 9)],
    bias=[*BAD_TENSORS, lambda t: t[1:]],
    grad_output=[*BAD_TENSORS, lambda t: t[..., 1:], lambda t: t.bfloat16()],
    output=BAD_TENSORS,
    grad_input=[*BAD_BUFFERS, lambda t: t.to_sparse()],
    grad_weight=[*BAD_BUFFERS, lambda t: t.bfloat16()],
    grad_bias=BAD_BUFFERS,
    padding=[[], [-1, 1], [1, 1, 1], [2**62, 1], [2**31 - 1, 2**31 - 1]],
    stride=[[], [0, 1], [1, -1], [2**62, 1]],
    dilation=[[0, 0], [-1, 1], [2**62, 1], [100, 1]],
    groups=[0, -1, 2, 4, 2**62],
    dim=[4, -5, 2**62],
)
OPERATORS = [name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if name.startswith("mkldnn_ext::")]


@pytest.mark.parametrize("name", sorted(OPERATORS))
@pytest.mark.parametrize("layout", [torch.clone, mkldnn])
def test_bad_arguments_are_named_and_nothing_is_written(name, layout):
    op, softmax = getattr(ops, name).default, name.startswith("softmax")
    good = GOOD | dict(grad_input=GOOD["output" if softmax else "self"], accumulate=True if softmax else [True] * 3)
    good = {a.name: good[a.name] for a in op._schema.arguments}

    def arguments():
        return {key: layout(value) if torch.is_tensor(value) else value for key, value in good.items()}

    op(*arguments().values())
    for key in good:
        for bad in BAD.get(key, []):
            given = arguments()
            untouched = [t for t in given.values() if torch.is_tensor(t)]
            given[key] = bad(good[key]) if callable(bad) else bad
            if (key, getattr(given[key], "dtype", None)) == ("grad_output", BF16) and "self_size" in good:
                continue  # valid, since it is the only activation
            with pytest.raises((RuntimeError, IndexError), match=key):
                op(*given.values())
            assert all(t.eq(1).all() for t in untouched)
