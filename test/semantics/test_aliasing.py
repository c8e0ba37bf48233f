"""No write is lost and no read is stale, by whichever way code reaches a lazy tensor's values."""

import copy
import ctypes
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import IMAGE, Block, assert_close, channels_last, is_lazy, like_stock, mkldnn, routed, trained
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import torch_mkldnn_ext as ext

pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage")


def on_another_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def through_pointer(pointer, t):
    return torch.tensor(np.ctypeslib.as_array((ctypes.c_float * t.numel()).from_address(pointer)))


def grown_storage(t):
    t.untyped_storage().resize_(2 * t.nbytes)
    return t + 0


class PassThroughMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class AddingMode(TorchDispatchMode):
    """Reads a tensor that is not among the operator's arguments."""

    def __init__(self, hidden):
        super().__init__()
        self.hidden = hidden

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {})) + self.hidden.cumsum(1)


def under(mode, function):
    with mode:
        return function()


READS = {
    "numpy": lambda t: torch.tensor(t.numpy()),
    "tolist": lambda t: torch.tensor(t[0, 3].tolist()),
    "dlpack": lambda t: torch.from_dlpack(t).clone(),
    "data_ptr": lambda t: through_pointer(t.data_ptr(), t),
    "const_data_ptr": lambda t: through_pointer(t.const_data_ptr(), t),
    "storage": lambda t: torch.empty(0).set_(t.untyped_storage().clone()),
    "grown storage": grown_storage,
    "set_": lambda t: torch.empty(0).set_(t) + 0,
    "resize_": lambda t: t.clone().resize_(3, *t.shape[1:])[:2],
    "as_strided": lambda t: t.as_strided((5, 7, 3), (1000, 27, 2), 11) + 0,
    "unfold": lambda t: t.unfold(2, 3, 2).sum(-1),
    "bits": lambda t: (t.view(torch.int32) < 0).float(),
    "complex": lambda t: torch.view_as_complex(t.view(-1, 2)).abs(),
    "lazy clone": lambda t: t._lazy_clone() + 0,
    "save": saved_and_loaded,
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "deepcopy": copy.deepcopy,
    "shared memory": lambda t: t.share_memory_() + 0,
    "sparse operand": lambda t: t + torch.ones(t.shape).to_sparse(),
    "another thread": lambda t: on_another_thread(lambda: (t.cumsum(1), F.max_pool1d(t[0], 2), t * 2)),
    "wrapper subclass": lambda t: (TwoTensor(t, t) * 2).cumsum(1).a,
    "subclass on another thread": lambda t: on_another_thread(lambda: TwoTensor(t, t).clone().roll(1).b),
    "dispatch mode": lambda t: under(PassThroughMode(), lambda: t.exp()),
    "held by a dispatch mode": lambda t: under(AddingMode(t), lambda: torch.ones(1)),
    "vmap": lambda t: torch.vmap(torch.cumsum, (0, None))(t, 0),
    "functionalize": lambda t: torch.func.functionalize(lambda u: u.clone().add_(u))(t),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_reads(read, layout):
    if layout is channels_last and read is READS["complex"]:
        layout = torch.clone  # stock has no such view

    def body(m, x):
        y = m.first(x)
        z = F.relu(m.norm(y))
        return [read(t.data) for t in (z, y)]

    like_stock(lambda m: m(layout(torch.randn(IMAGE))), Block(body))


def zero_by_numpy(t):
    t.numpy()[:, 3] = 0


WRITES = {
    "whole": lambda t: t.mul_(0.5),
    "activation": lambda t: F.hardtanh_(t, -0.5, 0.5),
    "slice": lambda t: t[:, 2:9].neg_(),
    "transposed": lambda t: t.transpose(1, 3).add_(torch.arange(16)),
    "view": lambda t: t.view(2, -1)[:, ::3].zero_(),
    "flattened slice": lambda t: t[:, :4].flatten(1)[:, ::2].fill_(2),
    "copy": lambda t: t.copy_(t.flip(0)),
    "index": lambda t: t.index_put_((t > 0.5,), torch.tensor(0.25)),
    "out": lambda t: torch.sin(t + 0, out=t),
    "foreach": lambda t: torch._foreach_mul_([t], 2),
    "random": lambda t: t.uniform_(),
    "numpy": zero_by_numpy,
    "storage": lambda t: t.untyped_storage().fill_(0),
    "another thread": lambda t: on_another_thread(t.mul_, 3),
    "wrapper subclass": lambda t: TwoTensor(t, t.clone()).mul_(2),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("target", range(5), ids=["convolved", "normed", "residual", "sum", "activated"])
@pytest.mark.parametrize("early", [False, True])
def test_a_write_that_autograd_does_not_see(write, target, early):
    """The write reaches all that shares the storage, saved tensors included, but no value that was computed before."""

    def body(m, x):
        values = []

        def keep(t):
            values.append(t)
            if early and len(values) == target + 1:
                write(t.data)
            return t

        y = keep(m.norm(keep(m.first(x))))
        total = keep(y + keep(m.second(x)))
        out = m.second(keep(F.relu(total))) + m.first(F.silu(y))
        if not early:
            write(values[target].data)
        return [out, *(t * 1 for t in values)]

    like_stock(trained(), Block(body))


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("target", range(3), ids=["plain part", "formula part", "whole"])
@pytest.mark.parametrize("early", [False, True])
def test_a_concatenation_is_a_copy(write, target, early):
    def body(m, x):
        values = [m.first(x), F.relu(m.norm(m.second(x)))]
        values.append(torch.cat([values[0][:, :8], values[1].chunk(2, 1)[1]], 1))
        if early:
            write(values[target].data)
        out = m.second(values[2])
        if not early:
            write(values[target].data)
        return [out, *(t * 1 for t in values)]

    like_stock(trained(), Block(body))


@pytest.mark.parametrize("activation", [F.relu, F.relu6])
def test_a_write_to_an_activation_that_a_convolution_would_differentiate(activation):
    def body(m, x):
        before = m.norm(m.first(x.repeat(8, 1, 2, 1)))
        after = activation(before)
        out = m.second(after)
        before.data.neg_()
        return out

    like_stock(trained(), Block(body))


def test_copies_are_independent_and_aliases_are_not():
    def body(m, x):
        y = m.norm(m.first(x))
        copies = [y.clone(), y.flatten(2).transpose(1, 2).contiguous(), y.permute(0, 2, 3, 1).reshape(-1, 16), y + 0]
        for i, t in enumerate(copies):
            t.add_(i + 1)
        y.contiguous().mul_(2)
        return y, y[:, :4], *copies

    like_stock(trained(lambda m, ys: (ys[0].add_(1), *ys[1:])), Block(body))


@pytest.mark.parametrize("written", range(4))
def test_mkldnn_outputs_share_history_with_each_other_and_with_what_the_model_kept(written):
    def body(m, x):
        m.kept = m.first(x)
        return m.kept, m.kept[:, :4], m.kept

    def use(model):
        x = torch.randn(IMAGE)
        tensors = *model(mkldnn(x) if "forward" in vars(model) else x), model.kept
        tensors[written].mul_(3)
        results = [t.to_dense() + 0 for t in tensors]
        return results, torch.autograd.grad(sum(t.sin().sum() for t in results), model.first.weight)

    like_stock(use, Block(body))


def test_freeing_a_source_does_no_harm_and_freeing_what_backward_needs_is_an_error():
    def body(m, x):
        source = m.first(x)
        y = m.norm(source)
        source.untyped_storage().resize_(0)
        return y + 0

    like_stock(lambda m: m(torch.randn(IMAGE)), Block(body))
    with pytest.raises(RuntimeError, match="storage has been resized to 0"):
        ext.to_mkldnn(Block(body))(torch.randn(IMAGE)).sum().backward()


def test_nothing_is_lazy_over_memory_that_the_user_holds():
    def body(m, x):
        array = x.numpy()
        y = m.norm(x)
        total = m.norm(m.first(x)) + x
        joined = torch.cat([x, m.first(x)], 1)
        array[:] = 0
        return y, total, joined

    like_stock(torch.no_grad()(lambda m: m(channels_last(torch.randn(IMAGE)))), Block(body))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", ["batch", "instance", "group"])
@pytest.mark.parametrize("around", ["plain", "checkpoint", "penalty"])
def test_parameters_changed_before_backward(around, kind, training):
    def body(m, x):
        def block(x):
            y = m.first(x)
            if kind == "instance":
                y = F.instance_norm(y, m.norm.running_mean, m.norm.running_var, m.norm.weight, None, training)
            elif kind == "group":
                y = F.group_norm(y, 4, m.norm.weight)
            else:
                y = m.norm(y)
            return F.silu(y) * m.norm.bias.view(-1, 1, 1)

        if around == "penalty":
            return torch.autograd.grad(block(x).square().sum(), x, create_graph=True)[0]
        return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False) if around == "checkpoint" else block(x)

    def change(m, y):
        for t in (*m.parameters(), m.norm.running_mean, m.norm.running_var):
            t.data.mul_(1.5).add_(0.1)
        return y

    like_stock(trained(change), Block(body).train(training))


def test_a_parameter_replaced_by_another_shape_before_backward_is_an_error():
    model = ext.to_mkldnn(Block(lambda m, x: m.first(x)))
    y = model(torch.randn(IMAGE, requires_grad=True))
    model.first.weight.data = torch.ones(3)
    with pytest.raises(RuntimeError, match=r"saved for backward, but it now has size \[3\]"):
        y.sum().backward()


@pytest.mark.parametrize(
    "hooks",
    [
        (torch.clone, torch.clone),
        (lambda t: t.detach().numpy().copy(), torch.from_numpy),
        (lambda t: t.double() if t.is_floating_point() else t, lambda t: t.float() if t.is_floating_point() else t),
    ],
)
def test_saved_tensor_hooks(hooks):
    def body(m, x):
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            y = F.relu(m.norm(m.first(x)) + x)
            return F.max_pool2d(F.prelu(m.second(y), m.norm.bias) * y.mean((2, 3), keepdim=True), 2)

    like_stock(trained(), Block(body))


def test_threads_materialize_one_tensor_at_once():
    def body(m, x):
        y = m.norm(m.first(x))
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda i: y.cumsum(i % 4) if i % 3 else y * i, range(1, 13)))

    like_stock(torch.no_grad()(lambda m: [m(torch.randn(IMAGE)) for _ in range(10)]), Block(body))


