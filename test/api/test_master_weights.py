"""master_weights gives bf16 parameters the updates that torch gives f32 ones, inside ordinary training code."""

import copy
import io
import pickle
import warnings
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_mkldnn_ext._master_weights import master_weights

BF16 = torch.bfloat16
OPTIMIZERS = {
    name: partial(getattr(optim, name), lr=1e-2)
    for name in [
        "ASGD",
        "Adadelta",
        "Adafactor",
        "Adagrad",
        "Adam",
        "AdamW",
        "Adamax",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
    ]
}
OPTIMIZERS["SGD"] = partial(optim.SGD, lr=1e-2, momentum=0.9, weight_decay=0.1)
OPTIMIZERS |= {
    f"{name}-{mode}": partial(OPTIMIZERS[name], **{mode: True})
    for name in ("SGD", "Adam", "AdamW", "Adagrad")
    for mode in ("foreach", "fused")
}
OPTIMIZERS["Muon"] = lambda params: optim.Muon([p for p in params if p.ndim == 2])
OPTIMIZERS["LBFGS"] = partial(optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def mixed_parameters(seed=0):
    generator = torch.Generator().manual_seed(seed)
    kinds = [((4, 3, 2, 2), BF16), ((5,), torch.float32), ((6, 7), BF16), ((3,), torch.float16)]
    return nn.ParameterList(torch.randn(shape, generator=generator).to(dtype) for shape, dtype in kinds)


def loss_of(params):
    return sum((p.float() - 0.5).square().sum() for p in params)


def train(optimizer, params, steps=3, loss=loss_of):
    def closure():
        optimizer.zero_grad()
        value = loss(params)
        value.backward()
        return value.detach()

    for _ in range(steps):
        optimizer.step(closure)


def masters(optimizer):
    return optimizer.state_dict()["master_weights"]["weights"]


def stored(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def ones(size=2):
    return nn.Parameter(torch.ones(size, dtype=BF16))


def descend(optimizer, param, steps=1):
    for _ in range(steps):
        param.grad = torch.ones_like(param)
        optimizer.step()


def test_a_thousand_small_steps_move_a_weight():
    plain, weight = ones(), ones()
    descend(optim.SGD([plain], lr=1e-4), plain, 1000)
    descend(master_weights(optim.SGD([weight], lr=1e-4)), weight, 1000)
    assert_equal(plain, ones())
    assert_equal(weight, torch.full_like(weight, 0.9))


@each_optimizer
def test_updates_are_torchs_own_on_f32_copies(make):
    params = mixed_parameters()
    copies = [nn.Parameter(p.detach().float().clone()) for p in params]
    optimizer, reference = master_weights(make(params)), make(copies)
    train(optimizer, params)
    train(reference, copies, loss=lambda _: loss_of(c.to(p.dtype) for c, p in zip(copies, params, strict=True)))
    assert not torch.equal(params[2], mixed_parameters()[2])
    assert_equal(list(params), [c.to(p.dtype) for c, p in zip(copies, params, strict=True)])
    assert_equal(optimizer.state_dict()["state"], reference.state_dict()["state"])
    assert masters(optimizer)
    for index, master in masters(optimizer).items():
        assert_equal(master, reference.param_groups[0]["params"][index])


@each_optimizer
@pytest.mark.parametrize("model_first", [True, False])
def test_resuming_is_bit_exact_in_either_order(make, model_first):
    params, resumed_params = mixed_parameters(), mixed_parameters(seed=1)
    optimizer, resumed = master_weights(make(params)), master_weights(make(resumed_params))
    train(optimizer, params)
    loads = [(resumed_params, stored(params.state_dict())), (resumed, stored(optimizer.state_dict()))]
    for target, state_dict in loads if model_first else reversed(loads):
        target.load_state_dict(state_dict)
        resumed.load_state_dict(resumed.state_dict())  # As accelerate does when it prepares an optimizer.
    train(optimizer, params)
    train(resumed, resumed_params)
    assert_equal(list(resumed_params), list(params))
    assert_equal(masters(resumed), masters(optimizer))
    assert_equal(resumed.state_dict()["state"], optimizer.state_dict()["state"])


def test_format_version_1_loads():
    weight = ones(1)
    optimizer = master_weights(optim.SGD([nn.Parameter(torch.ones(1)), weight]))
    group = {"lr": 2**-12, "momentum": 0.5, "dampening": 0, "weight_decay": 0, "params": [0, 1]}
    optimizer.load_state_dict(
        {
            "state": {1: {"momentum_buffer": torch.tensor([2 + 2**-9])}},
            "param_groups": [group],
            "master_weights": {"version": 1, "weights": {1: torch.tensor([1 + 2**-10])}},
        }
    )
    descend(optimizer, weight)
    assert_equal(masters(optimizer), {1: torch.tensor([1 + 2**-10 - 2**-12 * (2 + 2**-10)])})


@pytest.mark.parametrize("route", ["wrap", "load"])
def test_a_plain_optimizers_state_carries_over_whatever_its_strides(route):
    params = mixed_parameters().to(memory_format=torch.channels_last)
    plain = optim.Adam(params, fused=True)
    train(plain, params)
    copies = [nn.Parameter(p.detach().float().clone()) for p in params]
    reference = optim.Adam(copies, fused=True)
    reference.load_state_dict(stored(plain.state_dict()))
    optimizer = master_weights(plain if route == "wrap" else optim.Adam(params))
    if route == "load":
        optimizer.load_state_dict(stored(plain.state_dict()))
    train(optimizer, params, 1)
    for c, p in zip(copies, params, strict=True):
        c.grad = p.grad.float()
    reference.step()
    assert_equal(masters(optimizer), {i: copies[i] for i in (0, 2, 3)})


def test_a_plain_optimizer_loads_the_state_dict():
    params = mixed_parameters()
    optimizer, plain = master_weights(optim.Adam(params)), optim.Adam(params.parameters())
    train(optimizer, params)
    plain.load_state_dict(stored(optimizer.state_dict()))
    train(plain, params, 1)
    assert plain.state[params[0]]["step"] == 4


@pytest.mark.parametrize("how", ["load", "data", "assign", "closure"])
def test_an_edited_weight_wins_and_its_neighbour_keeps_its_precision(how):
    weight = ones()
    optimizer = master_weights(optim.SGD([weight], lr=2**-12))
    descend(optimizer, weight)
    edited = torch.tensor([2.0, 1.0], dtype=BF16)
    if how == "load":
        nn.ParameterList([weight]).load_state_dict({"0": edited})
    elif how == "data":
        weight.data[0] = 2
    elif how == "assign":
        weight.data = edited
    optimizer.step((lambda: weight.data.copy_(edited)) if how == "closure" else None)
    assert_equal(masters(optimizer)[0], torch.tensor([2 - 2**-12, 1 - 2**-11]))


@pytest.mark.parametrize("through", ["model", "optimizer"])
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("in_closure", [True, False])
def test_accumulating_clipping_and_clearing(through, set_to_none, in_closure):
    model = nn.ParameterList([ones(4)])
    optimizer = master_weights(optim.SGD(model.parameters(), lr=2**-12))

    def backward():
        (model if through == "model" else optimizer).zero_grad(set_to_none)
        for gradient in ([1, 2, 3, 4], [1, 0, -1, -7]):
            model[0].backward(torch.tensor(gradient, dtype=BF16))
        params = model.parameters() if through == "model" else optimizer.param_groups[0]["params"]
        nn.utils.clip_grad_value_(params, 2.5)
        return "loss"

    for _ in range(2):
        if in_closure:
            assert optimizer.step(backward) == "loss"
        else:
            backward()
            optimizer.step()
    assert_equal(masters(optimizer)[0], 1 - 2**-11 * torch.tensor([2, 2, 2, -2.5]))


def test_f32_gradients_are_used_unrounded():
    weight = ones(1)
    weight.grad_dtype = torch.float32
    optimizer = master_weights(optim.SGD([weight], lr=1))
    for scale in (1, 2**-12):
        (weight * scale).sum().backward()
    optimizer.step()
    assert weight.item() == -(2**-12)


def test_an_optimizer_may_clear_gradients_between_two_evaluations():
    class TwoPass(optim.Optimizer):
        def step(self, closure):
            closure()
            self.zero_grad()
            closure()
            for param in self.param_groups[0]["params"]:
                param.data -= param.grad

    weight = ones(1)
    master_weights(TwoPass([weight], {})).step(lambda: weight.sum().backward())
    assert weight.item() == 0


def test_weights_that_do_not_change_are_not_written():
    weight, idle = ones(), ones()
    optimizer = master_weights(optim.SGD([weight, idle], lr=0.25))
    loss, later = weight.square().sum(), idle.square().sum()
    optimizer.step(loss.backward)
    later.backward()
    assert weight.tolist() == [0.5, 0.5]
    assert idle.tolist() == [1, 1]


@pytest.mark.parametrize("part", [slice(0, 8), slice(1, 9), slice(0, 16, 2), slice(0, 0), 3], ids=str)
def test_parameters_may_be_views_of_one_buffer(part):
    buffer, expected = torch.ones(16, dtype=BF16), torch.ones(16, dtype=BF16)
    weight = nn.Parameter(buffer[part])
    descend(master_weights(optim.SGD([weight], lr=2**-10)), weight, 4)
    expected[part] = 1 - 2**-8
    assert_equal(buffer, expected)


def test_sparse_gradients():
    table = nn.Embedding.from_pretrained(torch.ones(2, 2, dtype=BF16), freeze=False, sparse=True)
    optimizer = master_weights(optim.SGD(table.parameters(), lr=2**-12))
    table(torch.tensor([1])).sum().backward()
    optimizer.step()
    assert_equal(masters(optimizer)[0], torch.tensor([[1, 1], [1 - 2**-12] * 2]))


def test_mkldnn_parameters_train_like_dense_ones():
    values = torch.linspace(-1, 1, 24).reshape(2, 3, 2, 2).to(BF16)
    dense, opaque = nn.Parameter(values.clone()), nn.Parameter(values.to_mkldnn())
    optimizer = master_weights(optim.Adam([dense, opaque], lr=1e-2, fused=True))
    for _ in range(3):
        dense.grad, opaque.grad = values, values.to_mkldnn()
        optimizer.step()
    assert not torch.equal(dense, values)
    assert_equal(opaque.detach().to_dense(), dense)
    assert_equal(stored(masters(optimizer))[1], masters(optimizer)[0])


@pytest.mark.parametrize("attached", ["before", "after"])
def test_schedulers_set_the_rate_even_after_a_load(attached):
    weight = ones(1)
    optimizer = optim.SGD([weight], lr=2**-10)
    scheduler = optim.lr_scheduler.StepLR(optimizer if attached == "before" else master_weights(optimizer), 1, 0.5)
    optimizer = master_weights(optimizer)
    with warnings.catch_warnings(action="error"):
        for _ in range(3):
            descend(optimizer, weight)
            scheduler.step()
            optimizer.load_state_dict(optimizer.state_dict())
    assert masters(optimizer)[0].item() == 1 - 2**-10 - 2**-11 - 2**-12


def test_added_groups_and_later_conversions_get_masters():
    model = nn.ParameterList([torch.ones(1), torch.ones(1)])
    optimizer = master_weights(optim.SGD([model[0]], lr=2**-12))
    model.to(BF16)
    optimizer.add_param_group({"params": model[1], "lr": 2**-11})
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": model[1]})
    train(optimizer, model, 1)
    assert_equal(masters(optimizer), {0: torch.tensor([1 - 2**-12]), 1: torch.tensor([1 - 2**-11])})
    model.float()
    train(optimizer, model, 1)
    assert masters(optimizer) == {}
    assert model[0].item() == 1 - 2**-12


def test_step_hooks_run_once_and_act_on_the_model():
    weight, seen = ones(1), []
    plain = optim.SGD([weight], lr=0.125)
    plain.register_step_pre_hook(lambda *_: setattr(weight, "grad", 2 * weight.grad))
    optimizer = master_weights(plain)
    optimizer.register_step_post_hook(lambda opt, *_: seen.append(opt.param_groups[0]["params"][0] is weight))
    with register_optimizer_step_post_hook(lambda *_: seen.append(weight.item())):
        descend(optimizer, weight)
    descend(optimizer, weight)
    assert seen == [True, 0.75, True]
    assert weight.item() == 0.5


def test_state_dict_hooks_see_the_whole_dict():
    optimizer, seen = master_weights(optim.SGD([ones()])), []
    optimizer.register_state_dict_pre_hook(seen.append)
    optimizer.register_state_dict_post_hook(lambda _, state_dict: {"nested": state_dict})
    optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: state_dict["nested"])
    optimizer.register_load_state_dict_post_hook(seen.append)
    state_dict = optimizer.state_dict()
    optimizer.load_state_dict(state_dict)
    assert set(state_dict["nested"]) == {"state", "param_groups", "master_weights"}
    assert seen == [optimizer, optimizer]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_copy_trains_on_independently(duplicate):
    params = mixed_parameters()
    optimizer = master_weights(optim.Adam(params))
    optim.lr_scheduler.StepLR(optimizer, 1)
    train(optimizer, params)
    other_params, other = duplicate((params, optimizer))
    train(optimizer, params)
    assert not torch.equal(masters(other)[0], masters(optimizer)[0])
    train(other, other_params)
    assert_equal(masters(other), masters(optimizer))
    assert_equal(list(other_params), list(params))


def test_wrapping_twice_returns_the_same_optimizer():
    plain = optim.SGD([ones()])
    optimizer = master_weights(plain)
    assert master_weights(optimizer) is optimizer
    assert master_weights(plain) is optimizer


def test_bad_optimizers_are_refused():
    with pytest.raises(TypeError, match="Optimizer instance, got the class SGD"):
        master_weights(optim.SGD)
    with pytest.raises(TypeError, match="Optimizer instance, got ReLU"):
        master_weights(nn.ReLU())
    with pytest.raises(ValueError, match="differentiable=True"):
        master_weights(optim.SGD([ones()], differentiable=True))


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda s: s["master_weights"].update(version=2), ValueError, "format version 2.*upgrade"),
        (lambda s: s["master_weights"].pop("weights"), TypeError, "not a dict"),
        (lambda s: s["master_weights"]["weights"].update({2: torch.ones(7)}), ValueError, r"\(6, 7\), got \(7,\)"),
        (lambda s: s["master_weights"]["weights"].update({9: torch.ones(1)}), ValueError, "has 4 parameters"),
        (lambda s: s.pop("state"), ValueError, "no 'state'"),
        (lambda s: s["param_groups"][0]["params"].pop(), ValueError, "doesn't match the size"),
        (lambda s: s["state"][2].pop("step"), KeyError, "step"),
    ],
)
def test_a_bad_state_dict_changes_nothing(damage, error, message):
    params, twin_params = mixed_parameters(), mixed_parameters()
    optimizer, twin = master_weights(optim.Adam(params)), master_weights(optim.Adam(twin_params))
    train(optimizer, params, 1)
    state_dict = stored(optimizer.state_dict())
    damage(state_dict)
    train(optimizer, params, 1)
    with pytest.raises(error, match=message):
        optimizer.load_state_dict(state_dict)
    train(optimizer, params, 1)
    train(twin, twin_params, 3)
    assert_equal(masters(optimizer), masters(twin))


