"""Under master_weights, gradients add up in f32, while `.grad` and its hooks behave as on stock.

In both 16-bit formats a running sum of ones stops short of COUNT, which each of them holds exactly.
"""

import copy
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import BF16, F32, rows_of
from torch import nn, optim

import torch_mkldnn_ext as ext

COUNT = {BF16: 320, torch.float16: 2064}


def tracked(dtype=BF16, layout=torch.clone):
    weight = nn.Parameter(layout(torch.zeros(4, dtype=dtype)))
    return weight, ext.master_weights(optim.SGD([weight], lr=1))


def add_ones(weight, count=COUNT[BF16], one_pass=False, **options):
    losses = (weight.to_dense().sum().float() for _ in range(count))
    for loss in [sum(losses)] if one_pass else losses:
        loss.backward(**options)


def assert_gradient(weight, value):
    assert weight.grad.dtype == weight.dtype
    assert weight.grad.to_dense().flatten().tolist() == [value] * weight.numel()


each_way = pytest.mark.parametrize("one_pass", [False, True], ids=["many passes", "one pass"])


@each_way
@pytest.mark.parametrize("dtype", COUNT)
@pytest.mark.parametrize("layout", [torch.clone, torch.Tensor.to_mkldnn], ids=["dense", "mkldnn"])
def test_the_last_gradient_counts_as_much_as_the_first(dtype, layout, one_pass):
    plain, (weight, optimizer) = nn.Parameter(torch.zeros(4, dtype=dtype)), tracked(dtype, layout)
    for param in plain, weight:
        add_ones(param, COUNT[dtype], one_pass)
    assert plain.grad.max() < COUNT[dtype]
    assert_gradient(weight, COUNT[dtype])
    optimizer.step()
    assert weight.detach().to_dense().tolist() == [-COUNT[dtype]] * 4


@each_way
@pytest.mark.parametrize("keeps_optimizer", [True, False])
@pytest.mark.parametrize("kind", ["conv", "linear"])
def test_layers(kind, keeps_optimizer, one_pass):
    layer, x = (nn.Conv2d(8, 8, 1), torch.ones(1, 8, 1, 1)) if kind == "conv" else (nn.Linear(8, 8), torch.ones(1, 8))
    kept = [ext.master_weights(optim.SGD(ext.to_mkldnn(layer, BF16).parameters()))]
    if not keeps_optimizer:
        kept.clear()
    with ext.report() as report:
        losses = (layer(x).sum().float() for _ in range(320))
        for loss in [sum(losses)] if one_pass else losses:
            loss.backward()
    assert kind == "linear" or any(direction == "weight gradient" for direction, _ in rows_of(report, "convolution"))
    assert_gradient(layer.weight, 320)
    assert_gradient(layer.bias, 320)


@each_way
@pytest.mark.parametrize("history", ["converted later", "round trip", "thawed", "added", "copied", "pickled", "twice"])
def test_a_parameter_is_followed_through_changes(history, one_pass):
    model = ext.to_mkldnn(nn.Conv2d(8, 8, 1), F32 if history == "converted later" else BF16)
    model.requires_grad_(history != "thawed")
    optimizer = ext.master_weights(optim.SGD([model.bias] if history == "added" else model.parameters()))
    if history == "round trip":
        ext.to_dense(model)(torch.ones(1, 8, 1, 1)).sum().backward()
        assert_gradient(model.weight, 1)
        model.zero_grad()
    elif history == "added":
        optimizer.add_param_group({"params": model.weight})
    elif history == "copied":
        model, optimizer = copy.deepcopy((model, optimizer))
    elif history == "pickled":
        model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    elif history == "twice":
        optimizer = optimizer, ext.master_weights(optim.SGD(model.parameters()))
    ext.to_mkldnn(model.requires_grad_(), BF16)
    losses = (model(torch.ones(1, 8, 1, 1)).sum().float() for _ in range(320))
    for loss in [sum(losses)] if one_pass else losses:
        loss.backward()
    assert_gradient(model.weight, 320)


def test_the_step_takes_the_sum_unrounded():
    weight, optimizer = tracked()
    add_ones(weight, 257)
    assert_gradient(weight, 256)
    optimizer.step()
    assert optimizer.state_dict()["master_weights"]["weights"][0].tolist() == [-257] * 4


