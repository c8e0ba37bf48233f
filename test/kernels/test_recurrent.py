"""LSTM and GRU against float64, and their dtypes, strides, dropout masks and saved tensors against stock's."""

import copy
import random

import pytest
import torch
from helpers import BF16, F32, LIMITS, RAN, Lambda, assert_close, assert_same_bits, like_stock, rows_of, threads
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from wrong_kernels import wrong_kernel

import torch_mkldnn_ext as ext

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

KINDS = {"lstm": (nn.LSTM, {}), "gru": (nn.GRU, {}), "projected": (nn.LSTM, {"proj_size": 9})}


def layer_of(kind, inputs=10, units=21, **options):
    cell, more = KINDS[kind]
    return cell(inputs, units, **more | options)


def initial_states(layer, *batch):
    widths = [layer.proj_size or layer.hidden_size, layer.hidden_size][: 1 + isinstance(layer, nn.LSTM)]
    return [torch.randn(layer.num_layers * (1 + layer.bidirectional), *batch, width) for width in widths]


def call(layer, x, states=(), lengths=None):
    """The output and the final states, as a list."""
    if lengths:
        x = pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
    y, final = layer(x, (tuple(states) if len(states) > 1 else states[0]) if states else None)
    return [y.data if lengths else y, *tree_leaves(final)]


def train(layer, x, states=(), lengths=None, used=slice(None), autocast=False):
    """The results, and the gradients of the input, states and parameters, for a fixed loss on the `used` results."""
    dtype = layer.weight_hh_l0.dtype
    x, *states = leaves = [t.detach().to(dtype).requires_grad_() for t in (x, *states)]
    torch.manual_seed(5)
    with torch.autocast("cpu", enabled=autocast):
        results = call(layer, x, states, lengths)
    grads = [torch.randn(y.shape).to(BF16).to(y.dtype) for y in results[used]]
    return [*results, *torch.autograd.grad(results[used], [*leaves, *layer.parameters()], grads)]


