"""report(), verify() and the profiler."""

import contextlib
import re
import time

import pytest
import torch
import torch.nn.functional as F
from helpers import IMAGE, ROOT, Lambda, mkldnn, routed, run_python
from layers import favouring
from PIL import Image
from torch import nn
from wrong_kernels import wrong_kernel

import torch_mkldnn_ext as ext
from torch_mkldnn_ext._diagnostics import stopwatch
from torch_mkldnn_ext._diagnostics.report import steps
from torch_mkldnn_ext._diagnostics.report.entries import Entry
from torch_mkldnn_ext._diagnostics.report.summary import summarize


def everything(x, weight, gain):
    y = F.conv2d(x, weight, gain, padding=1)
    y = F.relu(F.batch_norm(y, None, None, gain, training=True) + y)
    y = F.hardtanh(F.instance_norm(F.leaky_relu(F.prelu(y, gain))))
    y = F.gelu(F.hardswish(F.silu(F.group_norm(y, 4))))
    y = y * y.mean((2, 3), keepdim=True).sigmoid()
    y = F.mish(F.elu(F.interpolate(F.avg_pool2d(y, 2), scale_factor=2.0)))
    y = F.layer_norm(y.movedim(1, -1), y.shape[1:2]).movedim(-1, 1)
    y = F.max_pool2d(F.pad(torch.cat([y, y * 2], 1), (1, 1)), 2)
    return F.conv2d(y[:, :32], weight, stride=3).erfc() + F.dropout(x).mean()


def train():
    inputs = [torch.randn(size, requires_grad=True) for size in ((2, 32, 24, 24), (32, 32, 3, 3), (32,))]
    with favouring("Winograd"):
        routed(everything)(*inputs).sum().backward()


def test_report_says_what_ran_and_why():
    with ext.report() as report:
        train()
        train()
    train()
    rows = {(row.operator, row.direction, row.implementation): row for row in report.rows}
    for direction in ("forward", "input gradient", "weight gradient"):
        assert rows["convolution", direction, "Winograd"].calls >= 1  # its guards go by the values
        assert any("overlap" in row.reason for row in report.rows if row.direction == direction)
    for direction in ("forward", "backward"):
        assert rows["batch_norm", direction, "fused"].seconds > 0
        assert rows["batch_norm", direction, "fused"].calls == 2
        assert rows["erfc", direction, "dense fallback"].reason
    assert rows["convolution", "forward", "Winograd"].bytes_copied == 2 * (2 * 32 * 24 * 24 * 4)
    assert "f32[2, 32, 24, 24] f32[32, 32, 3, 3]" in str(report)


def test_reports_nest():
    with ext.report() as outer:
        train()
        with ext.report() as inner:
            train()
    assert sum(row.calls for row in outer.rows) == 2 * sum(row.calls for row in inner.rows)


@torch.library.custom_op("test_diagnostics::slow", mutates_args=())
def slow(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.3)
    return x.clone()


def test_the_summary_names_the_largest_fallback():
    model = ext.to_mkldnn(Lambda(lambda m, x: slow(m.conv(x)), conv=nn.Conv2d(16, 16, 3)))
    with ext.report() as report, torch.no_grad():
        model(torch.randn(IMAGE))
    shares, loss, *_ = str(report).splitlines()
    kernels, fallbacks, order, elsewhere = map(int, re.findall(r"(\d+)%", shares))
    assert abs(kernels + fallbacks + order + elsewhere - 100) <= 2 and fallbacks > 0
    assert loss.startswith("The largest part that could be faster is slow, a fallback (no kernel of ours)")
    times = report.by_module()
    assert times["Lambda"].fallback_seconds >= 0.3 and times["Lambda.conv"].fallback_seconds == 0
    assert times["Lambda"].order_seconds > 0 and times["Lambda.conv"].order_seconds > 0


class ManualTime:
    """Stands in for the step clock's own, and moves only when it is told to."""

    now = 0.0

    def perf_counter(self):
        return self.now


