"""`compare` and `run --compare`: what a step is, how it is timed, and the verdict."""

import contextlib
import functools
import json

import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, command_line
from test_sandbox import contents, needs_namespaces
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint

import torch_mkldnn_ext as ext
from torch_mkldnn_ext._cli.running import switch
from torch_mkldnn_ext._diagnostics import memory
from torch_mkldnn_ext._diagnostics.compare.figures import Step, describe, figures_of
from torch_mkldnn_ext._diagnostics.compare.recorder import Recorder
from torch_mkldnn_ext._native import KEYS, native, ops


@pytest.fixture
def compare(monkeypatch):
    """Calls a function until a comparison in this process ends, and returns its result."""
    for name in ("keep_pages", "stop_keeping_pages"):  # Their effect would outlast the test.
        monkeypatch.setattr(memory, name, lambda: None)
    monkeypatch.setattr(ext, "to_mkldnn", ext.to_mkldnn)

    def run(iterate, steps=3):
        results = []
        recorder = Recorder(steps, switch, results.append)
        try:
            for _ in range(300):
                iterate()
                if results and results[-1]["is_last"]:
                    assert not torch._C._len_torch_function_stack(), "the judge has stayed active"
                    return results[-1]
            pytest.fail("the comparison does not end")
        finally:
            recorder.close()
            ext.disable()

    return run


def network():
    stages = [[nn.Conv2d(c, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True)] for c in (8, 16)]
    return nn.Sequential(*stages[0], *stages[1], nn.MaxPool2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(576, 4))


def images():
    return torch.randn(4, 8, 16, 16)


def training(model, data=images, bf16=False, micro_batches=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def iterate():
        optimizer.zero_grad()
        for _ in range(micro_batches):
            with torch.autocast("cpu", enabled=bf16):
                loss = model(data()).float().square().mean()
            loss.backward()
        optimizer.step()

    return iterate


@contextlib.contextmanager
def broken_convolution(function):
    """`function` takes the place of our kernel for layers of 16 input channels."""

    def convolution(x, weight, *rest):
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(KEYS[0])):
            return (function if x.size(1) == 16 else torch.conv2d)(x, weight, *rest)

    with torch.library._scoped_library("aten", "IMPL") as kernels:
        kernels.impl("conv2d", convolution, "DeferredInit")
        yield


FAULTS = {
    "weight gradient": lambda x, w, *rest: torch.conv2d(x, w + (w - w.detach()) / 20, *rest),
    "input gradient": lambda x, w, *rest: torch.conv2d(x.detach(), w, *rest),
    "output": lambda x, w, *rest: (y := torch.conv2d(x, w, *rest)) + y.detach() / 20,
}


@pytest.mark.parametrize("bf16", [False, True])
def test_right_kernels_agree(bf16, compare):
    result = compare(training(network(), bf16=bf16))
    assert (result["verdict"], result["unjudged_layers"]) == ("agree", [])
    assert result["differences"][0]["difference"] > 0  # Zero would mean that the same kernels ran twice.


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_in_its_layer_alone(fault, bf16, compare):
    with broken_convolution(FAULTS[fault]):
        result = compare(training(network(), bf16=bf16))
    assert [(row["layer"], row["result"]) for row in result["differences"]] == [("Sequential.3", fault)]
    assert "DISAGREE" in describe(result) and f"Sequential.3: the {fault} of conv2d" in describe(result)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("has_optimizer", [False, True])
def test_a_fault_in_a_loss_outside_modules_is_found(has_optimizer, bf16, compare):
    model, window = nn.Conv2d(8, 16, 3), torch.rand(16, 16, 3, 3)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def iterate():
        with torch.autocast("cpu", enabled=bf16):
            loss = F.conv2d(model(torch.randn(4, 8, 24, 24)), window).float().square().mean()
        loss.backward()
        if has_optimizer:
            optimizer.step()

    assert compare(iterate)["verdict"] == "agree"
    with broken_convolution(FAULTS["output"]):
        result = compare(iterate)
    assert [(row["layer"], row["result"]) for row in result["differences"]] == [("the loss", "output")]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_loss_is_no_evidence_on_a_model_that_cannot_be_judged(compare):
    result = compare(training(torch.jit.script(nn.Conv2d(8, 8, 3))))
    assert result["judged_results"] > 0 and result["verdict"] == "undecided"


