"""MKLDNN tensors behave like dense ones: mixed operands, views, writes and autograd's tools."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, ROOT, assert_close, check_function, mkldnn, mkldnn_channels_last, run_python
from torch import nn
from torch.utils.checkpoint import checkpoint


def made_by_stock(tensor):
    """A tensor in one of oneDNN's blocked formats."""
    return torch._C._nn.mkldnn_reorder_conv2d_weight(mkldnn(tensor))


@pytest.fixture(params=[mkldnn, mkldnn_channels_last, made_by_stock])
def layout(request):
    return request.param


def assign(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def write_through(view, x):
    x = x * 1
    alias = view(x)
    alias.mul_(3)
    x.add_(1)
    return x, alias


def add_to_itself(x):
    y = x * 1
    return y.add_(y, alpha=3)


FUNCTIONS = {
    "scalars": lambda x: 2 / (x * x + 1) - x**2,
    "broadcast": lambda x: x * x.mean((2, 3), keepdim=True) + torch.arange(6.0),
    "dense first": lambda x: torch.ones(16, 1, 1) - x,
    "index": lambda x: x[1, ::2, [0, 2]],
    "mask": lambda x: x[x > 0],
    "assign": lambda x: assign(x, (slice(None), 2), x[:, 3] * 2),
    "assign by mask": lambda x: assign(x, x < 0, 5),
    "write through a slice": lambda x: write_through(lambda t: t[:, 3:7], x),
    "write through a view": lambda x: write_through(lambda t: t.view(2, -1), x),
    "write through a flattening": lambda x: write_through(lambda t: t.flatten(1)[0], x),
    "write through a transpose": lambda x: write_through(lambda t: t.transpose(0, 2), x),
    "add to itself": add_to_itself,
    "transpose in place": lambda x: (x * 1).transpose_(1, 2),
    "softmax": lambda x: [f(x, dim) for f in (F.softmax, F.log_softmax) for dim in range(-4, 4)],
    "sigmoid and tanh": lambda x: (x.sigmoid(), x.tanh(), F.silu(x)),
    "cat": lambda x: [torch.cat([x, x.to_dense() * 2], dim) for dim in range(4)],
    "pad": lambda x: [F.pad(x, (1, 2, 0, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")],
    "interpolate": lambda x: [F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")],
    "pool, then write": lambda x: F.max_pool2d(x, 2).relu_(),
    "segmentation loss": lambda x: F.nll_loss(x, torch.arange(60).view(2, 5, 6) % 16),
    "one slope": lambda x: F.prelu(F.conv2d(x, x.new_ones(5, 16, 3, 3).to_dense()), x.mean()[None]),
    "checkpoint": lambda x: checkpoint(lambda t: F.max_pool2d(t.sin(), 2).exp(), x, use_reentrant=False),
    "reentrant checkpoint": lambda x: checkpoint(lambda t: F.max_pool2d(t.sin(), 2).exp(), x, use_reentrant=True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name, layout):
    check_function(FUNCTIONS[name], layout(torch.randn(2, 16, 5, 6)))


def test_layout_of_results():
    x, dense = mkldnn(torch.randn(2, 3, 4, 4)), torch.randn(2, 3, 4, 4)
    likes = torch.zeros_like(x), torch.randn_like(x), torch.full_like(x, 2), x.new_ones(3)
    for result in (x + dense, dense + x, x[0], x.to(BF16), x.sum(0), x.clone().add_(dense), *likes):
        assert result.is_mkldnn
    convolved = F.conv2d(dense, mkldnn(torch.randn(2, 3, 1, 1)))
    for result in (x.sum(), x > 0, x.argmax(1), x.double(), dense.clone().add_(x), dense.view_as(x), convolved):
        assert result.layout == torch.strided


def test_printing_and_conversion(layout):
    dense = torch.randn(2, 16, 1, 2)
    x = layout(dense)
    assert f"{dense[1, 3, 0, 1]:.4f}" in repr(x) and "mkldnn" in repr(x)
    assert torch.equal(x.to_dense(BF16), dense.bfloat16())
    assert x.to_dense().is_contiguous()
    x.to_dense().zero_()
    assert torch.equal(x, dense) and x[0, 0, 0, 0].item() == dense[0, 0, 0, 0]


def test_hooks_retained_and_intermediate_gradients(layout):
    x = layout(torch.randn(2, 16, 5, 6)).requires_grad_()
    hidden, seen = x * 2, []
    hidden.register_hook(lambda grad: seen.append(grad) or grad * 10)
    hidden.retain_grad()
    loss = (hidden * 3 + hidden).sum()
    (found,) = torch.autograd.grad(loss, hidden, retain_graph=True)
    hidden.grad = None
    loss.backward()
    for grad, value in ((seen[-1], 4), (found, 40), (hidden.grad, 40), (x.grad, 80)):
        assert grad.is_mkldnn and grad.eq(value).all()


def test_gradients_of_two_leaves_do_not_share_memory():
    a, b = (mkldnn(torch.ones(2)).requires_grad_() for _ in range(2))
    for _ in range(2):
        (a.reshape(2, 1) + b.reshape(2, 1)).sum().backward()
    assert a.grad.eq(2).all() and b.grad.eq(2).all()


def test_illegal_writes_raise(layout):
    leaf = layout(torch.randn(2, 16, 1, 1)).requires_grad_()
    for target in (leaf, leaf[0]):
        with pytest.raises(RuntimeError, match="leaf Variable"):
            target.mul_(2)
    hidden = leaf * 1
    y = hidden * hidden
    hidden.detach().reshape(32, 1).zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_data_and_detach_share_memory(layout):
    x = layout(torch.ones(2, 16, 3, 3)).requires_grad_()
    x.data.mul_(2)
    x.detach()[0].mul_(2)
    assert x.sum() == 144 * 6
    x.data = mkldnn(torch.ones(3))
    y = (x * 2).detach_()
    assert x.sum() == 3 and y.sum() == 6 and not y.requires_grad


def test_anomaly_mode_finds_nan_and_nothing_else():
    with pytest.warns(UserWarning), torch.autograd.detect_anomaly():
        check_function(lambda t: F.max_pool2d(t, 2).sin(), mkldnn_channels_last(torch.randn(2, 8, 4, 4)))
        with pytest.raises(RuntimeError, match="returned nan"):
            mkldnn(-torch.ones(2)).requires_grad_().sqrt().sum().backward()


def test_inference_mode(layout):
    dense, weight = torch.randn(2, 16, 5, 6), torch.randn(16, 16, 3, 3)
    outside = layout(dense)
    with torch.inference_mode():
        for x in (outside, layout(dense)):
            y = F.conv2d(x, weight).relu_().view(2, -1)
            y[0] += 1
            assert y.is_inference()
    expected = F.conv2d(dense, weight).relu_().view(2, -1)
    expected[0] += 1
    assert_close(y * 1, expected)


def test_saved_tensor_hooks_that_copy(layout):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        check_function(
            lambda x, w: F.max_pool2d(F.instance_norm(F.conv2d(x, w)).relu(), 2),
            layout(torch.randn(2, 16, 9, 9)),
            torch.randn(16, 16, 3, 3),
        )


@pytest.mark.parametrize("shape", [(5, 4), (2, 4, 7), (2, 4, 5, 5), (2, 4, 3, 3, 3)])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_batch_norm_modules(shape, affine, training, dtype):
    norm = getattr(nn, f"BatchNorm{max(len(shape) - 2, 1)}d")(4, affine=affine).train(training)
    norm.running_mean.normal_()
    reference = copy.deepcopy(norm.to(dtype)).double()
    x = mkldnn(torch.randn(shape, dtype=dtype))
    check_function(lambda t: copy.deepcopy(reference)(t), x, run=norm)
    reference(x.to_dense().double())
    assert_close(norm.running_mean, reference.running_mean)
    assert_close(norm.running_var, reference.running_var)


def test_bf16_batch_norm_of_a_constant():
    x = mkldnn(torch.ones(2, 4, 3, 3, dtype=BF16)).requires_grad_()
    y = nn.BatchNorm2d(4).bfloat16()(x)
    y.sum().backward()
    assert not y.any() and not x.grad.any()


@pytest.mark.parametrize(
    "module",
    [
        nn.InstanceNorm2d(16, affine=True, track_running_stats=True),
        nn.InstanceNorm2d(16),
        nn.MaxPool2d(3, 2, 1),
        nn.AvgPool2d(2, ceil_mode=True),
        nn.AdaptiveAvgPool2d(2),
        nn.LocalResponseNorm(3, alpha=1),
        nn.Dropout(),
    ],
    ids=repr,
)
def test_backward_after_a_forward_in_eval_mode(module, layout):
    check_function(copy.deepcopy(module).double().eval(), layout(torch.randn(2, 16, 5, 5)), run=module.eval())


def test_dropout_masks_value_and_gradient_alike(layout):
    x = layout(torch.ones(2, 16, 20, 20)).requires_grad_()
    y = F.dropout(x, 0.5)
    y.sum().backward()
    assert torch.equal(y, x.grad) and 0.9 < y.mean() < 1.1


@pytest.mark.parametrize("size", [1, 64])
def test_special_values(size):
    def image(*values):
        return mkldnn_channels_last(torch.tensor(values).view(2, 2).repeat(1, 8, size, size))

    assert image(*[torch.nan] * 4).relu().isnan().all()
    assert F.max_pool2d(image(1, torch.nan, 3, 2), 2).isnan().all()
    assert F.max_pool2d(image(*[-torch.inf] * 4), 2).eq(-torch.inf).all()
    assert F.avg_pool2d(mkldnn(torch.ones(1, 1, 3, 3)), 2, 2, ceil_mode=True).eq(1).all()
    x = image(-1.0, 1, -1, 1).requires_grad_()
    x.relu().backward(image(torch.inf, 1, torch.nan, 1))
    assert torch.equal(x.grad, image(0.0, 1, 0, 1))


@pytest.mark.parametrize("make", [lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), torch.optim.Adam])
@pytest.mark.parametrize("mode", [{}, {"foreach": True}, {"fused": True}])
def test_mkldnn_parameters_train(make, mode, layout):
    x, start = torch.randn(2, 16, 6, 6), torch.randn(16, 16, 3, 3)
    weights = [nn.Parameter(start.clone()), nn.Parameter(layout(start))]
    for weight in weights:
        optimizer = make([{"params": [weight], **mode}])
        for _ in range(3):
            optimizer.zero_grad()
            F.conv2d(x, weight).square().mean().backward()
            nn.utils.clip_grad_norm_([weight], 1.0)
            optimizer.step()
    assert weights[1].is_mkldnn
    assert_close(weights[1], weights[0], 1e-6)
    assert not torch.equal(weights[1], start)


def test_tensors_that_torch_allocated():
    assert torch.zeros(2, 3, layout=torch._mkldnn).cos().eq(1).all()
    x, mean, dense = torch.randn(4, 8, 3, 3) + 3, torch.zeros(8, layout=torch._mkldnn), torch.zeros(8)
    F.batch_norm(mkldnn(x), mean, mkldnn(torch.ones(8)), training=True)
    F.batch_norm(x, dense, torch.ones(8), training=True)
    assert_close(mean, dense)


def test_tensors_made_before_the_import():
    run_python("""
        import torch
        dense = torch.randn(2, 3)
        early = dense.to_mkldnn().requires_grad_()
        import torch_mkldnn_ext
        early.sin().sum().backward()
        assert torch.equal(early.grad, dense.cos())
    """)


def test_an_unknown_descriptor_format_warns_once_and_is_copied():
    code = """
        import sys, warnings, torch, torch_mkldnn_ext
        sys.path.append(sys.argv[1])
        from wrong_kernels import replaced_kernel

        def with_a_new_first_field(serialize, tensor):  # as another version of oneDNN might have
            return torch.cat([torch.zeros(8, dtype=torch.uint8), serialize(tensor)])

        other_format = replaced_kernel("mkldnn::_get_mkldnn_serialized_md", "MkldnnCPU", with_a_new_first_field)
        x, w = torch.randn(2, 4, 6, 6), torch.randn(4, 4, 3, 3)
        with other_format, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            given = x.to_mkldnn().requires_grad_()
            y = torch.conv2d(given, w).relu_()
            y.sum().backward()
            by_stock = torch.mkldnn_max_pool2d(y.detach(), [2, 2], [2, 2])
        assert len(caught) == 1 and "descriptor" in str(caught[0].message), caught
        expected = torch.conv2d(x.requires_grad_(), w).relu_()
        expected.sum().backward()
        torch.testing.assert_close(given.grad.to_dense(), x.grad)
        torch.testing.assert_close(by_stock.to_dense(), torch.max_pool2d(expected, 2))
    """
    run_python(code, ROOT / "test" / "support")