@pytest.mark.parametrize(("wait", "optimizes"), [(0, True), (300, True), (300, False)])
def test_shares_are_of_the_training_steps(wait, optimizes, monkeypatch):
    monkeypatch.setattr(stopwatch, "time", clock := ManualTime())
    model, augment = ext.to_mkldnn(nn.Conv2d(16, 16, 3)), ext.to_mkldnn(nn.AvgPool2d(1))
    optimizer = torch.optim.SGD(model.parameters())
    with ext.report() as report:
        for _ in range(2):
            clock.now += 5000  # start-up, or a checkpoint
            for step in range(3):
                x = augment(torch.randn(IMAGE))
                clock.now += wait * (step > 0)
                loss = model.train()(x).sum()
                clock.now += 100
                loss.backward()
                if optimizes:
                    optimizer.step()
            with torch.no_grad():
                model.eval()(x)
        clock.now += 5000
    assert report.summary().startswith(f"Of {600 + 4 * wait:.3g} s in 6 training steps")
    assert ("waits for its data: 67%" in report.summary()) == (wait > 0)

    def forward_calls(entries):
        return sum(e.calls for e in entries if (e.operator, e.direction) == ("convolution", "forward"))

    assert (forward_calls(report.rows), forward_calls(report._entries(of_steps=True))) == (8, 6)
    assert not hasattr(torch.autograd._engine_run_backward, "__wrapped__")


def test_the_summary_splits_a_step_and_names_a_slow_optimizer(monkeypatch):
    monkeypatch.setattr(stopwatch, "time", clock := ManualTime())

    def wait(seconds):
        clock.now += seconds

    model = ext.to_mkldnn(nn.Conv2d(16, 16, 3))
    model.weight.register_hook(lambda _: wait(450))
    optimizer = torch.optim.SGD(model.parameters())
    with ext.report() as report:
        for step in range(2):
            wait(200 * step)
            loss = model(torch.randn(IMAGE)).sum()
            wait(100)
            loss.register_hook(lambda _: wait(70))
            loss.backward()
            wait(280)
            optimizer.step()
    assert "The loss takes 17% of a step, the optimizer 28%, and the data 10%." in report.summary()
    assert "could be faster is the optimizer, at 28%" in report.summary()


def test_the_summary_says_when_guards_have_acted():
    model, x = ext.to_mkldnn(nn.Conv2d(64, 64, 3)), torch.randn(4, 64, 32, 32)
    for outlier in (1, 1e7):
        x[0, :, 9, 9] *= outlier
        with ext.report() as report, torch.no_grad():
            model(x)
        assert ("that a guard repaired" in report.summary()) == (outlier > 1)


def test_the_table_totals_by_operator_and_names_a_linear_layer():
    model = ext.to_mkldnn(nn.Sequential(nn.Conv2d(16, 24, 3), nn.Flatten(0, 2), nn.LazyLinear(40)))
    with ext.report() as report:
        for height in range(20, 40):
            model(torch.randn(2, 16, height, 34)).sum().backward()
    lines = str(report).splitlines()
    first = next(i for i, line in enumerate(lines) if line.startswith("convolution forward"))
    assert re.search(r" 20 +\d", lines[first]) and lines[first + 1].startswith("  f32[2, 16, ")
    assert re.match(r"  17 more +17 ", lines[first + 4])
    linear = {(row.direction, row.shapes) for row in report.rows if row.operator == "linear"}
    assert {("forward", "f32[864, 32] f32[40, 32]"), ("weight gradient", "f32[864, 32] f32[864, 40]")} <= linear


def test_a_fallback_that_is_as_fast_is_not_something_to_remove():
    with ext.report() as report:
        ext.to_mkldnn(nn.Linear(8, 8))(torch.randn(1, 8))
    (row,) = report.rows
    entries = [Entry(**vars(row) | {"seconds": 0.9}), Entry("convolution", "forward", "", "direct", "", 1, 0.1)]
    advice = summarize(entries, steps.Steps(), 1.0, True).splitlines()[1]
    assert advice.startswith("Fallbacks that are as fast as our kernels take 90%. No fallback")


@pytest.mark.parametrize(
    ("convert", "dtype", "why"),
    [(False, torch.float32, "no converted module ran"), (True, torch.float64, "conv2d .the dtype is not float32")],
)
def test_the_summary_says_why_nothing_was_accelerated(convert, dtype, why):
    model = nn.Conv2d(16, 16, 3)
    model = (ext.to_mkldnn(model) if convert else model).to(dtype)
    with ext.report() as report:
        model(torch.randn(IMAGE, dtype=dtype)).sum().backward()
    assert re.match(f"Nothing was accelerated: .*{why}", str(report))


