"""A converted module is an ordinary module: it can be copied, wrapped, dropped, interrupted and transformed."""

import copy
import functools
import gc
import inspect
import pickle
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, IMAGE, Block, Lambda, assert_close, like_stock, run_python, trained
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_mkldnn_ext as ext

pytestmark = pytest.mark.filterwarnings("ignore")


def is_routed(function):
    with ext.report() as report:
        function(torch.randn(IMAGE))
    return any(row.operator == "convolution" for row in report.rows)


def copy_of_dict(module):
    other = object.__new__(type(module))
    vars(other).update(vars(module))
    return other


def replica(module):
    other = module._replicate_for_data_parallel()
    other.weight, other.bias = module.weight * 2, module.bias
    return other


COPIES = [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), replica, copy_of_dict]


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_copy_runs_itself(duplicate):
    def use(model):
        other, x = duplicate(model), torch.randn(IMAGE)
        other.stride = (2, 2)
        return other(x), other.forward(x), model(x)

    like_stock(use, nn.Conv2d(16, 4, 3))
    assert is_routed(duplicate(ext.to_mkldnn(nn.Conv2d(16, 4, 3))))


@pytest.mark.parametrize("duplicate", COPIES[:4])
def test_the_forward_of_a_copy_that_was_never_called(duplicate):
    other = duplicate(ext.to_mkldnn(nn.Conv2d(16, 4, 3)))
    other.stride = (2, 2)
    assert other.forward(torch.randn(IMAGE)).shape[2:] == (11, 13) and is_routed(other.forward)


def wrap_as_trainers_do(model):
    function = model.forward.__func__
    model.forward = types.MethodType(functools.wraps(function)(lambda *args: function(*args) + 1), model)
    return model


def test_a_forward_that_a_trainer_has_wrapped():
    def use(model):
        other = copy.deepcopy(wrap_as_trainers_do(model))
        nn.init.zeros_(model.weight)
        return other(torch.randn(IMAGE)), list(inspect.signature(other.forward).parameters)

    like_stock(use, nn.Conv2d(16, 4, 3))
    model = wrap_as_trainers_do(ext.to_mkldnn(nn.Conv2d(16, 4, 3)))
    wrapper = model.forward
    assert is_routed(copy.deepcopy(model)) and ext.to_mkldnn(model).forward is wrapper
    with pytest.raises(RuntimeError, match="another library has wrapped"):
        ext.to_dense(model)


def test_a_forward_of_the_instance_is_kept_and_given_back():
    model = wrap_as_trainers_do(nn.Conv2d(16, 4, 3))
    like_stock(lambda m: copy.deepcopy(m)(torch.randn(IMAGE)), model)
    own = model.forward
    assert is_routed(ext.to_mkldnn(model)) and ext.to_dense(model).forward is own


def test_one_module_may_borrow_the_forward_of_another():
    first, second = (ext.to_mkldnn(nn.Conv2d(16, 4, 3)) for _ in range(2))
    first.forward, x = second.forward, torch.randn(IMAGE)
    assert torch.equal(first(x), second(x))


def test_a_dropped_model_is_freed_at_once():
    gc.disable()
    try:
        model = ext.to_mkldnn(Block(lambda m, x: m.norm(m.first(x))), BF16)
        model(torch.randn(IMAGE)).sum().backward()
        references = [weakref.ref(t) for t in (model, model.first.weight, copy.deepcopy(model).first.weight)]
        del model
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("cycle", [False, True])
def test_a_forward_keeps_working_when_its_module_is_dropped(cycle):
    model, x = ext.to_mkldnn(nn.Conv2d(16, 4, 3), BF16), torch.randn(IMAGE)
    model.stride, model.itself = (2, 2), [model] * cycle
    expected, forward = model(x), model.forward
    del model
    gc.collect()
    assert torch.equal(forward(x), expected)


def test_lazy_and_parametrized_modules():
    def use(model):
        y = model(torch.randn(IMAGE))
        nn.utils.parametrizations.weight_norm(model[0])
        return y, trained()(copy.deepcopy(model))

    like_stock(use, nn.Sequential(nn.LazyConv2d(8, 3), nn.Tanh()))


def test_an_interrupt_never_leaves_routing_on():
    run_python("""
        import random, signal, torch, torch_mkldnn_ext
        model, x = torch_mkldnn_ext.to_mkldnn(torch.nn.Conv2d(8, 8, 1)), torch.randn(1, 8, 4, 4)
        plain = torch.nn.Conv2d(8, 8, 1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        for _ in range(2000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    model(x)
                plain(x)
            except KeyboardInterrupt:
                pass
            assert plain(x).grad_fn.name() == "ConvolutionBackward0"
    """)


def dropped(m, x):
    return m.second(F.dropout(F.relu(m.norm(m.first(x))))).view(2, -1).view(x.shape)


def with_tangent(m, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(m.norm(m.second(forward_ad.make_dual(m.first(x), x))).view(2, -1)))


def keep_convolutions(ctx, op, *args, **kwargs):
    return op == torch.ops.aten.convolution.default


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, keep_convolutions)
FEATURES = {
    "reentrant checkpoint": lambda m, x: checkpoint(dropped, m, m.first(x), use_reentrant=True),
    "checkpoint": lambda m, x: checkpoint(dropped, m, m.first(x), use_reentrant=False),
    "selective checkpoint": lambda m, x: checkpoint(dropped, m, m.first(x), use_reentrant=False, context_fn=SELECTIVE),
    "checkpoint of a tensor materialized later": lambda m, x: (
        checkpoint(
            lambda t: F.max_pool1d(F.silu(F.instance_norm(t)), 2), y := m.first(x).flatten(2), use_reentrant=False
        ).sum()
        + y.cumsum(1)
    ),
    "cond": lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.first(x),)),
    "cond over layers": lambda m, x: torch.cond(x.sum() > 0, m.first, m.second, (m.first(x),)),
    "compiled function": lambda m, x: torch.compile(lambda t: m.second(t.sin()), backend="aot_eager")(m.first(x)),
    "forward AD": with_tangent,
    "func.grad": lambda m, x: torch.func.grad(lambda t: m.second(t).tanh().sum())(m.first(x)),
    "vmap": lambda m, x: torch.vmap(m.second)(m.first(x)),
}


@pytest.mark.parametrize("body", FEATURES.values(), ids=FEATURES)
def test_parts_of_torch_inside_a_converted_model(body):
    torch.compiler.reset()
    like_stock(trained(), Block(body))


def test_flex_attention():
    model = Block(lambda m, x: flex_attention(m.first(x), m.second(x), m.norm(x)))
    like_stock(torch.no_grad()(lambda m: m(torch.randn(IMAGE))), model)


def test_transforms_of_a_converted_model():
    def use(model):
        x, parameters = torch.randn(IMAGE), dict(model.named_parameters())
        loss = lambda p, sample: torch.func.functional_call(model, p, sample[None]).square().sum()  # noqa: E731
        return torch.vmap(torch.func.grad(loss), (None, 0))(parameters, x), torch.func.jvp(model, (x,), (x.sin(),))

    like_stock(use, Lambda(lambda m, x: m.conv(x).tanh().view(len(x), -1), conv=nn.Conv2d(16, 4, 3)))


def test_compiling_the_forward_or_the_module_in_place():
    model, x = ext.to_mkldnn(Block(lambda m, x: m.first(x).sin())), torch.randn(IMAGE)
    expected = model(x)
    assert_close(torch.compile(model.forward, backend="eager", fullgraph=True)(x), expected)
    model.compile(backend="eager", fullgraph=True)
    assert_close(model(x), expected)