def test_a_failing_closure_leaves_the_optimizer_usable():
    weight = ones(1)
    optimizer = master_weights(optim.SGD([weight], lr=0.5))
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert optimizer.param_groups[0]["params"][0] is weight
    descend(optimizer, weight)
    assert weight.item() == 0.5


@pytest.mark.filterwarnings("ignore")
def test_lightning_clips_accumulates_and_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = ones(1)

        def training_step(self, batch):
            return 8 * self.weight.sum()

        def configure_optimizers(self):
            optimizer = master_weights(optim.SGD(self.parameters(), lr=2**-10))
            return [optimizer], [optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    for epochs, checkpoint in (1, None), (2, tmp_path / "last.ckpt"):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            accumulate_grad_batches=2,
            gradient_clip_val=1,
            gradient_clip_algorithm="value",
            default_root_dir=tmp_path,
            barebones=True,
        )
        trainer.fit(Module(), torch.utils.data.DataLoader(range(4)), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert masters(trainer.optimizers[0])[0].item() == 1 - 2 * 2**-10 - 2 * 2**-11


@pytest.mark.filterwarnings("ignore")
def test_transformers_trainer_resumes_bit_exactly(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.params = mixed_parameters()

        def forward(self, x):
            return {"loss": loss_of(self.params) * x.mean()}

    results = []
    for checkpoint in None, str(tmp_path / "checkpoint-2"):
        model = Model()
        optimizer = master_weights(optim.AdamW(model.parameters()))
        arguments = transformers.TrainingArguments(
            str(tmp_path), max_steps=4, save_steps=2, use_cpu=True, report_to="none", disable_tqdm=True
        )
        data = [{"x": torch.ones(1)}] * 32
        transformers.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train(checkpoint)
        results.append(masters(optimizer))
    assert not torch.equal(results[0][0], mixed_parameters()[0].float())
    assert_equal(*results)


@pytest.mark.parametrize(("dtype", "fused"), [(torch.float16, True), (BF16, True), (BF16, False)])
def test_grad_scaler(dtype, fused):
    def run(params, optimizer):
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
        for factor in (1, torch.inf, 1):  # the second step is skipped
            optimizer.zero_grad()
            scaler.scale(factor * (params[0].float() * torch.arange(8)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 4

    params, exact = [nn.Parameter(torch.ones(8, dtype=dtype))], [nn.Parameter(torch.ones(8))]
    optimizer = master_weights(optim.SGD(params, 1e-4, fused=fused))
    run(params, optimizer)
    run(exact, optim.SGD(exact, 1e-4, fused=fused))
    assert_equal(masters(optimizer)[0], exact[0].detach())
