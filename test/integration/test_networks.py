"""Third-party networks, unmodified, are as close to float64 converted as they are in dense f32."""

import copy

import pytest
import torch
import transformers as hf
from helpers import HAS_TORCHSCRIPT, Lambda, dense64, mkldnn, step
from torch import nn

import torch_mkldnn_ext as ext

IMAGES, VOLUMES = (4, 3, 64, 64), (2, 1, 16, 16, 16)
WIDTHS = dict(hidden_sizes=[32, 64, 96, 128], depths=[1, 2, 1, 1])


def classifier(name, **options):
    config = getattr(hf, f"{name}Config")(num_labels=10, **options)
    return Lambda(lambda m, x: m.net(pixel_values=x).logits, net=getattr(hf, f"{name}ForImageClassification")(config))


NETWORKS = {
    "ResNet": (lambda: classifier("ResNet", **WIDTHS), IMAGES),
    "ConvNeXt": (lambda: classifier("ConvNext", layer_scale_init_value=1.0, **WIDTHS), IMAGES),
    "MobileNetV2": (lambda: classifier("MobileNetV2", depth_multiplier=0.5, classifier_dropout_prob=0.0), IMAGES),
    "RegNet": (lambda: classifier("RegNet", groups_width=8, **WIDTHS), IMAGES),
}
if HAS_TORCHSCRIPT:  # MONAI cannot be imported without it
    from monai.networks import nets

    NETWORKS |= {
        "UNet": (lambda: nets.UNet(3, 1, 3, (16, 32, 64), (2, 2), num_res_units=2), VOLUMES),
        "BasicUNet": (lambda: nets.BasicUNet(3, 1, 3, (8, 16, 16, 32, 32, 8)), (1, 1, 32, 32, 32)),
        "SegResNet": (lambda: nets.SegResNet(3, 8, 1, 3), VOLUMES),
        "DynUNet": (lambda: nets.DynUNet(3, 1, 3, [3] * 3, [1, 2, 2], [2, 2], res_block=True), VOLUMES),
        "DenseNet121": (lambda: nets.DenseNet121(2, 3, 10), IMAGES),
    }


def smoothed(model):
    """The model with smooth layers. One value that rounding moves across a kink changes a gradient by far more
    than all other errors together, and it is luck which f32 run has one."""
    for module in model.modules():
        for name, child in module.named_children():
            if isinstance(child, nn.ReLU | nn.ReLU6 | nn.LeakyReLU | nn.PReLU):
                setattr(module, name, nn.SiLU(getattr(child, "inplace", False)))
            if isinstance(child, nn.MaxPool2d | nn.MaxPool3d):
                average = nn.AvgPool2d if isinstance(child, nn.MaxPool2d) else nn.AvgPool3d
                setattr(module, name, average(child.kernel_size, child.stride, child.padding))
    return model


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("smooth", [False, True])
def test_network(name, smooth):
    make, size = NETWORKS[name]
    model, x = (smoothed(make()) if smooth else make()).train(), torch.randn(size)
    expected = step(copy.deepcopy(model).double(), x.double())
    # A gradient that cancels to nothing, as a bias before a norm does, has dense f32's absolute error as its limit.
    dense = [(dense64(got) - want).norm() for got, want in zip(step(copy.deepcopy(model), x), expected, strict=True)]
    for given in (x, mkldnn(x)):
        with ext.report() as report:
            results = step(ext.to_mkldnn(copy.deepcopy(model)), given)
        for i, (got, want, theirs) in enumerate(zip(results, expected, dense, strict=True)):
            limit = max(4 * theirs, (2e-5 if smooth or i == 0 else 3e-2) * want.norm())
            assert (dense64(got) - want).norm() <= limit, f"result {i} of size {tuple(want.shape)}"
        assert any(row.direction == "weight gradient" and row.implementation != "oneDNN" for row in report.rows)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_verify_raises_no_false_alarm(name, dtype):
    make, size = NETWORKS[name]
    model = ext.to_mkldnn(make().train(), dtype)
    with ext.verify():
        results = step(model, torch.randn(size))
    assert all(t.isfinite().all() for t in results)
