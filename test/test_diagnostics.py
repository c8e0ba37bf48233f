"""report(), verify() and the profiler."""

import pytest
import torch
import torch.nn.functional as F
from helpers import mkldnn, routed, run_python

import torch_mkldnn_ext as ext
from torch_mkldnn_ext._native import ops


def everything(x, weight, gain):
    y = F.conv2d(x, weight, gain, padding=1)
    y = F.relu(F.batch_norm(y, None, None, gain, training=True) + y)
    y = F.hardtanh(F.instance_norm(F.leaky_relu(F.prelu(y, gain))))
    y = F.gelu(F.hardswish(F.silu(F.group_norm(y, 4))))
    y = y * y.mean((2, 3), keepdim=True).sigmoid()
    y = F.mish(F.elu(F.interpolate(F.avg_pool2d(y, 2), scale_factor=2.0)))
    y = F.max_pool2d(F.pad(torch.cat([y, y * 2], 1), (1, 1)), 2)
    return F.conv2d(y[:, :32], weight, stride=3).erf()


def train():
    inputs = [torch.randn(size, requires_grad=True) for size in ((2, 32, 24, 24), (32, 32, 3, 3), (32,))]
    routed(everything)(*inputs).sum().backward()


@pytest.fixture
def fault():
    yield ops.inject_fault
    ops.inject_fault("")


def test_report_says_what_ran_and_why():
    with ext.report() as report:
        train()
        train()
    train()
    rows = {(row.operator, row.direction, row.implementation): row for row in report.rows}
    for direction in ("forward", "input gradient", "weight gradient"):
        assert rows["convolution", direction, "Winograd"].calls == 2
        assert "overlap" in rows["convolution", direction, "direct"].reason
    for direction in ("forward", "backward"):
        assert rows["batch_norm", direction, "fused"].seconds > 0
        assert rows["erf", direction, "dense fallback"].reason
    assert rows["convolution", "forward", "Winograd"].bytes_copied == 2 * (2 * 32 * 24 * 24 * 4)
    assert "f32[2, 32, 24, 24] f32[32, 32, 3, 3]" in str(report)


def test_reports_nest():
    with ext.report() as outer:
        train()
        with ext.report() as inner:
            train()
    assert sum(row.calls for row in outer.rows) == 2 * sum(row.calls for row in inner.rows)


def test_the_profiler_shows_kernels_by_name():
    with torch.profiler.profile() as profile:
        train()
    names = {event.name for event in profile.events()}
    assert {"mkldnn_ext::convolution_weight_gradient_winograd", "mkldnn_ext::batch_norm_backward_fused"} <= names


FUSED = "batch_norm instance_norm group_norm relu hardtanh leaky_relu prelu silu hardswish gelu"
FUSED += " add mul mean max_pool cat pad elu mish avg_pool upsample"
RESULTS = [f"{name} {what}" for name in FUSED.split() for what in ("forward", "gradient 0")]
RESULTS += [f"convolution {what}" for what in ("forward", "input gradient", "weight gradient", "bias gradient")]


@pytest.mark.parametrize("result", RESULTS)
def test_verify_fires_on_a_fault_unless_excluded(result, fault):
    fault(result)
    with ext.verify(), pytest.raises(RuntimeError, match=rf"verify: {result} on f32\[.*relative error 0\.0"):
        train()
    with ext.verify(exclude=[result.split()[0]]):
        train()
    train()


def test_verify_covers_softmax_backward(fault):
    fault("softmax_backward_into backward")
    grad = mkldnn(torch.randn(4, 9))
    with ext.verify(), pytest.raises(RuntimeError, match="softmax_backward_into"):
        torch.ops.mkldnn_ext.softmax_backward_into(grad, grad.softmax(1), 1, grad, False)


def test_verify_refuses_an_unknown_name():
    with pytest.raises(ValueError, match="conv2d"), ext.verify(exclude="conv2d"):
        train()


def test_verify_from_the_environment():
    code = """
        import pytest, torch, torch_mkldnn_ext
        torch.ops._mkldnn_ext.inject_fault("convolution forward")
        with pytest.raises(RuntimeError, match="verify: convolution"):
            torch.conv2d(torch.randn(1, 2, 5, 5).to_mkldnn(), torch.randn(2, 2, 3, 3))
    """
    run_python(code, TORCH_MKLDNN_EXT_VERIFY="1")