def check(layer, x, states=(), dtype=F32, **options):
    layer, x, states = layer.to(dtype), x.to(dtype), [state.to(dtype) for state in states]
    expected = train(copy.deepcopy(layer).double(), x, states, **options)
    with ext.report() as report:
        results = train(ext.to_mkldnn(layer), x, states, **options)
    assert rows_of(report, layer.mode.lower()) == RAN
    for i, (got, want) in enumerate(zip(results, expected, strict=True)):
        assert_close(got, want, LIMITS[dtype], f"result {i}")
    return results


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("seed", range(36))
def test_random_layers_match_float64(seed, dtype):
    rng = random.Random(seed)
    kind, units = list(KINDS)[seed % 3], rng.choice([7, 16, 33, 64, 70, 131])
    options = {name: rng.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    if kind == "projected":
        options["proj_size"] = rng.randint(units // 2, units - 1)
    # The limit for bf16 is that of one operator, and each layer rounds its result.
    layers = rng.randint(1, 3) if dtype == F32 else 1
    layer = layer_of(kind, rng.choice([3, 8, 45]), units, num_layers=layers, **options)
    layer.dropout = rng.choice([0, 0.3])
    steps, batch = rng.randint(4, 12), rng.choice([1, 2, 7, 20, 101])
    x = torch.randn(*((batch, steps) if layer.batch_first else (steps, batch)), layer.input_size)
    lengths = [rng.randint(4 if i == 0 else 1, steps) for i in range(batch)] if rng.random() < 0.5 else None
    with threads(rng.choice([1, 2, 3, 5])):
        check(layer, x, initial_states(layer, batch) if rng.random() < 0.7 else (), dtype, lengths=lengths)


@pytest.mark.parametrize("kind", KINDS)
def test_threads_that_share_the_weights_give_the_same_bits(kind):
    """One sequence through large weights is cut by units. Its input is one-hot, so the input's product is exact."""
    layer = layer_of(kind, 6, 600, bias=False, **({"proj_size": 500} if kind == "projected" else {}))
    x, states = torch.eye(6).repeat(4, 1)[:, None], initial_states(layer, 1)
    with threads(3):
        shared = check(layer, x, states)
    with threads(1):
        alone = train(layer, x, states)
    for i in range(1 + len(states)):
        assert_same_bits(shared[i], alone[i])


@pytest.mark.parametrize("kind", KINDS)
def test_an_unbatched_sequence(kind):
    layer = layer_of(kind, bidirectional=True)
    check(layer, torch.randn(9, 10), initial_states(layer))


@pytest.mark.parametrize("used", [slice(1), slice(1, 2), slice(-1, None)], ids=["output", "hidden", "last"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_loss_on_one_result(kind, used):
    check(layer_of(kind, num_layers=2, bidirectional=True), torch.randn(6, 3, 10), lengths=[2, 6, 5], used=used)


@pytest.mark.parametrize("kind", KINDS)
def test_saturated_gates_and_non_finite_values(kind):
    layer, x = layer_of(kind, bidirectional=True).requires_grad_(False), torch.randn(7, 5, 10)
    x[2, 0, 0], x[3, 1, 4], x[4, 2, 1], x[1, 3, 2] = torch.nan, torch.inf, -1e30, 1e4

    def results_of(model, x):
        results = call(model, x.requires_grad_())
        return *results, *torch.autograd.grad(sum(y.sum() for y in results), x)

    expected = results_of(copy.deepcopy(layer).double(), x.double())
    with ext.report() as report:
        for got, want in zip(results_of(ext.to_mkldnn(layer), x), expected, strict=True):
            assert_close(got, want)
    assert rows_of(report, layer.mode.lower()) == RAN


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("lengths", [None, [3, 8, 8, 1]], ids=["equal", "packed"])
@pytest.mark.parametrize("kind", KINDS)
def test_dtypes_strides_and_the_generator_are_stocks(kind, lengths, autocast):
    layer = layer_of(kind, num_layers=2, dropout=0.2, batch_first=True, bidirectional=True)
    if autocast and kind == "lstm" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("stock's LSTM fails under autocast on this CPU")

    def use(model):
        results = train(model, torch.randn(4, 8, 10), initial_states(model, 4), lengths, autocast=autocast)
        return results, results[0]._is_view(), torch.rand(3)

    with ext.report() as report, ext.verify():
        like_stock(use, layer, 3 * LIMITS[BF16] if autocast else LIMITS[F32])  # both sides round, in two layers
    assert rows_of(report, layer.mode.lower()) == RAN


@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_of_a_transposed_sequence_has_stocks_strides(kind):
    like_stock(lambda model: train(model, torch.randn(1, 10, 9).permute(2, 0, 1)), layer_of(kind))


@pytest.mark.parametrize("frozen", [False, True])
def test_what_stock_does_not_save_may_be_written_afterwards(frozen):
    def use(model):
        x = torch.randn(6, 3, 10, requires_grad=frozen)
        given = x.clone()
        y = model.requires_grad_(not frozen)(given)[0].mul_(2)
        with torch.no_grad():
            for tensor in (model.bias_hh_l0, given if frozen else model.weight_ih_l0):
                tensor.add_(1)
        wanted = x if frozen else model.weight_hh_l0
        return [torch.autograd.grad(y.square().sum(), wanted, retain_graph=True, create_graph=c) for c in (False, True)]

    with ext.report() as report:
        like_stock(use, layer_of("gru"))
    assert rows_of(report, "gru") >= RAN


def test_a_weight_that_is_written_before_backward_raises():
    layer = ext.to_mkldnn(layer_of("lstm"))
    y = layer(torch.randn(6, 3, 10))[0]
    layer.weight_hh_l0.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives(kind):
    def use(model):
        x = torch.randn(5, 3, 10, requires_grad=True)
        loss = sum(y.square().sum() for y in call(model, x, lengths=[5, 2, 4]))
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [x, *model.parameters()])

    layer = layer_of(kind, bidirectional=True)
    with ext.report() as report:
        like_stock(use, layer)
    assert rows_of(report, layer.mode.lower()) == RAN | {("backward", "dense fallback")}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_and_no_grad(kind, reentrant):
    def use(model):
        x = torch.randn(40, 12, 10, requires_grad=True)
        y = model(x)
        y.backward(torch.randn(y.shape))
        with torch.no_grad():
            return y, x.grad, [p.grad for p in model.parameters()], model.layer(x)

    def forward(m, x):
        return checkpoint(lambda x: m.layer(x)[0].tanh(), x, use_reentrant=reentrant)

    layer = layer_of(kind, num_layers=2, dropout=0.5, batch_first=True, bidirectional=True)
    with ext.report() as report:
        like_stock(use, Lambda(forward, layer=layer))
    assert rows_of(report, layer.mode.lower()) == RAN


def test_compiled_autograd_passes_each_results_gradient():
    def use(model):
        y, (_, cell) = model(torch.randn(5, 3, 10))
        loss = y.square().sum() + cell.sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
        return [p.grad for p in model.parameters()]

    layer = layer_of("lstm")
    y, (_, cell) = layer(torch.randn(5, 3, 10, generator=torch.Generator().manual_seed(1)))
    expected = torch.autograd.grad(y.square().sum() + cell.sum(), list(layer.parameters()))
    torch.manual_seed(1)
    with ext.report() as report:
        for got, want in zip(use(ext.to_mkldnn(layer)), expected, strict=True):
            assert_close(got, want)
    assert rows_of(report, "lstm") == RAN


def test_verify_finds_a_wrong_result():
    with ext.verify(), wrong_kernel("tanh_"), pytest.raises(RuntimeError, match="verify: gru forward"):
        ext.to_mkldnn(layer_of("gru"))(torch.randn(5, 3, 10))


@pytest.mark.parametrize("index", [0, 3])
def test_verify_finds_a_wrong_gradient(index):
    layer, x = ext.to_mkldnn(layer_of("gru")), torch.randn(5, 3, 10, requires_grad=True)
    node_inputs = [x, None, *layer.parameters()]  # The initial state comes second.
    y, _ = layer(x)
    with (
        ext.verify(),
        wrong_kernel("tanh_backward"),
        pytest.raises(RuntimeError, match=f"verify: gru gradient {index}"),
    ):
        torch.autograd.grad(y, node_inputs[index], torch.randn(y.shape))


def test_bad_arguments_get_stocks_errors():
    layer = layer_of("gru")

    def gru(_, x, batch_sizes):
        return torch.gru(x, batch_sizes, torch.zeros(1, 3, 21), layer._flat_weights, True, 1, 0.0, True, False)

    for x, batch_sizes in ((torch.randn(6, 11), [3, 3]), (torch.randn(6, 10), [3, 3, 3])):
        messages = []
        for model in (Lambda(gru), ext.to_mkldnn(Lambda(gru))):
            with pytest.raises((RuntimeError, IndexError)) as error:
                model(x, torch.tensor(batch_sizes))
            messages.append(str(error.value))
        assert messages[0] == messages[1]
