"""Comparison with dense float64, shared by all tests."""

import contextlib
import copy
import itertools
import os
import random
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import torch_mkldnn_ext as ext
from torch_mkldnn_ext._native import ops

ROOT = Path(__file__).parents[2]
F32, BF16 = torch.float32, torch.bfloat16
LIMITS = {F32: 2e-5, BF16: 1e-2}
DEVIATIONS = 4  # how far one error may exceed the root mean square that the limits bound
_TIERS = {
    "portable": {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "AVX2"},
    "avx2": {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"},
    "avx512": {},
}
# The environment that selects each tier which this process can run.
TIERS = dict(list(_TIERS.items())[: list(_TIERS).index(ops.tier()) + 1]) if ops.tier() in _TIERS else {ops.tier(): {}}
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # until torch 2.15
IMAGE = (2, 16, 24, 28)  # large enough for every kernel to take it


def dense64(tensor):
    return tensor.detach().to_dense().double()


def relative_error(got, expected, floor=1e-30):
    got, expected = dense64(got), dense64(expected)
    assert got.shape == expected.shape
    return ((got - expected).norm() / expected.norm().clamp_min(floor)).item()


def assert_close(got, expected, limit=None, what="", floor=1e-30, deviations=DEVIATIONS):
    """Each element is right, and so is the whole: the limit for `got`'s dtype also bounds the relative L2 error.

    An element may be a sum that cancels, so its error is judged against its own size plus the tensor's typical one.
    `floor` is the least L2 norm to go by. What is NaN or infinite has to be just that in `expected`.
    """
    limit = LIMITS[got.dtype] if limit is None else limit
    got, expected = dense64(got), dense64(expected)
    assert got.shape == expected.shape, f"{what}: shape {got.shape} for {expected.shape}"
    if not (finite := expected.isfinite()).all():
        assert finite.any(), f"{what}: nothing is finite in the reference"
        torch.testing.assert_close(got[~finite], expected[~finite], equal_nan=True, msg=lambda text: f"{what}: {text}")
        got, expected = got[finite], expected[finite]
    if got.numel() == 0:
        return
    typical = expected.norm().clamp_min(floor) / expected.numel() ** 0.5
    worst = ((got - expected).abs() / (expected.abs() + deviations * typical)).max().item()
    assert worst <= limit, f"{what}: an element has a relative error of {worst:.3g}"
    error = relative_error(got, expected, floor)
    assert error <= limit, f"{what}: relative error {error:.3g}"


def assert_same_bits(got, expected, inputs=None):
    """Zeros have their sign, and one NaN is as good as another. `inputs` are shown for the elements that differ."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    wrong = (got != expected) | (got.signbit() != expected.signbit())
    wrong &= ~(got.isnan() & expected.isnan())
    if wrong.any():
        shown = [
            t[wrong][:: int(wrong.sum()) // 4 + 1].tolist() for t in (got, expected, got if inputs is None else inputs)
        ]
        at = "" if inputs is None else f" at {shown[2]}"
        raise AssertionError(f"{int(wrong.sum())} of {wrong.numel()} elements differ{at}: {shown[0]} for {shown[1]}")


def mkldnn(tensor):
    return tensor.detach().to_mkldnn()


def channels_last(tensor):
    return tensor.detach().movedim(1, -1).contiguous().movedim(-1, 1)


def mkldnn_channels_last(tensor):
    """An MKLDNN tensor on channels-last memory, as a convolution leaves it."""
    return mkldnn(tensor.movedim(1, -1)).movedim(-1, 1).detach()


def as_list(value):
    return list(value) if isinstance(value, tuple | list) else [value]


def check_against(reference, check, x):
    """Call `check`, once, with the results of `reference`, a function of x in float64.

    A value within rounding of a ReLU's kink or a pool's tie has no one right gradient. So x is first moved a little
    wherever the reference jumps near it. The distance that counts as near shrinks, so that this ends on any network.
    """
    generator = torch.Generator().manual_seed(0)
    expected = reference(dense64(x))
    for attempt in range(12 if x.dtype == F32 else 0):
        noise = torch.randn(x.shape, generator=generator)
        shift = 2e-5 * 0.75**attempt * noise.double().sign()
        sides = reference(dense64(x) + shift), reference(dense64(x) - shift)
        jumps = [_jumps(*results) for results in zip(*sides, expected, strict=True) if results[2] is not None]
        if not any(jump.any() for jump in jumps):
            break
        places = [jump for jump in jumps if jump.shape == x.shape and jump.any()]
        x.detach().add_(1e-3 * noise * (sum(jump >= jump.max() / 30 for jump in places) > 0 if places else 1))
        expected = reference(dense64(x))
    return check(expected)


def _jumps(above, below, middle):
    """The second differences that are too large for a smooth function."""
    above, below, middle = (dense64(t).nan_to_num(0, 0, 0) for t in (above, below, middle))
    second = (above + below - 2 * middle).abs()
    return second * (second > 2e-5 * (middle.abs() + middle.square().mean().sqrt()) + 1e-9)


def values_and_gradients(function, inputs, dtype):
    """The outputs' gradients are fixed random numbers that `dtype` holds exactly."""
    leaves = [t.detach().requires_grad_() for t in inputs]
    outputs, generator = as_list(function(*leaves)), torch.Generator().manual_seed(1000)
    grads = [torch.randn(y.shape, generator=generator).to(dtype).to(y.dtype) for y in outputs]
    torch.autograd.backward(outputs, [g.to_mkldnn() if y.is_mkldnn else g for y, g in zip(outputs, grads, strict=True)])
    assert all(t.grad is None or (t.grad.layout, t.grad.dtype) == (t.layout, t.dtype) for t in leaves)
    return [*outputs, *(leaf.grad for leaf in leaves)]


def check_function(function, *inputs, run=None, deviations=DEVIATIONS):
    """`run` (by default `function`) gives the values and gradients that `function` gives on dense float64."""
    dtype = BF16 if any(t.dtype == BF16 for t in inputs) else F32

    def check(expected):
        results = values_and_gradients(run or function, inputs, dtype)
        for i, (got, want) in enumerate(zip(results, expected, strict=True)):
            assert (got is None) == (want is None)
            if got is not None:
                assert_close(got, want, LIMITS[dtype], f"result {i}", deviations=deviations)
        return results[0]

    others = [dense64(t) for t in inputs[1:]]
    return check_against(lambda x: values_and_gradients(function, [x, *others], dtype), check, inputs[0])


class Lambda(nn.Module):
    """A module whose forward is `function(self, *inputs)`, with the given children."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def small_network(kinks=False):
    activation, pool = (nn.ReLU, nn.MaxPool2d) if kinks else (nn.SiLU, nn.AvgPool2d)
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), activation(inplace=True)),
        *(nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), activation(inplace=True), pool(2)),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 5)),
    )


def routed(function):
    """`function` as the forward of a converted model."""
    return ext.to_mkldnn(Lambda(lambda _, *inputs: function(*inputs)))


@contextlib.contextmanager
def enabled():
    ext.enable()
    try:
        with ext.report() as report:
            yield report
    finally:
        ext.disable()


def step(model, x):
    """The output of the model, each gradient of a fixed loss, and the model's buffers afterwards."""
    torch.manual_seed(1)
    model.zero_grad()
    x = x.detach().requires_grad_()
    y = model(x)
    assert y.layout == x.layout
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(2))
    (y.to_dense() * weights).sum().backward()
    grads = [x.grad, *(p.grad for p in model.parameters() if p.grad is not None)]
    return y, *map(dense64, grads), *(b.double() for b in model.buffers())


