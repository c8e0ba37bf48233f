"""Casts in a model with bf16 weights: each operator runs once, no write is lost, and programs hold the same casts."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, F32, HAS_TORCHSCRIPT, Lambda, run_python
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import torch_mkldnn_ext as ext

pytestmark = pytest.mark.filterwarnings("ignore")

CALLS = []
LIBRARY = torch.library.Library("test_casts", "DEF")


def foreign(schema):
    """Define an operator of another library, which records its operands' dtypes in CALLS."""

    def register(function):
        def kernel(*args):
            CALLS.append([t.dtype for t in args])
            return function(*args)

        LIBRARY.impl(LIBRARY.define(schema), kernel, "CPU")
        return getattr(torch.ops.test_casts, schema.split("(")[0])

    return register


@foreign("sample(Tensor image, Tensor boxes) -> Tensor")
def sample(image, boxes):
    return (image @ boxes).clone()


torch.library.register_fake("test_casts::sample", lambda image, boxes: image @ boxes, lib=LIBRARY)


@foreign("accumulate(Tensor(a!) total, Tensor x) -> ()")
def accumulate(total, x):
    total.add_(1).lerp_(x, 0.5)


@foreign("fill(Tensor buffer, Tensor x) -> Tensor")
def fill(buffer, x):
    return buffer.detach().copy_(x).sum()


def in_model(function, dtype=BF16):
    return ext.to_mkldnn(Lambda(lambda _: function()), dtype)()


@pytest.fixture(autouse=True)
def _fresh():
    CALLS.clear()
    torch.compiler.reset()


def test_each_list_element_is_updated_once_in_its_own_dtype():
    averages = [torch.zeros(4), torch.zeros(4), torch.zeros(4, dtype=BF16), torch.zeros(4)]
    values = [torch.ones(4), torch.ones(4, dtype=BF16), torch.ones(4), torch.full((4,), 1001.0)]
    in_model(lambda: torch._foreach_lerp_(averages, values, 0.5))
    assert [(t.dtype, t.unique().item()) for t in averages] == [(F32, 0.5), (F32, 0.5), (BF16, 0.5), (F32, 500.5)]


def test_an_operator_that_fails_part_way_is_not_repeated():
    total, index = torch.zeros(2, dtype=BF16), torch.tensor([0, 5])
    expected = total.clone()
    for target, run in ((expected, lambda call: call()), (total, in_model)):
        with pytest.raises((IndexError, RuntimeError)):
            run(lambda target=target: target.index_add_(0, index, torch.ones(2, dtype=BF16)))
    assert expected.any() and torch.equal(total, expected)


def test_out_is_resized_and_returned():
    out, x = torch.empty(0, dtype=BF16), torch.tensor([[2.0, 0], [0, 4]], dtype=BF16)
    assert in_model(lambda: torch.linalg.inv(x, out=out)) is out
    assert out.dtype == BF16 and out.tolist() == [[0.5, 0], [0, 0.25]]


def test_running_statistics_are_updated():
    mean, variance, x = torch.zeros(1, dtype=BF16), torch.ones(1, dtype=BF16), torch.tensor([[2.0], [6.0]])
    in_model(lambda: F.batch_norm(x, mean, variance, training=True, momentum=0.5))
    assert (mean.item(), variance.item()) == (2, 4.5)


def test_collectives_deliver_their_values():
    code = """
        import torch, torch.distributed as dist, torch_mkldnn_ext as ext
        from torch.distributed import _functional_collectives as functional

        class Gather(torch.nn.Module):
            def forward(self, collective, into, sent):
                received = torch.zeros(4, dtype=into)
                collective(received, torch.full((4,), 3.0, dtype=sent))
                return received

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = ext.to_mkldnn(Gather(), torch.bfloat16)
        for collective in (
            dist.all_gather_into_tensor,
            dist.reduce_scatter_tensor,
            lambda out, x: dist.all_gather_into_tensor(out, x, async_op=True).wait(),
            lambda out, x: out.copy_(functional.all_reduce(x, "sum", dist.group.WORLD)),
        ):
            for dtypes in ((torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)):
                print(*model(collective, *dtypes).tolist())
        dist.destroy_process_group()
    """
    assert run_python(code).split() == ["3.0"] * 32