def test_without_fusion_nothing_is_lazy_in_either_pass():
    def checked(t):
        assert not is_lazy(t)
        t.register_hook(lambda grad: seen.append(is_lazy(grad)))
        return t

    def body(m, x):
        with ext.flags(fusion=False):
            y = checked(F.relu(checked(checked(m.norm(checked(m.first(x)))) + x)))
            return checked(checked(F.max_pool2d(checked(m.second(y)), 2)).mean((2, 3)))

    seen = []
    like_stock(trained(), Block(body))
    assert seen == [False] * 14


def write_through_view(y):
    y.view(2, -1)[:, ::3].mul_(2)
    return y


def write_to_source(y):
    view = y.view(2, -1)
    y.relu_()
    return view * 1


def write_through_data(y):
    y.data.view(2, -1)[:, 99:].zero_()
    return y * 1


def write_through_numpy(y):
    zero_by_numpy(y.detach().view(2, -1))
    return y * 1


def write_through_two_views(y):
    y.view(32, -1)[3:].t().unsqueeze(0).mul_(2)
    y.view(-1).tanh_()
    return y


def write_through_view_of_slice(y):
    y[1, 2:].view(-1).neg_()
    return y


FORCED_VIEW_USES = {
    "read": lambda y: y.view(2, -1) * 2,
    "write through it": write_through_view,
    "write to its source": write_to_source,
    "write through data": write_through_data,
    "write through numpy": write_through_numpy,
    "write through two": write_through_two_views,
    "read its source while writing it": lambda y: y.view(2, -1).add_(y.flip(0).reshape(2, -1)),
    "of a slice": write_through_view_of_slice,
    "in a layer": lambda y: F.linear(y.view(2, -1), torch.ones(3, y[0].numel())),
}


