"""The import changes nothing outside a converted model."""

import copy

import torch
import torch._inductor.config
import torch.utils.mkldnn
from helpers import assert_close, mkldnn_channels_last, run_python, small_network
from torch import nn

import torch_mkldnn_ext as ext


def test_dense_code_is_bit_identical_with_and_without_the_import(tmp_path):
    code = """
        import sys, torch
        from torch import nn
        if sys.argv[2] == "with":
            import torch_mkldnn_ext
            torch_mkldnn_ext.to_mkldnn(nn.Conv2d(3, 3, 3))(torch.ones(1, 3, 5, 5)).sum().backward()
        torch.manual_seed(0)
        results = []
        for order in (torch.contiguous_format, torch.channels_last):
            model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout())
            x = torch.randn(4, 32, 18, 18).to(memory_format=order).requires_grad_()
            y = model(x)
            results += [y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()]), model.eval()(x)]
        torch.save(results, sys.argv[1])
    """
    for name in ("with", "without"):
        run_python(code, tmp_path / name, name)
    torch.testing.assert_close(
        *(torch.load(tmp_path / name) for name in ("with", "without")), rtol=0, atol=0, check_stride=True
    )


@torch.no_grad()
def test_stock_conversion_still_works():
    model = nn.Sequential(*small_network(kinks=True)[:7], nn.Flatten(), nn.Linear(512, 3)).eval()
    x = torch.randn(2, 3, 8, 8)
    stock = torch.utils.mkldnn.to_mkldnn(copy.deepcopy(model))
    for given in (x.to_mkldnn(), mkldnn_channels_last(x)):
        assert_close(stock(given), model(x))


@torch.no_grad()
def test_compiling_with_frozen_weights_still_works():
    model, x = small_network().eval(), torch.randn(2, 3, 16, 16)
    with torch._inductor.config.patch(freezing=True), torch.profiler.profile() as profile, ext.report() as report:
        y = torch.compile(model)(x)
    assert "mkldnn::_convolution_pointwise" in {event.name for event in profile.events()}
    assert all(row.operator != "convolution" for row in report.rows)
    assert_close(y, model(x))
