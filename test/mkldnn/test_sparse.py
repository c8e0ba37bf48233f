"""Sparse operands and gradients are densified."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, assert_close, mkldnn, routed
from torch import nn

import torch_mkldnn_ext as ext

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
LAYERS = [
    *(nn.Conv2d(4, 4, 3), nn.ConvTranspose2d(4, 4, 2), nn.Linear(6, 3), nn.BatchNorm2d(4), nn.Softmax(1)),
    *(nn.MaxPool2d(2), nn.AvgPool2d(2), nn.ReLU(), nn.SiLU(), nn.GELU(), nn.Sigmoid()),
]
FORMATS = [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr]


def half_zeros(*size):
    """Every matrix has the same zeros, as batched CSR requires."""
    return torch.randn(size) * (torch.arange(size[-1]) % 2)


@pytest.mark.parametrize("layer", LAYERS, ids=repr)
@pytest.mark.parametrize("sparse", FORMATS)
def test_sparse_input_and_gradient_of_a_converted_layer(layer, sparse):
    x = half_zeros(2, 4, 6, 6).requires_grad_()
    expected = ext.to_dense(layer)(x)
    grad = half_zeros(*expected.shape)
    expected_grads = torch.autograd.grad(expected, [x, *layer.parameters()], grad)

    assert_close(ext.to_mkldnn(layer)(sparse(x.detach())), expected)
    for given in (x, x.detach().to_sparse().requires_grad_()):
        grads = torch.autograd.grad(layer(given), [given, *layer.parameters()], grad.to_sparse())
        for got, want in zip(grads, expected_grads, strict=True):
            assert_close(got, want)


@pytest.mark.parametrize("sparse", FORMATS)
@pytest.mark.parametrize("which", range(3))
def test_sparse_operand_of_the_operators(sparse, which):
    operands, window = (
        [half_zeros(2, 4, 6, 6), half_zeros(2, 5, 4, 4), half_zeros(5, 4, 3, 3)],
        ([0, 0], [1, 1], [1, 1], 1),
    )
    expected = torch.ops.mkldnn_ext.mkldnn_convolution_backward(*operands, *window, [True] * 3)
    expected_y = F.conv2d(operands[0], operands[2])
    operands[which] = sparse(operands[which])
    got = torch.ops.mkldnn_ext.mkldnn_convolution_backward(*operands, *window, [True] * 3)
    assert all(torch.equal(a, b) for a, b in zip(got, expected, strict=True))
    assert_close(torch.ops.mkldnn_ext.mkldnn_convolution(operands[0], operands[2], None, *window), expected_y)
    assert_close(F.conv2d(mkldnn(operands[0].to_dense()), operands[2]), expected_y)


@pytest.mark.parametrize("sparse", FORMATS)
def test_only_the_written_argument_changes(sparse):
    dense = half_zeros(4, 6)
    x, out = sparse(dense), torch.empty(4, 6)
    routed(lambda: torch.sigmoid(x, out=out))()
    assert torch.equal(x.to_dense(), dense) and torch.equal(out, dense.sigmoid())
    assert routed(torch.relu_)(x) is x and torch.equal(x.to_dense(), dense.relu())


def test_sparse_embedding_keeps_a_sparse_gradient():
    children = dict(embedding=nn.Embedding(10, 8, sparse=True), conv=nn.Conv1d(8, 4, 3))
    model, tokens = Lambda(lambda m, t: m.conv(m.embedding(t).transpose(1, 2)), **children), torch.randint(10, (2, 7))
    (expected,) = torch.autograd.grad(model(tokens).sum(), model.embedding.weight)
    (got,) = torch.autograd.grad(ext.to_mkldnn(model)(tokens).sum(), model.embedding.weight)
    assert got.is_sparse
    assert_close(got, expected)