def test_a_foreign_operator_runs_once_in_f32():
    result = in_model(lambda: sample(torch.ones(1, 1, dtype=BF16), torch.full((1, 1), 1001.0)))
    assert result.item() == 1001 and CALLS == [[F32, F32]]


def test_a_foreign_operator_gets_the_bf16_that_the_user_chose():
    x = torch.ones(1, 1, dtype=BF16)
    in_model(lambda: None)
    assert in_model(lambda: sample(x, x), F32).dtype == BF16 and CALLS == [[BF16, BF16]]


def test_a_foreign_operator_writes_to_the_callers_tensor():
    total, buffer = torch.zeros(1), torch.zeros(1, dtype=BF16)
    in_model(lambda: accumulate(total, torch.full((1,), 3.0, dtype=BF16)))
    in_model(lambda: fill(buffer, total))
    assert (total.item(), buffer.item()) == (2, 2)
    with pytest.raises(RuntimeError, match="dtype"):
        in_model(lambda: accumulate(buffer, total))
    assert buffer.item() == 3 and len(CALLS) == 3


def test_a_checkpoint_recomputes_with_the_same_casts():
    def block(y):
        return y * sample(y.detach(), torch.eye(2))

    x = torch.tensor([[2.0, 3.0]], dtype=BF16, requires_grad=True)
    in_model(lambda: checkpoint(block, x, use_reentrant=False)).sum().backward()
    assert x.grad.tolist() == [[2, 3]] and CALLS == [[F32, F32]] * 2


def spectrum(y: Tensor) -> Tensor:
    return torch.fft.rfft2(y).abs()


