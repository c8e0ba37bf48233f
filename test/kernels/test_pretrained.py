"""The contract of docs/numerics.md on the operands of a pretrained ResNet-50 that is fine-tuned on photos."""

import collections

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, F32
from layers import WINOGRAD, Layer
from test_contract import check_pass, check_plan

from torch_mkldnn_ext._planning.plans import problem

SIDE = 160


@pytest.fixture(scope="module")
def layers():
    """Each convolution of the network, with its y, x and weight."""
    transformers, datasets = (pytest.importorskip(name) for name in ("transformers", "sklearn.datasets"))
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").train()
    photos = [torch.tensor(photo).permute(2, 0, 1) / 255 for photo in datasets.load_sample_images().images]
    crops = torch.stack([photo[:, top : top + SIDE, 220 : 220 + SIDE] for photo in photos for top in (40, 200)])
    calls = []
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_hook(lambda conv, inputs, y: calls.append((conv, inputs[0].detach().clone(), y)))
    loss = F.cross_entropy(model((crops - 0.45) / 0.23).logits, torch.arange(len(crops)))
    grads = torch.autograd.grad(loss, [y for *_, y in calls])
    return [
        (Layer(x.shape, conv.weight.shape, conv.padding, conv.stride, conv.dilation, 1), [y, x, conv.weight.detach()])
        for (conv, x, _), y in zip(calls, grads, strict=True)
    ]


def suits_winograd(layer):
    return layer.weight[2] == 3 and layer.stride[0] == 1 and layer.x[2] >= 20


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_every_layer_keeps_the_contract_and_few_results_are_repaired(layers, dtype):
    methods, results, repaired = collections.Counter(), 0, 0
    for layer, operands in layers:
        for which in range(3):
            rounded = [t.to(dtype) for t in operands]
            row = check_pass(layer, which, rounded, "")
            if suits_winograd(layer) and which < 2:
                methods[row.implementation] += 1
                results += operands[which].numel()
                if "computed again" in row.reason:
                    repaired += int(problem(layer, which, rounded).chosen().run()["repaired"])
    assert methods["Winograd"] >= 0.75 * methods.total() > 0
    assert repaired < 0.03 * results


@pytest.mark.parametrize(("dtype", "most"), [(F32, 0.3), (BF16, 0.05)])
def test_most_of_winograds_weight_gradient_stands(layers, dtype, most):
    """The planner may prefer to skip these layers' zeros, so the test asks for Winograd. A repair covers a whole panel
    of a channel, but most such channels have few nonzeros."""
    runs = [
        check_plan(layer, WINOGRAD, 2, [t.to(dtype) for t in operands], must=True)
        for layer, operands in layers
        if suits_winograd(layer)
    ]
    assert 0 < sum(run.repaired for run in runs) < most * sum(run.result.numel() for run in runs)
