"""to_mkldnn and to_dense: a converted model is still the user's model."""

import copy
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, F32, Lambda, assert_close, channels_last, check_model, mkldnn, small_network, step
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_mkldnn_ext as ext


def implementations(model, x):
    with ext.report() as report:
        model(x)
    return {row.implementation for row in report.rows if row.operator == "convolution"}


def test_identity_is_kept_and_converting_twice_is_harmless():
    model, x = small_network(), torch.randn(2, 3, 16, 16)
    parameters, keys, classes = list(model.parameters()), list(model.state_dict()), [type(m) for m in model.modules()]
    assert ext.to_mkldnn(model, BF16) is model
    once = model(x)
    assert torch.equal(ext.to_mkldnn(model, BF16)(x), once)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert (keys, classes) == (list(model.state_dict()), [type(m) for m in model.modules()])
    assert list(inspect.signature(model.forward).parameters) == ["input"]


@pytest.mark.parametrize("layout", [torch.clone, mkldnn])
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16(layout, autocast):
    model, x = small_network(), torch.randn(8, 3, 16, 16)
    expected = step(copy.deepcopy(model).double(), x.double())
    ext.to_mkldnn(model, F32 if autocast else BF16)
    with torch.autocast("cpu", enabled=autocast):
        got = step(model, layout(x))
    assert got[0].dtype == BF16
    assert_close(got[0], expected[0], 2e-2)  # several layers, each within 1e-2
    assert_close(got[1], expected[1], 2e-2)
    for module in model.modules():
        cast = isinstance(module, nn.Conv2d | nn.Linear) and not autocast
        assert all(p.dtype == p.grad.dtype == (BF16 if cast else F32) for p in module.parameters(recurse=False))


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_a_dense_answer_has_the_order_of_the_input(layout):
    x = layout(torch.randn(2, 8, 6, 6)).requires_grad_()
    y = ext.to_mkldnn(nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)))(x)
    assert y.stride() == torch.autograd.grad(y.sum(), x)[0].stride() == x.stride()


class Standardized(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean(), self.bias, padding=1)


@pytest.mark.parametrize(
    "make",
    [
        small_network,
        lambda: small_network(kinks=True),
        lambda: small_network(kinks=True).eval(),
        lambda: nn.Conv2d(3, 4, 3, padding=2, padding_mode="reflect"),
        lambda: Standardized(3, 4, 3),
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 3)), nn.Dropout2d()),
        lambda: Lambda(lambda m, x: m.fc(m.conv(x).relu().view(2, -1)), conv=nn.Conv2d(3, 4, 5), fc=nn.Linear(576, 3)),
        lambda: Lambda(
            lambda m, x: m.conv(x).view(2, 2, 2, 16, 16).transpose(1, 2).flatten(1), conv=nn.Conv2d(3, 4, 1)
        ),
        lambda: Lambda(lambda m, x: m.conv(x).contiguous().as_strided((5,), (3,)), conv=nn.Conv2d(3, 4, 1)),
        lambda: Lambda(lambda m, x: checkpoint(m.net, x, use_reentrant=False), net=small_network(kinks=True)),
        lambda: Lambda(lambda m, x: checkpoint(m.net, x, use_reentrant=True), net=small_network()),
        lambda: Lambda(lambda m, x: torch.autograd.grad(m.net(x).sum(), x, create_graph=True)[0], net=small_network()),
    ],
)
def test_models_match_dense(make):
    check_model(make(), torch.randn(2, 3, 16, 16))


def test_a_subclass_and_a_lone_submodule_take_the_fast_path():
    model = ext.to_mkldnn(nn.Sequential(Standardized(64, 64, 3)))
    x = torch.randn(2, 64, 16, 16)
    assert implementations(model, x) == implementations(model[0], x) == {"Winograd"}


