"""Exporting a converted model gives a plain program, which loads without this package."""

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, F32, HAS_TORCHSCRIPT, assert_close, run_python
from torch import nn

import torch_mkldnn_ext as ext

pytestmark = pytest.mark.filterwarnings("ignore")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())])
        self.head, self.mix = nn.Linear(16, 4), nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        for stage in self.stages:
            x = stage(x)
        return self.head(F.adaptive_avg_pool2d(x, 1).view(x.shape[0], -1)) @ self.mix


def export(model, x, path, strict=False):
    torch.export.save(torch.export.export(model, (x,), strict=strict), path)


EXPORTS = {
    "export": (export, "torch.export.load(path).module()"),
    "strict": (lambda *args: export(*args, strict=True), "torch.export.load(path).module()"),
}
if HAS_TORCHSCRIPT:
    EXPORTS["trace"] = (lambda model, x, path: torch.jit.trace(model, x).save(path), "torch.jit.load(path)")
    EXPORTS["script"] = (lambda model, x, path: torch.jit.script(model).save(path), "torch.jit.load(path)")


def test_programs_run_without_the_package(tmp_path):
    x, expected, loaders = torch.randn(2, 3, 12, 12), {}, {}
    for dtype in (F32, BF16):
        model = ext.to_mkldnn(Network().eval(), dtype)
        for name, (save, loader) in EXPORTS.items():
            path = str(tmp_path / f"{name}-{dtype}.pt2")
            save(model, x, path)
            expected[path], loaders[path] = (model(x), 2e-5 if dtype == F32 else 1e-2), loader
    torch.save((x, loaders), tmp_path / "job")
    code = """
        import sys, torch
        sys.modules["torch_mkldnn_ext"] = None
        x, loaders = torch.load(sys.argv[1])
        results = {path: eval(loader, {"torch": torch, "path": path})(x) for path, loader in loaders.items()}
        torch.save(results, sys.argv[1])
    """
    run_python(code, tmp_path / "job")
    for path, got in torch.load(tmp_path / "job").items():
        assert_close(got, *expected[path], what=path)


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(dynamo, tmp_path):
    import onnx
    from onnx.reference import ReferenceEvaluator

    model, x = ext.to_mkldnn(Network().eval()), torch.randn(2, 3, 12, 12)
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo)
    graph = onnx.load(tmp_path / "model.onnx")
    assert {node.domain for node in graph.graph.node} == {""}
    assert_close(torch.tensor(ReferenceEvaluator(graph).run(None, {"x": x.numpy()})[0]), model(x))


def test_symbolic_tracing():
    model, x = ext.to_mkldnn(Network().eval()), torch.randn(2, 3, 12, 12)
    assert_close(torch.fx.symbolic_trace(model)(x), model(x))
