"""enable(), disable() and is_converted()."""

import copy
import io
import pickle
import subprocess
import sys
import textwrap

import pytest
import torch
from helpers import HAS_TORCHSCRIPT, IMAGE, Lambda, assert_close, enabled, mkldnn, rows_of, small_network, step
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_mkldnn_ext as ext

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def hooked(model):
    model[1].register_forward_hook(lambda module, inputs, y: y * 2)
    model[3].register_full_backward_pre_hook(lambda module, grads: (grads[0] * 3,))
    model.register_forward_pre_hook(lambda module, inputs: (inputs[0].sin(),))
    return model


def within(call):
    return lambda model: Lambda(lambda m, x: call(m.inner)(x), inner=model)


USES = {
    "plain": lambda model: model,
    "hooks": hooked,
    "converted as well": ext.to_mkldnn,
    "checkpoint": within(lambda inner: lambda x: checkpoint(inner, x, use_reentrant=False)),
    "reentrant checkpoint": within(lambda inner: lambda x: checkpoint(inner, x, use_reentrant=True)),
    "fx": torch.fx.symbolic_trace,
    **({"script": torch.jit.script} if HAS_TORCHSCRIPT else {}),
    "compile": lambda model: torch.compile(model, fullgraph=True),
    "compile in place": lambda model: (model.compile(fullgraph=True), model)[1],
    "compiled child": lambda model: nn.Sequential(torch.compile(model, fullgraph=True)),
    "compiled function": within(lambda inner: torch.compile(lambda x: inner(x), fullgraph=True)),
}


@pytest.mark.parametrize("use", USES)
def test_any_module_is_accelerated_and_answers_as_stock(use):
    torch.compiler.reset()
    model, x = small_network(), torch.randn(4, 3, 16, 16)
    reference = copy.deepcopy(model).double()
    expected = step(USES[use](reference) if use == "hooks" or "checkpoint" in use else reference, x.double())
    with enabled() as report:
        got = step(USES[use](model), x)
    assert "weight gradient" in dict(rows_of(report, "convolution"))
    for result, want in zip(got, expected, strict=True):
        assert_close(result, want, 2e-5)


def test_disable_restores_stock_and_leaves_conversions():
    plain, converted, x = nn.Conv2d(16, 16, 3), ext.to_mkldnn(nn.Conv2d(16, 16, 3)), torch.randn(IMAGE)
    ext.disable()
    with enabled():
        ext.enable()
        assert not ext.is_converted(plain)
    for model, accelerated in ((plain, False), (converted, True)):
        with ext.report() as report:
            model(x)
        assert bool(report.rows) == accelerated == ext.is_converted(model)


def test_nothing_saved_mentions_the_package():
    x, program = torch.randn(4, 3, 16, 16), io.BytesIO()
    with enabled():
        model = small_network().eval()
        y = model(x)
        y.sum().backward()
        assert b"mkldnn" not in pickle.dumps((model, copy.deepcopy(model), y.detach(), model[0].weight.grad))
        programs = [torch.export.export(model, (x,)).module()]
        if HAS_TORCHSCRIPT:
            torch.jit.save(torch.jit.trace(model, x), program)
            programs.append(torch.jit.load(io.BytesIO(program.getvalue())))
    for other in programs:
        assert "mkldnn" not in str(getattr(other, "inlined_graph", other.code))
        assert_close(other(x), y.double(), 2e-5)


def test_a_module_keeps_the_layout_that_it_chose():
    dense, converted = Lambda(lambda m, x: x.relu().to_dense()), ext.to_mkldnn(nn.Conv2d(16, 4, 1))
    with enabled():
        assert not dense(mkldnn(torch.randn(IMAGE))).is_mkldnn
        assert nn.Sequential(converted)(mkldnn(torch.randn(IMAGE))).is_mkldnn


def test_workers_that_start_afterwards_are_enabled(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent("""
        import concurrent.futures, multiprocessing, joblib

        def is_enabled():
            import torch
            return hasattr(torch.nn.Module._call_impl, "routes_any_module")

        def in_worker(function):
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                return pool.submit(function).result()

        def here_and_in_worker():
            return is_enabled(), in_worker(is_enabled)

        if __name__ == "__main__":
            import torch_mkldnn_ext
            torch_mkldnn_ext.enable()
            assert in_worker(here_and_in_worker) == (True, True)
            assert joblib.Parallel(2)([joblib.delayed(is_enabled)()]) == [True]
            torch_mkldnn_ext.disable()
            assert not in_worker(is_enabled)
        """)
    )
    subprocess.run([sys.executable, script], check=True, timeout=300)


def test_is_converted():
    model = ext.to_mkldnn(small_network())
    assert all(map(ext.is_converted, (model, model[0], copy.copy(model), pickle.loads(pickle.dumps(model)))))
    assert not ext.is_converted(nn.Sequential(model)) and not ext.is_converted(ext.to_dense(model))
    with pytest.raises(TypeError, match="got Tensor"):
        ext.is_converted(torch.ones(1))