@pytest.mark.parametrize("use", FORCED_VIEW_USES.values(), ids=FORCED_VIEW_USES)
def test_a_view_that_stock_refuses_on_channels_last_input_is_a_view(use):
    model = Block(lambda m, x: use(m.first(x)))
    torch.manual_seed(1)
    want = trained()(copy.deepcopy(model))
    for layout in (channels_last, lambda t: mkldnn(t.movedim(1, -1)).movedim(-1, 1).detach()):
        torch.manual_seed(1)
        got = trained(layout=layout)(ext.to_mkldnn(copy.deepcopy(model)))
        for a, b in ((got[0][0], want[0][0]), (got[1], want[1]), (got[2][2], want[2][2])):
            assert_close(a, b)


def test_a_view_that_only_channels_last_memory_has_is_a_view():
    def forward(x):
        y = F.conv2d(x, torch.ones(16, 16, 1, 1))
        y.permute(0, 2, 3, 1).view(-1, 16)[:, 3] = 7
        return y

    assert routed(forward)(torch.randn(IMAGE))[:, 3].eq(7).all()


def test_a_forced_view_outlives_the_forward_pass():
    def body(m, x):
        m.kept = m.first(x)
        return m.kept.view(2, -1)

    model = ext.to_mkldnn(Block(body))
    with torch.no_grad():
        flat = model(channels_last(torch.randn(IMAGE)))
    flat[0] = 1
    model.kept.view(2, -1)[1] = 2
    assert model.kept.mean((1, 2, 3)).tolist() == flat.mean(1).tolist() == [1, 2]


def test_other_views_are_refused_as_in_stock():
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        routed(lambda x: x.t().view(-1))(torch.randn(3, 4))
    with pytest.raises(RuntimeError, match="invalid for input of size"):
        routed(lambda x: x.view(5, -1))(channels_last(torch.randn(IMAGE)))