@contextlib.contextmanager
def default_device():
    torch.set_default_device("cpu")
    try:
        yield
    finally:
        torch.set_default_device(None)


@pytest.mark.parametrize("make_mode", [BaseTorchFunctionMode, lambda: torch.device("cpu"), default_device])
def test_a_mode_of_the_script_can_end_before_the_loss(make_mode, compare):
    model = nn.Conv2d(8, 8, 3)

    def iterate():
        with make_mode():
            output = model(images())
        assert {type(mode).__name__ for mode in torch.overrides._get_current_function_mode_stack()} <= {"Judge"}
        output.square().mean().backward()

    assert compare(iterate)["verdict"] == "agree"


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_zeros_and_nans_are_no_evidence(value, compare):
    result = compare(training(nn.Conv2d(8, 8, 3), lambda: torch.full((2, 8, 16, 16), value)))
    assert (result["verdict"], result["unjudged_layers"]) == ("undecided", ["Conv2d"])
    assert "answers agree" not in describe(result)


def test_calls_on_a_dummy_input_do_not_prevent_a_verdict(compare):
    model = nn.Conv2d(8, 8, 3)
    iterate, probes = training(model), [model, model, nn.Conv2d(8, 8, 3), model]
    result = compare(lambda: probes.pop()(torch.zeros(1, 8, 16, 16)) if probes else iterate())
    assert (result["verdict"], result["unjudged_layers"]) == ("agree", [])


def test_a_result_that_is_all_rounding_error_is_no_fault(compare):
    model = Lambda(lambda m, x: m.norm(m.conv(x)).mean((2, 3)), conv=nn.Conv2d(8, 16, 3), norm=nn.InstanceNorm2d(16))
    assert compare(training(model))["verdict"] == "agree"


def test_a_model_may_write_to_its_weight(compare):
    def forward(module, x):
        with torch.no_grad():
            module.conv.weight.mul_(0.5)
        return module.conv(x)

    model = Lambda(forward, conv=nn.Conv2d(8, 8, 3))
    initial = model.conv.weight.detach().clone()
    assert compare(lambda: model(images()).sum().backward())["verdict"] == "agree"
    assert torch.equal(model.conv.weight, initial / 8)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_comparison_leaves_the_training_as_it_was(reentrant, compare):
    def train(drive):
        torch.manual_seed(0)
        inner, hooked = network(), []
        inner[3].weight.register_hook(lambda gradient: hooked.append(1))
        model = Lambda(lambda m, x: checkpoint(m.inner, x.requires_grad_(), use_reentrant=reentrant), inner=inner)
        drive(training(inner if reentrant is None else model))
        return inner.state_dict(), len(hooked), torch.rand(3)

    expected = train(lambda iterate: [iterate() for _ in range(10)])
    torch.testing.assert_close(train(lambda iterate: compare(iterate, 10)), expected, rtol=1e-3, atol=1e-4)


def test_steps_take_turns_and_stock_has_neither_our_kernels_nor_our_pool(compare):
    seen = []

    def forward(module, x):
        before = ops.pool_usage()[0]
        large = torch.empty(1 << 20)
        seen.append((native.is_routing(), ops.pool_usage()[0] >= before + large.nbytes))
        return module.conv(x)

    model = Lambda(forward, conv=nn.Conv2d(8, 8, 3))
    result = compare(lambda: ext.to_mkldnn(model)(images()), 44)
    assert result["unit"] == "calls of the model" and len(seen) == 44 and ext.is_converted(model)
    assert [routed for routed, _ in seen[:9]] == [True, False, True, True, True, False, False, False, True]
    assert all(routed == pooled for routed, pooled in seen) and seen[33:] == [(False, False)] * 11
    assert result["tuned_stock"]["timed_steps"] == 10