@pytest.mark.parametrize(
    ("edit", "left"),
    [
        (lambda weight, optimizer: optimizer.zero_grad(), 0),
        (lambda weight, optimizer: optimizer.zero_grad(set_to_none=False), 0),
        (lambda weight, _: weight.grad.data.zero_(), 0),
        (lambda weight, _: setattr(weight, "grad", torch.full_like(weight, 8)), 8),
        (lambda weight, _: nn.utils.clip_grad_norm_(weight, 16), 8),
    ],
    ids=["none", "zero", "data", "assigned", "clipped"],
)
def test_an_edit_of_grad_replaces_the_sum(edit, left):
    weight, optimizer = tracked()
    add_ones(weight, 257)
    edit(weight, optimizer)
    add_ones(weight, 3)
    optimizer.step()
    assert weight.tolist() == [-left - 3] * 4


def test_a_gradient_from_before_the_wrapping_is_added_to_in_place():
    weight, buffer = nn.Parameter(torch.zeros(4, dtype=BF16)), torch.full((8,), 256, dtype=BF16)
    weight.grad = buffer[::2]
    ext.master_weights(optim.SGD([weight]))
    add_ones(weight, 64)
    assert buffer.tolist() == [320, 256] * 4


def test_hooks_see_what_they_see_on_stock():
    def run(wrap):
        weight, seen = nn.Parameter(torch.zeros(1, dtype=BF16)), []
        node = torch.autograd.graph.get_gradient_edge(weight).node

        def register():
            weight.register_hook(lambda g: seen.append(("tensor", g.dtype, g.item())) or 2 * g)
            node.register_prehook(lambda gs: seen.append(("node", gs[0].dtype, gs[0].item())) or (gs[0] + 1,))
            weight.register_post_accumulate_grad_hook(lambda p: seen.append(("after", p.grad.dtype, p.grad.item())))

        register()
        optimizer = wrap(optim.SGD([weight]))
        register()
        add_ones(weight, 3)
        optimizer.step()
        return seen

    expected = run(lambda optimizer: optimizer)
    assert len(expected) == 18 and run(ext.master_weights) == expected


def test_autograd_grad_sums_in_f32_and_leaves_grad_alone():
    weight, _optimizer = tracked()
    add_ones(weight, 2)
    (gradient,) = torch.autograd.grad(sum(weight.sum().float() for _ in range(320)), weight)
    assert_gradient(weight, 2)
    weight.grad = gradient
    assert_gradient(weight, 320)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_sum_with_create_graph_can_be_differentiated():
    (weight, _optimizer), scale = tracked(), torch.ones((), requires_grad=True)
    for _ in range(320):
        (weight.float() * scale).sum().backward(inputs=[weight], create_graph=True)
    assert_gradient(weight, 320)
    assert torch.autograd.grad(weight.grad.sum(), scale)[0] == 4 * 320


def test_threads_may_share_a_parameter():
    weight, optimizer = tracked()
    add_ones(weight, 1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: add_ones(weight, 128), range(4)))
    optimizer.step()
    assert optimizer.state_dict()["master_weights"]["weights"][0].tolist() == [-513] * 4


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_compiled_autograd():
    weight, _optimizer = tracked()
    weight.grad = torch.full_like(weight, 256)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        add_ones(weight, 4)
        assert_gradient(weight, 260)
        weight.grad = None
        add_ones(weight, 2, one_pass=True)
    assert_gradient(weight, 2)


@pytest.mark.filterwarnings("error")
def test_a_plain_tensor_is_saved_without_a_warning_and_a_lazy_one_is_accepted():
    weight, lazy = torch.zeros(4, dtype=BF16, requires_grad=True), nn.LazyLinear(2)
    optimizer = ext.master_weights(optim.SGD([weight, lazy.weight], lr=1))
    torch.save(weight, io.BytesIO())
    (weight.sum() + lazy(torch.ones(3)).sum()).backward()
    with torch.inference_mode():
        optimizer.step()
    assert weight.tolist() == [-1] * 4


def test_a_dropped_parameter_is_freed_without_the_collector():
    gc.disable()
    try:
        weight, optimizer = tracked()
        add_ones(weight, 2)
        reference = weakref.ref(weight)
        del weight, optimizer
        assert reference() is None
    finally:
        gc.enable()
