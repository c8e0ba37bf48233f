"""Gradients inside a converted model can be used as stock's can."""

import pytest
import torch
import torch.nn.functional as F
from helpers import IMAGE, Block, assert_close, like_stock, mkldnn, routed, rows_of, trained
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import torch_mkldnn_ext as ext

pytestmark = pytest.mark.filterwarnings("ignore:Using a non-full backward hook", "ignore:Full backward hook")

CONSUMERS = {
    "convolution": lambda m, y: m.second(y),
    "norm": lambda m, y: m.norm(y),
    "activation": lambda m, y: F.silu(y),
    "mean": lambda m, y: y.mean((2, 3)),
    "global pool": lambda m, y: F.adaptive_avg_pool2d(y, 1),
    "max pool": lambda m, y: F.max_pool2d(y, 2),
    "cat": lambda m, y: m.second(torch.cat([y, y * 2], 1)[:, 8:24]),
    "pad": lambda m, y: m.second(F.pad(y, (1, 1))),
    "two": lambda m, y: m.second(y) + y,
}


def zero_by_numpy(grad):
    grad.numpy()[:, 2] = 0


USES = {
    "clamp in place": lambda grad: (grad.clone() if 0 in grad.stride() else grad).clamp_(-0.1, 0.1),  # as stock needs
    "assign": lambda grad: grad.__setitem__((slice(None), 1), 0),
    "numpy": zero_by_numpy,
    "view": lambda grad: grad.contiguous().view(2, -1).flip(1).view(grad.shape),
    "noise": lambda grad: grad + torch.randn_like(grad),
    "subclass": lambda grad: (TwoTensor(grad, grad).cumsum(1)).a,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("consumer", CONSUMERS.values(), ids=CONSUMERS)
def test_tensor_hooks_and_custom_functions(consumer, use):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            result = use(grad)
            return grad if result is None else result

    def hooked(m, x):
        y = F.relu(m.norm(m.first(x)))
        y.register_hook(use)
        y.retain_grad()
        m.kept = y
        return consumer(m, y)

    like_stock(lambda m: (trained()(m), m.kept.grad), Block(hooked))
    like_stock(trained(), Block(lambda m, x: consumer(m, Function.apply(m.first(x)))))


LAYERS = [
    *(nn.Conv2d(16, 16, 3), nn.Conv2d(16, 16, 1, bias=False), nn.ConvTranspose2d(16, 16, 2), nn.Linear(IMAGE[3], 5)),
    *(nn.BatchNorm2d(16), nn.InstanceNorm2d(16, affine=True), nn.GroupNorm(2, 16), nn.ReLU(), nn.PReLU(16)),
    *(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.ZeroPad2d(1), nn.Sequential(nn.SiLU(), nn.Linear(IMAGE[3], 5))),
]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
@pytest.mark.parametrize("register", ["register_backward_hook", "register_full_backward_hook"])
def test_module_backward_hooks(layer, register):
    def use(model):
        def hook(module, inputs, outputs):
            seen.extend((*inputs, *outputs))
            return tuple(None if grad is None else grad.clamp(min=0) for grad in inputs)

        seen = []
        getattr(model[1], register)(hook)
        return trained()(model), seen

    like_stock(use, nn.Sequential(nn.Conv2d(16, 16, 1, bias=False), layer, nn.Conv2d(16, 4, 1)))


def test_per_sample_gradients_from_windows_of_a_hooked_activation():
    """As Opacus cuts them, with strides that it works out from the shape."""
    model, seen = ext.to_mkldnn(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3))), []
    model[2].register_forward_hook(lambda module, inputs, output: seen.append(inputs[0].detach()))
    model[2].register_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0]))
    with ext.report() as report:
        model(torch.randn(4, 3, 12, 12)).square().sum().backward()
    windows = seen[0].as_strided((4, 8, 3, 3, 8, 8), (800, 100, 10, 1, 10, 1))
    torch.testing.assert_close(
        torch.einsum("nohw,ncijhw->ocij", seen[1], windows), model[2].weight.grad, rtol=1e-4, atol=1e-4
    )
    assert sum(row.calls for row in report.rows if row.direction == "weight gradient") == 2


def test_a_hook_on_an_mkldnn_input_sees_all_its_uses():
    def body(m, x):
        x.register_hook(lambda grad: grad * 0.5)
        return m.first(x), x

    def use(model):
        x = torch.randn(IMAGE)
        x = (mkldnn(x) if "forward" in vars(model) else x).requires_grad_()
        sum(y.sum() for y in model(x)).backward()
        return x.grad.to_dense()

    like_stock(use, Block(body))


@pytest.mark.parametrize("hooked", [False, True])
def test_a_convolution_does_an_activations_backward_only_if_nobody_looks(hooked):
    def body(m, x):
        y = F.relu(m.norm(m.first(x.repeat(16, 1, 2, 1))))
        if hooked:
            y.register_hook(lambda grad: grad.flip(1))
        return m.second(y)

    with ext.report() as report:
        like_stock(trained(), Block(body), limit=2e-5)
    assert rows_of(report, "activation") == (set() if hooked else {("backward", "in convolution")})
    assert hooked or ("apply", "fused") not in {(r.direction, r.implementation) for r in report.rows if r.calls > 1}


def test_a_retained_gradient_follows_a_write_to_the_mkldnn_output():
    kept = []

    def forward(x):
        kept.append(x.sin())
        kept[-1].retain_grad()
        return kept[-1]

    x = torch.randn(2, 3, 4, 4)
    for model, given in ((forward, x.clone()), (routed(forward), mkldnn(x))):
        y = model(given.requires_grad_()).mul_(0.5)
        (y.to_dense().square().sum() + kept[-1].sum()).backward()
    assert_close(kept[1].grad, kept[0].grad)


def test_a_gradient_that_is_a_zero_tensor():
    """The derivative of `sign` is such a tensor, which has no memory."""

    def body(m, x):
        y = F.linear(F.group_norm(m.first(x), 2).movedim(1, -1), m.second.weight.flatten(1))
        return torch.autograd.grad(y.abs().sum(), x, create_graph=True)[0] + x

    like_stock(trained(), Block(body))
