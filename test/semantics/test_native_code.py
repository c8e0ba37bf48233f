"""Native code that reads a tensor outside the dispatcher finds stock's values, wherever it is called."""

import ctypes
import subprocess

import pytest
import torch
import torch.nn.functional as F
from helpers import IMAGE, ROOT, Block, channels_last, is_lazy, like_stock, trained
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.cpp_extension import include_paths, library_paths

import torch_mkldnn_ext as ext

WAYS = ["typed", "untyped", "mutable", "accessor", "detached", "copy", "storage", "dlpack", "thread"]


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("reader") / "reader.so"
    folders = [f"-I{folder}" for folder in include_paths()] + [f"-L{folder}" for folder in library_paths()]
    source = ROOT / "test" / "fixtures" / "reader.cpp"
    options = ["-std=c++20", "-shared", "-fPIC", "-DAT_PER_OPERATOR_HEADERS", "-ltorch_cpu", "-lc10"]
    subprocess.run(["c++", source, *folders, *options, "-o", path], check=True)
    return str(path)


@pytest.fixture(params=[ctypes.PyDLL, ctypes.CDLL], ids=["with the GIL", "without it"])
def read(library, request):
    """Copies a tensor's values in C++."""
    function = request.param(library).read_into
    function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p], ctypes.c_char_p

    def copy(tensor, way="typed"):
        result = torch.empty(tensor.shape)
        if message := function(tensor._cdata, way.encode(), result.data_ptr()):
            raise RuntimeError(message.decode())
        return result

    return copy


def activation(m, x):
    y = F.silu(m.norm(m.first(x)))
    assert is_lazy(y) == ext.is_converted(m)
    return y


def assigned(y):
    other = torch.empty(0)
    other.data = y
    return other


ALIASES = {
    "itself": lambda y: y,
    "sample": lambda y: y[1],
    "chunk": lambda y: y.chunk(2)[1],
    "view of a view": lambda y: y.flatten(2).unsqueeze(0),
    "transposed": lambda y: y.transpose(1, 3),
    "detach": lambda y: y.detach(),
    "data": lambda y: y.data,
    "parameter": lambda y: torch.nn.Parameter(y),
    "assigned to data": assigned,
    "cat": lambda y: torch.cat([y, y], 1),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_accessor_on_each_alias(read, way):
    body = lambda m, x: [read(alias(activation(m, x)), way) for alias in ALIASES.values()]  # noqa: E731
    like_stock(lambda m: m(torch.randn(IMAGE)), Block(body))


@pytest.mark.parametrize("way", ["typed", "accessor", "copy"])
@pytest.mark.parametrize("wrapper", ["plain", "checkpoint", "reentrant"])
def test_a_python_function(read, way, wrapper):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, unread):
            ctx.save_for_backward(x, unread)
            return read(x, way).square()

        @staticmethod
        def backward(ctx, grad):
            x, unread = ctx.saved_tensors
            return 2 * read(grad, way) * read(x, way), read(unread, way)

    def body(m, x):
        def part(x):
            return m.second(Square.apply(activation(m, x), m.second(x))).tanh()

        return part(x) if wrapper == "plain" else checkpoint(part, x, use_reentrant=wrapper == "reentrant")

    like_stock(trained(), Block(body))


def test_a_cpp_function(library):
    torch.ops.load_library(library)
    like_stock(trained(), Block(lambda m, x: m.second(torch.ops.reader.square(activation(m, x)))))


@pytest.mark.parametrize("way", ["typed", "accessor", "copy"])
@pytest.mark.parametrize("kind", ["tensor", "node before", "node after", "module", "module backward", "saved"])
def test_hooks(read, way, kind):
    def doubled(tensors):
        return tuple(None if t is None else 2 * read(t, way) for t in tensors)

    def body(m, x):
        if kind == "saved":
            with torch.autograd.graph.saved_tensors_hooks(lambda t: (t.detach(), read(t, way)), lambda pair: pair[1]):
                return m.second(F.silu(m.norm(m.first(x))).tanh() * m.second(x))
        y = F.silu(m.norm(m.first(x)))
        if kind == "tensor":
            y.register_hook(lambda grad: 2 * read(grad, way))
        elif kind == "node before":
            y.grad_fn.register_prehook(doubled)
        elif kind == "node after":
            y.grad_fn.register_hook(lambda results, _: doubled(results))
        return m.second(y)

    def use(model):
        if kind == "module":
            model.first.register_forward_hook(lambda _, args, y: y + read(y, way))
        elif kind == "module backward":
            model.first.register_full_backward_pre_hook(lambda _, grads: doubled(grads))
        return trained()(model)

    like_stock(use, Block(body))


def test_a_dispatch_mode_in_the_backward_pass(read):
    class Reading(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.extend(read(t).sum() for t in args if torch.is_tensor(t) and t.dtype == torch.float32)
            return func(*args, **(kwargs or {}))

    def use(model):
        loss = model(torch.randn(IMAGE)).square().sum()
        with Reading():
            return torch.autograd.grad(loss, model.first.weight)

    seen = []
    like_stock(use, Block(lambda m, x: m.second(F.prelu(activation(m, x), m.norm.weight)).mean((2, 3))))
    assert seen and torch.stack(seen).isfinite().all()


@pytest.mark.parametrize("write", [lambda y: y.mul_(2), lambda y: y.data.mul_(2)])
def test_a_forced_view_follows_its_source(read, write):
    def body(m, x):
        y = m.first(x)
        flat = y.view(2, -1)
        before = read(flat)
        write(y)
        return before, read(flat), y.reshape(2, -1)

    with torch.no_grad():
        before, after, expected = ext.to_mkldnn(Block(body))(channels_last(torch.randn(IMAGE)))
    assert torch.equal(after, expected) and torch.equal(2 * before, expected)


def test_going_round_the_tensor_is_an_error(read):
    model = ext.to_mkldnn(Block(lambda m, x: read(activation(m, x), "unsafe")))
    with pytest.raises(RuntimeError, match="before the values were written"):
        model(torch.randn(IMAGE))


def residual(m, x):
    y = F.relu(m.norm(m.first(x)))
    z = m.second(y)
    z += y
    return m.second(z.relu_() * y[:, :1]).mean((2, 3))


@pytest.mark.parametrize("profiled", ["both passes", "backward"])
def test_a_profiler_that_takes_pointers(profiled):
    def use(model):
        x = torch.randn(IMAGE)
        y = model(x) if profiled == "backward" else None
        with torch.profiler.profile(record_shapes=True):
            return torch.autograd.grad((model(x) if y is None else y).square().sum(), list(model.parameters()))

    like_stock(use, Block(residual))


def test_neither_the_engine_nor_a_view_has_values_written():
    model, x = ext.to_mkldnn(Block(residual)), torch.randn(IMAGE)
    with ext.report() as report:
        model(x).sum().backward()
    assert report.rows and not [row for row in report.rows if row.operator == "contiguous"]
