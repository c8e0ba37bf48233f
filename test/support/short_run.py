"""A short run of the kernels on small inputs, against float64: for a sanitizer or an emulator, which are slow."""

import random

import torch
import torch.nn.functional as F
from helpers import BF16, F32, as_lazy, routed, rows_of, small_network, threads
from layers import ENTRIES, random_layer
from test_contract import KINDS, check_plan, operands_of
from test_expressions import derivatives, random_inputs
from torch import nn

import torch_mkldnn_ext as ext

MOST_PRODUCTS = 3e6


def small_layer(rng, method):
    while (layer := random_layer(rng, method)).products > MOST_PRODUCTS:
        pass
    return layer


def around_the_layers(x, points):
    x = as_lazy(x)
    fine = F.pixel_shuffle(x, 2)
    warped = [F.grid_sample(image, points, align_corners=False) for image in (fine[:, :3], x)]
    patches = F.fold(F.unfold(x, 3, 2, 1, 2), x.shape[2:], 3, 2, 1, 2)
    losses = [F.cross_entropy(x, (-x).argmax(1)), F.mse_loss(x.softmax(1), patches)]
    losses += [F.huber_loss(part.softmax(1), torch.ones(part.shape)) for part in (x, x[:, :8], torch.cat([x, x], 1))]
    product = patches.flatten(1, 2).bmm(patches[:, :1].flatten(1, 2).mT)
    return sum(losses) + sum(t.sum() for t in warped) + product.mean()


def main():
    rng = random.Random(0)
    torch.manual_seed(0)
    for entry in ENTRIES:
        runs = []
        # oneDNN's own kernels get ordinary values.
        kinds = [lambda *_: None] * 12 if entry.method == "oneDNN" else KINDS * (4 if entry.method == "Winograd" else 1)
        for kind in kinds:
            layer = small_layer(rng, entry.method)
            operands = operands_of(kind, rng, layer, entry.dtype(rng))
            runs += [check_plan(layer, entry, which, operands, rng.randrange(1000), 3) for which in range(3)]
        assert any(run.is_granted for run in runs), f"{entry} never ran"

    between = [nn.GroupNorm(3, 21), nn.GELU(), nn.Upsample(scale_factor=2, mode="bilinear"), nn.ReflectionPad2d(1)]
    model = nn.Sequential(nn.Conv2d(3, 21, 3), *between, nn.Conv2d(21, 3, 1), small_network(kinks=True))
    for dtype in (F32, BF16):
        with ext.verify():
            ext.to_mkldnn(model, dtype)(torch.randn(3, 3, 19, 17, requires_grad=True)).sum().backward()
    for seed in range(12):
        x, parameters = random_inputs(rng)
        leaves = [t.requires_grad_() for t in (x, *parameters.values())]
        assert all(t.isfinite().all() for t in routed(derivatives)(seed, leaves[0], parameters))
    x, points = torch.randn(2, 20, 42, 41, requires_grad=True), torch.randn(2, 23, 25, 2, requires_grad=True)
    with threads(3), ext.verify():
        routed(around_the_layers)(x, points).backward()
    heads = [torch.randn(2, 3, rows, 43, requires_grad=True) for rows in (67, 99, 99)]
    with threads(3), ext.verify(), ext.report() as report:
        routed(lambda *given: F.scaled_dot_product_attention(*given, dropout_p=0.2))(*heads).sum().backward()
    assert ("backward", "fused") in rows_of(report, "attention")
    print(f"{len(ENTRIES)} methods and formats, and the operators between them, match float64")


if __name__ == "__main__":
    main()
