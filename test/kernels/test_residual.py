"""The input gradient after a residual block also adds the skip's gradient, and gathers the sums of the block's norm."""

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, F32, as_lazy, assert_close, check_function, routed, rows_of, threads
from layers import favouring

import torch_mkldnn_ext as ext

FUSED = ("backward", "in convolution")


def two_blocks(activation=F.relu, groups=1, watch=lambda y: None):
    """The first block adds about 1 or -1 to 0.5 or -0.5, so that no rounding moves a value across a kink."""

    def forward(x, skip, scale, weight):
        y = activation(as_lazy(skip) + F.batch_norm(as_lazy(x), None, None, scale, training=True))
        watch(y)
        branch = F.conv2d(y, weight, padding=weight.shape[2] // 2, groups=groups)
        return F.silu(F.batch_norm(branch, None, None, training=True) + y)

    return forward


def operands(channels, kernel=1, groups=1, dtype=F32):
    """The images overflow one core's cache, whichever CPU this is."""
    x, skip = torch.randn(2, 9, channels, 22, 128 * 22 // channels).sign()
    scale, weight = torch.linspace(0.9, 1.1, channels), torch.randn(channels, channels // groups, kernel, kernel)
    return [t.to(dtype) for t in (x, skip / 2, scale, weight)]


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    ("method", "channels", "kernel", "groups", "activation"),
    [
        ("direct", 128, 1, 1, F.relu),
        ("direct", 70, 1, 1, F.leaky_relu),
        ("direct", 40, 3, 5, F.silu),
        ("sparse", 128, 1, 1, F.relu),
        ("Winograd", 70, 3, 1, F.relu),
        ("depthwise", 70, 3, 70, F.relu6),
    ],
)
def test_each_method_does_the_blocks_backward(method, channels, kernel, groups, activation, dtype):
    forward = two_blocks(activation, groups)
    with threads(1), favouring(method), ext.report() as report:
        check_function(forward, *operands(channels, kernel, groups, dtype), run=routed(forward))
    assert ("input gradient", method) in rows_of(report, "convolution")
    assert FUSED in rows_of(report, "residual")


def test_a_method_without_an_epilogue_leaves_the_steps_to_a_pass_of_their_own():
    forward = two_blocks()
    with threads(1), favouring("oneDNN"), ext.report() as report:
        check_function(forward, *operands(64), run=routed(forward))
    assert ("input gradient", "oneDNN") in rows_of(report, "convolution")
    assert not rows_of(report, "residual")


def test_a_hook_changes_the_sum_of_the_two_gradients():
    forward = two_blocks(watch=lambda y: y.register_hook(lambda grad: grad.flip(1)))
    with threads(1), ext.report() as report:
        check_function(forward, *operands(64), run=routed(forward))
    assert not rows_of(report, "residual")


def test_a_retained_gradient_is_the_one_before_the_derivative():
    kept, inputs = [], operands(64)
    forward = two_blocks(watch=lambda y: (y.retain_grad(), kept.append(y)))
    with threads(1):
        routed(forward)(*(t.requires_grad_() for t in inputs)).square().sum().backward()
    forward(*(t.double() for t in inputs)).square().sum().backward()
    assert_close(kept[0].grad, kept[1].grad)


def test_verify_checks_the_fused_pass():
    leaves = [t.requires_grad_() for t in operands(64)]
    with threads(1), ext.verify(), ext.report() as report:
        routed(two_blocks())(*leaves).square().sum().backward()
    assert FUSED in rows_of(report, "residual")