class Mixture(nn.Module):
    """Passes its activations to an operator of each kind of cast in the operator table."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.PReLU())
        self.head, self.mix = nn.Linear(4, 4), nn.Parameter(torch.randn(4, 4))
        self.register_buffer("average", torch.zeros(2, 8, 4, 4))

    def forward(self, x: Tensor, boxes: Tensor) -> list[Tensor]:
        y = self.stem(x)
        table, out = torch.zeros(y.shape), torch.zeros_like(y.detach())
        table[torch.tensor([1, 0])] = y
        self.average.lerp_(y.detach(), 0.5)
        torch.special.erfcx(y.detach().abs(), out=out)
        return [
            y,
            table,
            out,
            self.average.clone(),
            boxes * 1,
            y @ self.mix,
            self.head(spectrum(y)[..., :1] * boxes),
            y.clone().index_add_(0, torch.tensor([0, 1]), torch.ones(y.shape)),
            torch.ops.aten._foreach_lerp([self.average, y], [y.detach(), y], 0.5)[0],
            F.interpolate(y, size=[3, 3], mode="bilinear", antialias=True),
            F.grid_sample(y, x[:, :2].permute(0, 2, 3, 1), align_corners=False),
            F.layer_norm(x, [4], y[0, 0, 0]),
            torch.linalg.inv(y / 8 + torch.eye(4, dtype=y.dtype)),
            torch.linalg.norm(y, dim=1, dtype=torch.float32),
            torch.ops.test_casts.sample(y.detach(), self.mix.detach()),
        ]


PROGRAMS = {
    "compile": lambda model, inputs: torch.compile(model, fullgraph=True),
    "aot_eager": lambda model, inputs: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "export": lambda model, inputs: torch.export.export(model, inputs).module(),
    "strict export": lambda model, inputs: torch.export.export(model, inputs, strict=True).module(),
}
if HAS_TORCHSCRIPT:
    PROGRAMS["script"] = lambda model, inputs: torch.jit.script(model)


def assert_near(got, expected):
    """Both are within a rounding or two of the exact values, and sums may cancel."""
    torch.testing.assert_close(got, expected, rtol=2**-6, atol=2**-7 * expected.abs().max().item())


@pytest.mark.parametrize("make", PROGRAMS.values(), ids=PROGRAMS)
def test_a_program_casts_as_the_model_does(make):
    model, inputs = ext.to_mkldnn(Mixture().eval(), BF16), (torch.randn(2, 3, 4, 4), torch.rand(4) + 1000)
    program = make(copy.deepcopy(model), inputs)
    results = []
    for network in (program, model):
        outputs = [network(*inputs) for _ in range(3)][-1]  # TorchScript optimizes after its first calls
        loss = sum(y.float().sum() / y.detach().float().norm() for y in outputs if y.requires_grad)
        (weight,) = (p for name, p in network.named_parameters() if name.endswith("stem.0.weight"))
        results.append([*outputs, *torch.autograd.grad(loss, weight)])
    for got, expected in zip(*results, strict=True):
        assert_near(got, expected)
    assert torch.equal(results[0][4], inputs[1])


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.mix = nn.ModuleDict({"first": nn.Linear(4, 4)}), nn.Parameter(torch.randn(4, 4))

    @torch.jit.export
    def encode(self, x: Tensor) -> Tensor:
        return self.layers["first"](x)

    def forward(self, x: Tensor, steps: int) -> Tensor:
        y = self.encode(x)
        for step in range(steps):
            y = self.encode(y) @ self.mix if step % 2 else spectrum(self.encode(y)).repeat(1, 2)[:, :4]
        return y


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
def test_a_saved_script_keeps_the_casts_in_its_branches_and_methods(tmp_path):
    model, x = ext.to_mkldnn(Branching(), BF16), torch.randn(2, 4)
    torch.jit.script(model).save(tmp_path / "model.pt")
    loaded = torch.jit.load(tmp_path / "model.pt")
    assert_near(loaded(x, 2), model(x, 2))
    assert_near(loaded.encode(x), model.encode(x))


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
def test_scripting_leaves_other_models_alone():
    def make():
        return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)).eval()

    x, before = torch.randn(2, 3, 4, 4), torch.jit.script(make())
    code = str(before.inlined_graph)
    model = ext.to_mkldnn(make(), BF16)
    assert_near(torch.jit.script(model)(x), model(x))
    assert str(before.inlined_graph) == code
    with pytest.raises(RuntimeError, match="should be the same"):
        torch.jit.script(make().bfloat16())(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.lstm, self.last = nn.Linear(3, 8), nn.LSTM(8, 8), nn.Linear(8, 2)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.attention(self.lstm(self.first(x))[0]))


@pytest.mark.parametrize("training", [False, True])
def test_recurrent_and_attention_layers(training):
    stock, x = Recurrent().train(training), torch.randn(5, 2, 3)
    model = ext.to_mkldnn(copy.deepcopy(stock), BF16)
    with torch.set_grad_enabled(training):
        for network in (model, torch.jit.script(model)) if HAS_TORCHSCRIPT else (model,):
            assert_near(network(x).float(), stock(x))


@torch.no_grad()
def test_compiled_attention_in_eval_mode():
    stock = nn.Sequential(nn.Linear(3, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)).eval()
    compiled = torch.compile(ext.to_mkldnn(copy.deepcopy(stock), BF16), fullgraph=True, backend="aot_eager")
    x = torch.randn(5, 2, 3)
    assert_near(compiled(x).float(), stock(x))
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_large_image_is_sampled_at_the_right_pixels():
    image, grid = torch.randn(1, 2, 300, 300).to(BF16), (torch.rand(1, 20, 20, 2) * 2 - 1).to(BF16)
    expected = F.grid_sample(image.float(), grid.float(), align_corners=False)
    torch.testing.assert_close(in_model(lambda: F.grid_sample(image, grid, align_corners=False)), expected.to(BF16))


def test_a_packed_sequence_enters_a_recurrent_layer():
    stock, x = nn.GRU(3, 4), torch.randn(5, 2, 3).to(BF16)
    got, expected = (
        layer(nn.utils.rnn.pack_padded_sequence(given, [5, 3]))[0].data
        for layer, given in ((ext.to_mkldnn(copy.deepcopy(stock), BF16), x), (stock, x.float()))
    )
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("reported", [False, True])
def test_our_hooks_pass_compiled_autograd(reported):
    x = torch.randn(4, 8, requires_grad=True)
    (expected,) = torch.autograd.grad(F.softplus(x).tanh().sum(), x)
    with ext.report() if reported else torch.enable_grad():
        loss = in_model(lambda: F.softplus(x).tanh().sum(), F32)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
    torch.testing.assert_close(x.grad, expected)