def like_stock(use, model, limit=LIMITS[F32], strides=True):
    """`use(model)` gives the same tensors, with the same strides, once the model is converted. Returns them."""
    results = []
    for convert in (lambda m: m, ext.to_mkldnn):
        other = convert(copy.deepcopy(model))
        torch.manual_seed(1)
        results.append(tree_leaves(use(other)))
    assert results[0]
    for i, (want, got) in enumerate(zip(*results, strict=True)):
        if not torch.is_tensor(want):
            assert got == want, f"result {i}"
            continue
        assert (got.dtype, got.shape) == (want.dtype, want.shape), f"result {i}"
        steps = [[stride for stride, size in zip(t.stride(), t.shape, strict=True) if size > 1] for t in (got, want)]
        assert not strides or steps[0] == steps[1], f"result {i}: {got.stride()} for {want.stride()}"
        assert_close(got, want, limit, f"result {i}")
    return results[1]


def gradient_at(x, order=torch.clone):
    """A `use` for like_stock: the output at x, and x's gradient for a random one that is laid out by `order`."""

    def use(model):
        y = model(leaf := x.clone().requires_grad_())
        return y, torch.autograd.grad(y, leaf, order(torch.randn(y.shape).to(y.dtype)))

    return use


def sample_inputs(op, dtype, requires_grad):
    """Up to 200 of an OpInfo's samples. Its own method walks the stack for each, which takes longer than the tests."""
    random.seed(0)
    np.random.seed(0)
    return list(itertools.islice(op.sample_inputs_func(op, "cpu", dtype, requires_grad), 200))