def test_backward_counts_towards_the_module_that_ran_forward(tmp_path):
    models = [
        ext.to_mkldnn(nn.Sequential(nn.Sequential(nn.Conv2d(16, 16, 1), Lambda(lambda _, x: x.erfc()))))
        for _ in range(2)
    ]
    with ext.report():
        loss = models[1](models[0](torch.randn(IMAGE))).sum()
        with ext.report() as report:
            loss.backward()
    times = report.by_module()
    for root in ("Sequential", "Sequential#2"):
        assert times[f"{root}.0.0"].kernel_seconds > 0 == times[f"{root}.0.0"].fallback_seconds
        assert times[f"{root}.0.1"].fallback_seconds > 0 == times[f"{root}.0.1"].kernel_seconds
    shallow = report.by_module(depth=1)
    assert shallow.keys() - {"(outside modules)"} == {"Sequential.0", "Sequential#2.0"}
    assert sum(part.seconds for part in shallow.values()) == pytest.approx(sum(row.seconds for row in report.rows))
    assert "Sequential#2.0.1" in str(times)
    report.chart(tmp_path / "chart.png")
    colours = {colour for _, colour in Image.open(tmp_path / "chart.png").convert("RGB").getcolors(1 << 20)}
    assert {(0x1F, 0x6F, 0xB5), (0xE0, 0xA4, 0x58)} <= colours


def test_the_profiler_shows_kernels_by_name():
    with torch.profiler.profile() as profile:
        train()
    names = {event.name for event in profile.events()}
    assert {"mkldnn_ext::convolution_weight_gradient_winograd", "mkldnn_ext::batch_norm_backward_fused"} <= names


# For each name in verify(): a function of a convolution's result and of a vector, and the operators from which verify()
# takes its references in the forward and the backward pass.
ROUTED = {
    "batch_norm": (
        lambda y, v: F.batch_norm(y, None, None, v, training=True),
        "native_batch_norm",
        "native_batch_norm_backward",
    ),
    "instance_norm": (lambda y, _: F.instance_norm(y), "native_batch_norm", "native_batch_norm_backward"),
    "group_norm": (lambda y, _: F.group_norm(y, 4), "native_group_norm", "native_group_norm_backward"),
    "layer_norm": (
        lambda y, v: F.layer_norm(y.movedim(1, -1), v.shape),
        "native_layer_norm",
        "native_layer_norm_backward",
    ),
    "max_pool": (lambda y, _: F.max_pool2d(y, 2), "max_pool2d_with_indices", "scatter_add"),
    "avg_pool": (lambda y, _: F.avg_pool2d(y, 2), "avg_pool2d", "avg_pool2d_backward"),
    "upsample": (lambda y, _: F.interpolate(y, scale_factor=2.0), "upsample_nearest2d", "upsample_nearest2d_backward"),
    "pad": (lambda y, _: F.pad(F.pad(y, (1, 1)), [1] * 4, "reflect"), "constant_pad_nd", "reflection_pad2d_backward"),
    "mean": (lambda y, _: y.mean((2, 3)), "mean.dim", "div.Scalar"),
    "dropout": (lambda y, _: F.dropout(y), "bernoulli_.float", None),
}
CAPTURED = {
    "relu": (lambda y, _: F.relu(y.sin()), "relu", "threshold_backward"),
    "hardtanh": (lambda y, _: F.hardtanh(y.sin() * 2), "hardtanh", "hardtanh_backward"),
    "leaky_relu": (lambda y, _: F.leaky_relu(y), "leaky_relu", "leaky_relu_backward"),
    "prelu": (F.prelu, "_prelu_kernel", "_prelu_kernel_backward"),
    "silu": (lambda y, _: F.silu(y), "silu", "silu_backward"),
    "hardswish": (lambda y, _: F.hardswish(y), "hardswish", "hardswish_backward"),
    "gelu": (lambda y, _: F.gelu(y), "gelu", "gelu_backward"),
    "elu": (lambda y, _: F.elu(y), "elu", "elu_backward"),
    "mish": (lambda y, _: F.mish(y), "mish", "mish_backward"),
    "mul": (lambda y, _: y * y, "mul.Tensor", "mul.Tensor"),
    "add": (lambda y, _: y + y, "add.Tensor", None),
    "cat": (lambda y, _: torch.cat([y, y], 1), "cat", None),
    "sum": (lambda y, v: y * v.view(-1, 1, 1), None, "sum.dim_IntList"),
}


