"""Inside a converted model, every tensor and gradient has stock's sizes and strides, and random numbers are stock's."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    F32,
    IMAGE,
    Block,
    Lambda,
    as_lazy,
    channels_last,
    is_lazy,
    like_stock,
    mkldnn,
    routed,
    sample_inputs,
    trained,
)
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_mkldnn_ext as ext

pytestmark = pytest.mark.filterwarnings("ignore")


def conv(x, weight=lambda w: w, kernel=3, transposed=False, **options):
    w = weight(torch.randn(x.shape[1], x.shape[1], *[kernel] * (x.dim() - 2))).requires_grad_()
    return getattr(F, f"conv{'_transpose' * transposed}{x.dim() - 2}d")(x, w, padding=1, **options), w


def pool(name, *args, **options):
    return lambda x: getattr(F, f"{name}{x.dim() - 2}d")(x, *args, **options)


def per_channel(x):
    return torch.randn(x.shape[1], *[1] * (x.dim() - 2), requires_grad=True)


def other_order(x):
    return channels_last(torch.randn(x.shape)) if x.is_contiguous() else torch.randn(x.shape)


LINEAR = {3: "linear", 4: "bilinear", 5: "trilinear"}
LAYERS = {
    "conv": conv,
    "pointwise conv": lambda x: conv(x, kernel=1),
    "dilated conv": lambda x: conv(x, kernel=2, dilation=2),
    "channels-last weight": lambda x: conv(x, channels_last),
    "transposed conv": lambda x: conv(x, transposed=True, stride=2),
    "linear": lambda x: [
        F.linear(x.movedim(1, -1), torch.randn(5, x.shape[1], requires_grad=g)) for g in (False, True)
    ],
    "linear over the width": lambda x: F.linear(x, torch.randn(5, x.shape[-1]), torch.randn(5)),
    "batch norm": lambda x: F.batch_norm(x, None, None, training=True),
    "frozen norm": lambda x: F.batch_norm(x, torch.randn(x.shape[1]), torch.ones(x.shape[1])),
    "instance norm": lambda x: F.instance_norm(x, None, None),
    "group norm": lambda x: F.group_norm(x, 2),
    "layer norm": lambda x: F.layer_norm(x.movedim(1, -1), x.shape[1:2]),
    **{
        name: getattr(F, name)
        for name in ["relu", "relu6", "leaky_relu", "silu", "hardswish", "gelu", "elu", "mish", "sigmoid", "softplus"]
    },
    "in place": lambda x: F.silu(x.clone(), inplace=True).add_(x).relu_(),
    "prelu": lambda x: F.prelu(x, torch.rand(x.shape[1])),
    "add": lambda x: (x + other_order(x), other_order(x) + x),
    "mul": lambda x: (x * other_order(x), other_order(x) * x, x * x),
    "where": lambda x: (torch.where(x > 0, other_order(x), x), x.masked_fill(x > 0, 2)),
    "scale": lambda x: (x * per_channel(x), per_channel(x) * x),
    "scale of rows": lambda x: x.contiguous() * torch.rand(x.shape[-1], requires_grad=True),
    "mean": lambda x: (x.mean(list(range(2, x.dim()))), x.mean(1, keepdim=True), x.mean(0), x.mean(-1)),
    "reductions": lambda x: (x.sum(-1), x.amax(1), x.var(0, correction=0), *x.max(-1), x.norm(dim=1)),
    "cat": lambda x: (torch.cat([x, x], 1), torch.cat([x, other_order(x)], 1), torch.cat([x, x], -1)),
    "chunk": lambda x: [part.tanh() for part in x.chunk(2, 1)],
    "pad": lambda x: [F.pad(x, [a] * (2 * x.dim() - 4), mode) for a in (0, 1) for mode in ("constant", "replicate")],
    "max pool": pool("max_pool", 3, 2, 1),
    "max pool with indices": pool("max_pool", 3, 2, 1, return_indices=True),
    "average pool": pool("avg_pool", 1, 2),
    "adaptive pools": lambda x: [pool(f"adaptive_{k}_pool", size)(x) for k in ("avg", "max") for size in (1, 3)],
    "interpolate": lambda x: [F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", LINEAR[x.dim()])],
    "bicubic": lambda x: F.interpolate(x if x.dim() == 4 else x.flatten(2)[..., None], None, 2, "bicubic"),
    "shuffle": lambda x: (F.channel_shuffle(x, 2), x.unflatten(1, (2, -1)).transpose(1, 2).contiguous().flatten(1, 2)),
    "copies": lambda x: (x.clone(), x.contiguous(), x.double(), x[:, ::2].clone(), x.movedim(1, -1).contiguous()),
    "softmax": lambda x: (x.softmax(1), x.movedim(1, -1).log_softmax(-1)),
    "random": lambda x: (
        F.dropout(x),
        x + torch.randn_like(x),
        F.rrelu(x, training=True),
        x.detach().sigmoid().bernoulli(),
    ),
}
SIZES = [IMAGE, (1, 16, 40, 33), (3, 8, 1, 700), (2, 16, 600), (2, 16, 8, 9, 10), (2, 4, 3, 3)]
INPUTS = {
    "plain": lambda x: x,
    "lazy": as_lazy,
    "formula": lambda x: as_lazy(x, formula=True),
    "slice": lambda x: as_lazy(torch.cat([x, x], 1))[:, : x.shape[1]],
    "transposed": lambda x: as_lazy(x).transpose(0, -1).tanh().transpose(0, -1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_and_their_gradients(name):
    rng = random.Random(name)
    for size, order, source in itertools.product(SIZES, (torch.clone, channels_last), INPUTS):
        grad_order, graph = rng.choice([torch.clone, channels_last]), rng.random() < 0.2
        if name == "instance norm" and size[0] == 1:
            grad_order = torch.clone  # stock misreads any other

        def forward(_, x, source=source):
            x = INPUTS[source](x)
            return x, *tree_leaves(LAYERS[name](x))

        def use(model, size=size, order=order, grad_order=grad_order, graph=graph):
            x, *results = model(order(torch.randn(size)).requires_grad_())
            inputs = [x, *(t for t in results if t.is_leaf and t.requires_grad)]
            outputs = [t for t in results if t.grad_fn]
            grads = [grad_order(torch.randn(y.shape, dtype=y.dtype)) for y in outputs]
            return results, [
                torch.autograd.grad(y, inputs, g, retain_graph=True, create_graph=graph)
                for y, g in zip(outputs, grads, strict=True)
            ]

        try:
            like_stock(use, Lambda(forward))
        except AssertionError as error:
            raise AssertionError(f"{size}, {order.__name__}, {source}, {grad_order.__name__}, {graph}") from error


@pytest.mark.parametrize("name", LAYERS)
def test_dimensions_of_size_one_with_any_stride(name):
    """Such a stride selects no element, but it may select a memory format, and so the order in which dropout draws."""
    rng = random.Random(name)
    for _ in range(12):
        size = [2, 16, *rng.choice([(600,), (24, 28), (8, 9, 10)])]
        for d in rng.sample(range(len(size)), rng.choice([1, 1, 2])):
            size[d] = 1
        order, widens = rng.sample(range(len(size)), len(size)), rng.random() < 0.7

        def forward(_, x, widens=widens):
            if widens:
                x = getattr(F, f"conv{x.dim() - 2}d")(x, torch.randn(16, x.shape[1], *[1] * (x.dim() - 2)))
            return [F.dropout(y) for y in tree_leaves(LAYERS[name](x)) if y.is_floating_point()]

        def use(model, size=size, order=order):
            return model(torch.randn([size[d] for d in order]).movedim(list(range(len(size))), order))

        try:
            use(Lambda(forward))
        except (RuntimeError, ValueError):
            continue  # the layer needs more channels or pixels
        try:
            like_stock(use, Lambda(forward))
        except AssertionError as error:
            raise AssertionError(f"{size}, {order}, {widens}") from error


@pytest.mark.parametrize("name", LAYERS)
def test_a_second_derivative_exists_where_stocks_does(name):
    """It may be zero, and a program that asks for it still gets one."""

    def use(model):
        x = torch.randn(IMAGE, requires_grad=True)
        total = sum(y.sum() for y in tree_leaves(model(x)) if y.grad_fn)
        (first,) = torch.autograd.grad(total * torch.ones((), requires_grad=True), x, create_graph=True)
        (second,) = torch.autograd.grad((first * torch.randn(IMAGE)).sum(), x, allow_unused=True)
        return second is None

    like_stock(use, Lambda(lambda _, x: LAYERS[name](as_lazy(x))))


def image_samples(op):
    """A few samples with three to five dimensions, or else with fewer, which `lazy_like` can add."""
    found = sample_inputs(op, F32, op.supports_autograd)
    ranks = [[t.dim() for t in tree_leaves((s.input, s.args)) if can_be_lazy(t)] for s in found]
    for fewest in (3, 2, 1):
        chosen = [s for s, dims in zip(found, ranks, strict=True) if max(dims, default=0) >= fewest]
        if chosen:
            break
    return chosen[:: max(1, len(chosen) // 3)][:3]


def can_be_lazy(t):
    return torch.is_tensor(t) and t.dtype == F32 and t.layout == torch.strided and 1 <= t.dim() <= 5 and t.numel() > 1


def lazy_like(t):
    """A matrix or a vector becomes a view of a lazy sequence."""
    return as_lazy(t) if t.dim() >= 3 else as_lazy(t.view(1, len(t), -1)).view(t.shape)


def squeezed(t):
    return t.squeeze(), torch.tensor(t.shape)


# These give arbitrary values, read past the tensor, or do not run on dense CPU tensors.
UNDEFINED = ("empty", "new_empty", "resize", "sparse.", "to_sparse", "jiterator", "as_strided")
# These take no tensor of several elements.
NO_IMAGE = {"arange", "broadcast_shapes", "eye", "full", "item", "linspace", "logspace", "ones", "randint", "randn"}
NO_IMAGE |= {"scalar_tensor", "zeros", *(op.name for op in op_db if op.name.startswith("signal.windows."))}


@pytest.mark.parametrize(
    "op",
    [
        op
        for op in op_db
        if F32 in op.supported_dtypes("cpu") and not op.name.startswith(UNDEFINED) and op.name not in NO_IMAGE
    ],
    ids=lambda op: op.full_name,
)
def test_every_operator_on_lazy_input(op):
    views = (lambda t: t, lambda t: t.transpose(0, -1))
    if "flash_attention_for_cpu" in op.name:
        views = views[:1]  # stock's kernel misreads the other
    samples = image_samples(op)
    if type(op).__name__ in ("UnaryUfuncInfo", "BinaryUfuncInfo") or op.name.startswith("new_"):
        first = sample_inputs(op, F32, op.supports_autograd)[0]
        grown = [torch.rand(2, 3, 4, 5) + 0.1 if torch.is_tensor(t) else t for t in (first.input, *first.args)]
        first.input, first.args = grown[0].requires_grad_(op.supports_autograd), tuple(grown[1:])
        samples = [first]
    compared, given_lazy = 0, []
    for sample, view in itertools.product(samples, views):

        def forward(_, sample=sample, view=view):
            given = tree_map_only(
                torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), (sample.input, sample.args)
            )
            x, args = tree_map_only(
                torch.Tensor, lambda t: view(lazy_like(view(t).contiguous())) if can_be_lazy(t) else t, given
            )
            given_lazy.extend(is_lazy(t) for t in tree_leaves((x, args)) if torch.is_tensor(t))
            results = tree_leaves(op(x, *args, **sample.kwargs))
            leaves = [t for t in tree_leaves((x, args)) if torch.is_tensor(t) and t.requires_grad]
            if len(results) != 1 or not torch.is_tensor(results[0]):
                return results
            outputs = [t for t in tree_leaves(sample.output_process_fn_grad(results[0])) if t.requires_grad]
            if not outputs:
                return results
            grads = [torch.ones(y.shape).cumsum(0).to(y.dtype) for y in outputs]
            grads = [lazy_like(g) if can_be_lazy(g) else g for g in grads]
            found = torch.autograd.grad(outputs, leaves, grads, allow_unused=True)
            return results + [g for g in found if g is not None]

        try:
            torch.default_generator.manual_seed(0)
            expected = Lambda(forward)()
        except RuntimeError:
            if view is views[0]:
                raise
            continue  # stock wants another order
        compared += sum(int(torch.as_tensor(t).to_dense().isnan().logical_not().sum()) for t in expected)
        torch.default_generator.manual_seed(0)
        got = ext.to_mkldnn(Lambda(forward))()
        if not any(t.dim() >= 3 for t in tree_leaves((sample.input, sample.args)) if can_be_lazy(t)):
            # In a matrix, the stride of a dimension of size 1 selects neither an element nor a memory format.
            got, expected = tree_map_only(torch.Tensor, squeezed, (got, expected))
        torch.testing.assert_close(got, expected, rtol=2e-4, atol=2e-4, equal_nan=True, check_stride=True)
    assert compared, "no sample gave a number"
    assert any(given_lazy), "no input was lazy"


def test_a_chain_of_common_layers_changes_order_only_at_its_ends():
    def body(m, x):
        y = F.elu(m.norm(m.first(x)))
        y = y * F.adaptive_avg_pool2d(y, 1).sigmoid()
        kept, refined = torch.cat([y, y.tanh()], 1).chunk(2, 1)
        y = F.interpolate(F.avg_pool2d(kept + m.second(refined), 2), scale_factor=2)
        y = F.layer_norm(y.permute(0, 2, 3, 1), (16,)).permute(0, 3, 1, 2)
        return m.second(F.pad(y, (1, 1, 1, 1), "reflect")).mean((2, 3))

    like_stock(trained(), Block(body))
    with ext.report() as report:
        trained()(ext.to_mkldnn(Block(body)))
    copied = sum(row.bytes_copied for row in report.rows if row.operator != "mul")  # which keeps a copy of its gate
    if torch.__version__ >= "2.16":  # where a mean's gradient repeats a value for each channel, which is copied too
        copied -= 4 * 2 * 16
    assert copied == 4 * (3 * torch.Size(IMAGE).numel() + 2 * 16 * 26 * 30)  # the input twice, and both ends' gradients


def test_what_python_holds_is_plain_when_forward_ends():
    def body(m, x):
        m.kept = m.first(x)
        y = m.norm(m.second(m.kept))
        assert is_lazy(m.kept) and is_lazy(y)
        return {"result": [y]}

    model, x = ext.to_mkldnn(Block(body)), torch.randn(IMAGE, requires_grad=True)
    y = model(x)["result"][0]
    y.sum().backward()
    assert all(torch._C._dispatch_keys(t) == torch._C._dispatch_keys(x) for t in (y, model.kept, x.grad))


def test_an_mkldnn_tensor_draws_random_numbers_as_a_contiguous_one():
    x, results = torch.randn(IMAGE), []
    for given in (x, mkldnn(x)):
        torch.default_generator.manual_seed(0)
        results.append(F.dropout(as_lazy(given)).to_dense())
    assert torch.equal(*results) and 0 < results[0].count_nonzero() < x.numel()


def test_legacy_constructors_and_type_checks():
    def check(x):
        y = as_lazy(x)
        assert isinstance(y, torch.FloatTensor) and not isinstance(y, torch.DoubleTensor)
        made = y.new_tensor([1, 2]), y.new(3).zero_(), y.new([4.0])
        assert is_lazy(y)
        return made

    assert [t.tolist() for t in routed(check)(torch.randn(IMAGE))] == [[1, 2], [0, 0, 0], [4]]