RAN = {("forward", "fused"), ("backward", "fused")}  # `rows_of` an operator whose kernels have both run


def rows_of(report, operator):
    """The (direction, implementation) pairs that a report has for an operator."""
    return {(row.direction, row.implementation) for row in report.rows if row.operator == operator}


def as_lazy(tensor, formula=False):
    """Inside a converted model: a tensor with the same values and strides, whose memory is channels-last."""
    channels = tensor.shape[1]
    y = getattr(F, f"conv{tensor.dim() - 2}d")(
        tensor, tensor.new_ones(channels, *[1] * (tensor.dim() - 1)), groups=channels
    )
    return F.batch_norm(y, y.new_zeros(channels), y.new_ones(channels) - 2**-10, eps=2**-10) if formula else y


def as_lazy_bits(tensor):
    """The same for a contiguous image, without arithmetic, so that a zero keeps its sign."""
    return F.pad(channels_last(tensor), (0, 0)).contiguous()


def written(y):
    """Materialize a lazy tensor."""
    y.data_ptr()
    return y


def is_lazy(tensor):
    return ops.is_lazy(tensor)


class Block(nn.Module):
    """`body(self, x)` as a forward, with layers for it to use on IMAGE."""

    def __init__(self, body):
        super().__init__()
        self.body, self.norm = body, nn.BatchNorm2d(16)
        self.first, self.second = nn.Conv2d(16, 16, 1, bias=False), nn.Conv2d(16, 16, 1, bias=False)
        nn.init.normal_(self.norm.bias)

    def forward(self, x):
        return self.body(self, x)


def trained(after=lambda model, y: y, layout=torch.clone):
    """A `use` for `like_stock`: one step on IMAGE, with `after` between the forward and the backward pass."""

    def use(model):
        x = layout(torch.randn(IMAGE)).requires_grad_()
        outputs = as_list(after(model, model(x)))
        losses = [(y * torch.randn(y.shape)).sum() for y in outputs if y.requires_grad]
        if losses:
            sum(losses).backward()
        return outputs, x.grad, [p.grad for p in model.parameters()]

    return use


def check_model(model, x):
    """Converted, the model gives what it gives in dense float64, on dense and on MKLDNN input."""

    def check(expected):
        for given in (x, mkldnn(x)):
            results = step(ext.to_mkldnn(copy.deepcopy(model)), given)
            for i, (got, want) in enumerate(zip(results, expected, strict=True)):
                assert_close(got, want, LIMITS[F32], f"result {i} on {given.layout}")

    check_against(lambda x: step(copy.deepcopy(model).double(), x), check, x)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run_python(code, *args, **env):
    """Run code in a new process, which must succeed, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    result = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def command_line(*args, cwd=None):
    command = [sys.executable, "-m", "torch_mkldnn_ext", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=900)
