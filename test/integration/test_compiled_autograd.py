"""Compiled autograd gives stock's gradients on a converted model, also when it reuses a graph."""

import pytest
import torch
import torch.nn.functional as F
from helpers import IMAGE, Block, like_stock, mkldnn
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import torch_mkldnn_ext as ext


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    counters.clear()


def compiling(model, backend="eager", **options):
    """Stock's side of a comparison runs the plain engine."""
    if not ext.is_converted(model):
        return torch.enable_grad()
    return compiled_autograd._enable(torch.compile(backend=backend, **options))


def network(m, x):
    y = F.relu(m.norm(m.first(x)))
    z = F.silu(m.second(y) + y).tanh()
    z = z * z.mean((2, 3), keepdim=True).sigmoid()
    return F.interpolate(F.max_pool2d(torch.cat([z, y], 1), 2), scale_factor=2)


def steps(shapes, backend="eager", prepare=lambda x, model: x, **options):
    def use(model):
        gradients = []
        for shape in shapes:
            x = torch.randn(shape, requires_grad=True)
            y = model(prepare(x, model)).to_dense()
            loss = (y * torch.randn(y.shape)).sum()
            with compiling(model, backend, **options):
                loss.backward()
            with torch.no_grad():
                gradients.append([t.grad for t in (x, *model.parameters())])
                for parameter in model.parameters():
                    parameter.add_(torch.randn(parameter.shape), alpha=0.1)
            model.zero_grad()
        return gradients

    return use


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_one_whole_graph_serves_every_step(backend):
    like_stock(steps([IMAGE] * 3, backend, fullgraph=True), Block(network))
    assert counters["compiled_autograd"]["captures"] == counters["stats"]["unique_graphs"] == 1


def test_shapes_change():
    shapes = [IMAGE, (3, 16, 20, 32), (4, 16, 26, 22), IMAGE]
    like_stock(steps(shapes, "aot_eager", fullgraph=True), Block(network))


def test_a_cached_graph_runs_the_current_nodes():
    epsilons = iter([0.1, 0.7] * 2)
    like_stock(steps([IMAGE] * 2), Block(lambda m, x: m.second(F.group_norm(m.first(x), 2, eps=next(epsilons)))))
    assert counters["compiled_autograd"]["captures"] == 1


def test_a_checkpoint():
    model = Block(lambda m, x: m.second(checkpoint(lambda x: F.silu(m.first(x)), x, use_reentrant=False)))
    like_stock(steps([IMAGE] * 2), model)


def test_mkldnn_tensors():
    use = steps([IMAGE] * 2, "aot_eager", lambda x, m: mkldnn(x) if ext.is_converted(m) else x.detach(), fullgraph=True)
    like_stock(use, Block(lambda m, x: m.second(m.norm(m.first(x)))))


def test_an_mkldnn_leaf_is_refused():
    model = ext.to_mkldnn(Block(lambda m, x: m.first(x)))
    loss = model(mkldnn(torch.randn(IMAGE)).requires_grad_()).sum()
    with compiling(model), pytest.raises(NotImplementedError, match="with respect to a dense tensor"):
        loss.backward()


def test_a_forced_view():
    def body(m, x):
        y = m.second(m.norm(m.first(x)))
        return y.view(2, -1) * 2 if ext.is_converted(m) else y.reshape(2, -1) * 2

    like_stock(
        steps([IMAGE] * 2, "aot_eager", lambda x, _: x.contiguous(memory_format=torch.channels_last)), Block(body)
    )


def test_some_gradients_and_their_gradients():
    def use(model):
        x = torch.randn(IMAGE, requires_grad=True)
        loss = model(x).square().sum()
        with compiling(model):
            (of_weight,) = torch.autograd.grad(loss, model.second.weight, retain_graph=True)
            (of_input,) = torch.autograd.grad(loss, x, create_graph=True)
        return of_weight, of_input, torch.autograd.grad(of_input.square().sum(), x)

    like_stock(use, Block(lambda m, x: m.second(F.silu(m.first(x)))))


def test_verify():
    with ext.verify():
        like_stock(steps([IMAGE], "aot_eager"), Block(lambda m, x: m.second(F.silu(m.norm(m.first(x))))))