def test_a_model_that_comes_converted_takes_turns_unless_it_has_bf16_weights(compare):
    plain, rounded = ext.to_mkldnn(network()), ext.to_mkldnn(network(), torch.bfloat16)
    converted = []
    plain.register_forward_hook(lambda *_: converted.append(native.is_routing()))
    assert compare(training(plain))["verdict"] == "agree" and converted == [True, False, True]
    assert "no counterpart" in compare(lambda: rounded(images()))["problem"]
    assert ext.is_converted(plain) and rounded[0].weight.dtype == torch.bfloat16


def test_it_can_end_among_other_hooks_of_an_optimizer(compare):
    iterate, hooked = training(network()), []

    def hooked_step():
        with register_optimizer_step_post_hook(lambda *_: hooked.append(1)):
            iterate()

    assert compare(hooked_step)["steps"] == len(hooked) == 3


def by_hand(model):
    def iterate():
        gradients = torch.autograd.grad(model(images()).sum(), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data -= gradient / 1000

    return iterate


def with_closure(model):
    optimizer, x = torch.optim.LBFGS(model.eval().parameters(), 0.01, max_iter=5), images()

    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    return lambda: optimizer.step(closure)


def with_two_optimizers(model):
    optimizers = [torch.optim.SGD(part.parameters(), 0.01) for part in (model[:3], model[3:])]

    def iterate():
        model(images()).mean().backward()
        for optimizer in optimizers:
            optimizer.step()

    return iterate


def after_an_evaluation(model):
    iterate, waits = training(model), iter(range(40))
    return lambda: iterate() if next(waits, None) is None else model(images())


@pytest.mark.parametrize(
    ("loop", "unit"),
    [
        (by_hand, "backward passes"),
        (with_closure, "optimizer steps"),
        (with_two_optimizers, "optimizer steps"),
        (after_an_evaluation, "optimizer steps"),
        (lambda model: torch.compile(training(model[:1]), backend="aot_eager"), "optimizer steps"),
        (lambda model: training(model, micro_batches=9), "optimizer steps"),
        (lambda model: torch.inference_mode()(lambda: model[3:](model[:3](images()))), "calls of the model"),
    ],
)
def test_any_loop_has_steps(loop, unit, compare):
    iterate = functools.cache(lambda: loop(network()))  # The comparison has to see the optimizer being made.
    result = compare(lambda: iterate()(), 8)
    assert (result["unit"], result["steps"], result["verdict"]) == (unit, 8, "agree")
    assert result["speedup"] > 0 and result["tuned_speedup"] > 0


def test_a_compiled_model_takes_turns_too(compare):
    model, accelerated = torch.compile(nn.Conv2d(8, 16, 3), backend="eager"), []

    def iterate():
        with ext.report() as report:
            model(images()).sum().backward()
        accelerated.append(bool(report.rows))

    assert compare(iterate, 7)["verdict"] == "agree"
    assert accelerated == [True, False, True, True, True, False, False]


def test_a_step_is_timed_without_warm_up_or_rare_events():
    def step(side, purpose, kind, seconds):
        parts = {"step": seconds, "model": seconds, "loss": 0, "optimizer": 0, "data": 0}
        return Step(side, purpose, kind=(kind,), seconds=parts)

    def steps(side, speed):
        critic = [step(side, "time", "critic", seconds / speed) for seconds in (1, 1, 7)]
        generator = [step(side, "time", "generator", 4 / speed) for _ in range(2)]
        return [step(side, "warm up", "critic", 9), *critic, *generator, step(side, "time", f"rare {side}", 30)]

    result = figures_of([step("accelerated", "judge", "critic", 50), *steps("stock", 1), *steps("accelerated", 2)])
    assert (result["stock"]["step_seconds"], result["speedup"]) == pytest.approx(((4 * 1 + 2 * 4) / 6, 2))


TRAINING = """
import sys, torch
from torch import nn

def train(steps):
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.SiLU())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        model(torch.randn(2, 16, 24, 28)).square().mean().backward()
        optimizer.step()
        torch.save(step, "model.pt")
"""


@needs_namespaces
@pytest.mark.parametrize("start", ["train(10**6)", "import joblib; joblib.Parallel(2)([joblib.delayed(train)(10**6)])"])
def test_a_script_is_stopped_and_keeps_its_checkpoint(start, tmp_path):
    (tmp_path / "train.py").write_text(f"{TRAINING}\nassert sys.argv[1:] == ['--json']\n{start}")
    (tmp_path / "model.pt").write_text("trained")
    before = contents(tmp_path)
    result = command_line("compare", "--steps=12", "--json", "train.py", "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert contents(tmp_path) == before
    found = json.loads(result.stdout)
    assert (found["verdict"], found["steps"]) == ("agree", 12)
    assert all(0 < found[side]["model_seconds"] < found[side]["step_seconds"] for side in ("stock", "tuned_stock"))
    assert found["accelerated"]["peak_megabytes"] > 50


BROKEN = """
from torch_mkldnn_ext._native import KEYS

def convolution(x, weight, *rest):  # This takes the place of our kernel.
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(KEYS[0])):
        return torch.conv2d(x, weight.detach(), *rest)

kernels = torch.library.Library("aten", "IMPL")
kernels.impl("conv2d", convolution, "DeferredInit")
train(2)
"""


@needs_namespaces
@pytest.mark.parametrize(
    ("code", "status", "messages"),
    [
        (TRAINING + BROKEN, 1, ["DISAGREE", "Sequential.0: the weight gradient", "too few optimizer steps"]),
        (None, 2, ["there is no file train.py"]),
        ("raise ValueError('mine')", 2, ["ValueError: mine", "the script failed with status 1"]),
        ("import os; os.kill(os.getpid(), 9)", 2, ["killed by SIGKILL"]),
        ("import torch, torch_mkldnn_ext as e; e.to_mkldnn(torch.nn.Linear(2, 2), torch.bfloat16)", 2, ["counterpart"]),
    ],
    ids=["broken", "absent", "raises", "killed", "bf16 weights"],
)
def test_the_exit_status_comes_with_its_cause(code, status, messages, tmp_path):
    if code:
        (tmp_path / "train.py").write_text(code)
    result = command_line("compare", "train.py", cwd=tmp_path)
    assert result.returncode == status, result.stderr
    assert all(message in result.stdout + result.stderr for message in messages), result.stdout + result.stderr


@pytest.mark.parametrize("steps", [8, 36])
def test_run_compares_once_and_trains_to_the_end(steps, tmp_path):
    (tmp_path / "train.py").write_text(f"{TRAINING}\ntrain(20)\nassert nn.Module._call_impl.routes_any_module")
    result = command_line("run", "--compare", f"--steps={steps}", "train.py", cwd=tmp_path)
    assert result.returncode == 0 and torch.load(tmp_path / "model.pt") == 19, result.stderr
    assert result.stderr.count("answers agree") == 1 and f"Of {min(steps, 20)} optimizer steps" in result.stderr
    assert ("keeps its pages" in result.stderr) == (steps == 8)


COMPILED = """
import torch
model = torch.nn.Conv2d(16, 16, 3)

@torch.compile(backend="aot_eager")
def step(x):
    model(x).square().mean().backward()

for _ in range(12):
    step(torch.randn(2, 16, 24, 28))
"""


def test_a_compiled_step_without_an_optimizer_is_judged_and_goes_on(tmp_path):
    (tmp_path / "train.py").write_text(COMPILED)
    result = command_line("run", "--compare", "--steps=8", "train.py", cwd=tmp_path)
    assert result.returncode == 0 and "Of 8 backward passes" in result.stderr, result.stderr
    assert "answers agree" in result.stderr