@pytest.mark.parametrize("layout", [torch.clone, mkldnn])
def test_hooks_see_true_values(layout):
    def observe(model, x):
        seen = []
        model[1].register_forward_hook(lambda m, i, out: seen.append(torch.tensor(out.detach().numpy())))
        model[4].register_forward_hook(lambda m, i, out: seen.append(out) or out * 2)
        model[3].register_forward_pre_hook(lambda m, inputs: seen.append(torch.tensor(inputs[0].tolist())))
        model[-1].register_full_backward_hook(lambda m, grad_in, grad_out: seen.extend((*grad_in, *grad_out)))
        model.register_full_backward_hook(lambda m, grad_in, grad_out: seen.extend((*grad_in, *grad_out)))
        return [*step(model, x), *seen]

    model, x = small_network(), torch.randn(2, 3, 16, 16)
    expected = observe(copy.deepcopy(model).double(), x.double())
    for got, want in zip(observe(ext.to_mkldnn(model), layout(x)), expected, strict=True):
        assert_close(got, want, 2e-5)


def test_the_mode_is_followed_and_frozen_norms_fine_tune():
    model, x = small_network().eval(), torch.randn(4, 3, 16, 16)
    reference = copy.deepcopy(model).double()
    ext.to_mkldnn(model)
    for training, frozen in ((True, False), (False, False), (True, True)):
        for network in (model, reference):
            network.train(training)
            for norm in (m for m in network.modules() if frozen and isinstance(m, nn.BatchNorm2d)):
                norm.eval().requires_grad_(False)
        for got, want in zip(step(model, mkldnn(x)), step(reference, x.double()), strict=True):
            assert_close(got, want, 2e-5)


def test_saliency_from_a_model_in_eval_mode():
    check_model(small_network(kinks=True).eval().requires_grad_(False), torch.randn(1, 3, 16, 16))


def test_function_transforms():
    model, x = small_network().eval(), torch.randn(1, 3, 8, 8)
    expected = torch.func.jacrev(model)(x)
    ext.to_mkldnn(model)
    assert_close(torch.func.jacrev(model)(x), expected)
    assert_close(torch.autograd.functional.jacobian(model, x, vectorize=True), expected)


def test_an_exception_leaves_no_state():
    model = ext.to_mkldnn(small_network())
    with pytest.raises(RuntimeError, match="channels"):
        model(torch.randn(2, 5, 16, 16))
    assert not implementations(nn.Conv2d(3, 4, 3), torch.randn(2, 3, 16, 16))
    assert implementations(model, torch.randn(2, 3, 16, 16))


def test_bad_input_leaves_the_model_untouched():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Linear(4, 4).double())
    with pytest.raises(TypeError, match=r"1\.weight must be float32 or bfloat16"):
        ext.to_mkldnn(model, BF16)
    with pytest.raises(ValueError, match="dtype"):
        ext.to_mkldnn(model, torch.float16)
    with pytest.raises(ValueError, match="CPU"):
        ext.to_mkldnn(nn.Sequential(model[0], nn.Linear(2, 2, device="meta")), BF16)
    with pytest.raises(TypeError, match="Module"):
        ext.to_mkldnn(torch.ones(2))
    assert model[0].weight.dtype == F32 and not implementations(model[0], torch.randn(1, 3, 5, 5))


def test_to_dense_restores_a_model_that_exports():
    model, x = ext.to_mkldnn(small_network().eval(), BF16), torch.randn(2, 3, 16, 16)
    assert ext.to_dense(model) is model
    assert all(p.dtype == F32 for p in model.parameters()) and not implementations(model, x)
    program = torch.export.export(model, (x,))
    assert "mkldnn" not in str(program.graph)
    assert torch.equal(program.module()(x), model(x))


def test_threads_share_one_model():
    model, inputs = ext.to_mkldnn(small_network().eval()), torch.randn(24, 2, 3, 32, 32)

    def gradient(x):
        return torch.autograd.grad(model(x).square().sum(), model[0].weight)[0]

    with ThreadPoolExecutor(4) as pool:
        for got, x in zip(pool.map(gradient, inputs), inputs, strict=True):
            assert_close(got, gradient(x))