def verify_cases():
    """Yield a result's name in verify(), the function, the operator to make wrong, and whether to do so forward."""
    for name, (function, forward, backward) in (ROUTED | CAPTURED).items():
        if forward:
            yield f"{name} forward", function, forward, True
        if backward:
            yield f"{name} {'gradient 0' if name in ROUTED else 'backward'}", function, backward, False
    yield "convolution forward", lambda y, _: y, "convolution", True


def train_with_wrong_kernel(function, operator, in_forward, differentiated=(0, 1, 3)):
    """`differentiated` lists which of the convolution's input, weight and bias and the vector need a gradient."""
    sizes = (2, 32, 24, 24), (32, 32, 3, 3), (32,), (32,)
    inputs = [torch.randn(size, requires_grad=i in differentiated) for i, size in enumerate(sizes)]

    def model(x, weight, bias, vector):
        # The last operator is captured, so the function's gradient is lazy too.
        return function(F.conv2d(x, weight / 16, bias, padding=1), vector).cos()

    with wrong_kernel(operator) if in_forward else contextlib.nullcontext():
        y = routed(model)(*inputs)
    with contextlib.nullcontext() if in_forward else wrong_kernel(operator):
        y.backward(torch.randn(y.shape))


def check_verify_fires(result, run):
    with ext.verify(), pytest.raises(RuntimeError, match=rf"verify: {result} on f32\[.*relative error 0\.0"):
        run()
    with ext.verify(exclude=[result.split()[0]]):
        run()
    run()


@pytest.mark.parametrize("case", list(verify_cases()), ids=lambda case: case[0])
def test_verify_fires_on_a_difference_unless_excluded(case):
    result, *how = case
    check_verify_fires(result, lambda: train_with_wrong_kernel(*how))


@pytest.mark.parametrize(
    ("operand", "result", "operator"),
    [
        (0, "input gradient", "convolution_backward"),
        (1, "weight gradient", "convolution_backward"),
        (2, "bias gradient", "sum.dim_IntList"),
    ],
)
def test_verify_checks_each_gradient_of_a_convolution(operand, result, operator):
    check_verify_fires(
        f"convolution {result}", lambda: train_with_wrong_kernel(lambda y, _: y, operator, False, [operand])
    )


def test_verify_finds_a_wrong_float32_kernel():
    model, x = ext.to_mkldnn(nn.Conv2d(16, 16, 3)), torch.randn(IMAGE)
    with ext.verify(), ext.flags(onednn=True):
        model(x)
        with (
            wrong_kernel("mkldnn_convolution", torch.float32),
            pytest.raises(RuntimeError, match="verify: convolution"),
        ):
            model(x)


def test_verify_covers_softmax_backward():
    grad = mkldnn(torch.randn(4, 9))
    with (
        ext.verify(),
        wrong_kernel("_softmax_backward_data"),
        pytest.raises(RuntimeError, match="verify: softmax_backward_into"),
    ):
        torch.ops.mkldnn_ext.softmax_backward_into(grad, grad.softmax(1), 1, grad, False)


def test_verify_refuses_an_unknown_name():
    with pytest.raises(ValueError, match="conv2d"), ext.verify(exclude="conv2d"):
        train()


def test_verify_from_the_environment():
    code = """
        import sys, pytest, torch, torch_mkldnn_ext
        sys.path.append(sys.argv[1])
        from wrong_kernels import wrong_kernel
        with wrong_kernel("convolution"), pytest.raises(RuntimeError, match="verify: convolution"):
            torch.conv2d(torch.randn(1, 2, 5, 5).to_mkldnn(), torch.randn(2, 2, 3, 3))
    """
    run_python(code, ROOT / "test" / "support", TORCH_MKLDNN_EXT_VERIFY="1")
