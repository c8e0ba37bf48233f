"""Checkpoints, pickles, copies and worker processes; and files that released versions wrote."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import BF16, F32, assert_close, mkldnn, mkldnn_channels_last, run_python, small_network
from torch import nn
from torch.utils.data import DataLoader

import torch_mkldnn_ext as ext

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSIONS = sorted({"v1", "v2", *(folder.name for folder in FIXTURES.glob("v*"))})


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def is_converted(model, x):
    with ext.report() as report:
        model(x)
    return any(row.operator == "convolution" for row in report.rows)


@pytest.mark.parametrize("duplicate", [saved_and_loaded, copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    "make", [mkldnn, mkldnn_channels_last, lambda t: mkldnn(t)[:, 1], lambda t: nn.Parameter(mkldnn(t))]
)
def test_tensors_round_trip(duplicate, dtype, make):
    tensor = make(torch.randn(2, 3, 4, 5, dtype=dtype))
    first, second = duplicate([tensor, tensor])
    assert first is second and first.is_mkldnn and torch.equal(first, tensor)
    assert (type(first), first.dtype, first.requires_grad) == (type(tensor), dtype, tensor.requires_grad)
    first.detach().zero_()
    assert tensor.any()


def collate(samples):
    return torch.stack(samples).to_mkldnn()


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers_deliver_mkldnn_batches(start):
    data = torch.randn(8, 3, 64, 64)
    batches = list(DataLoader(data, 4, collate_fn=collate, num_workers=1, multiprocessing_context=start, timeout=120))
    assert all(batch.is_mkldnn for batch in batches) and torch.equal(torch.cat(batches), data)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: saved_and_loaded(model, weights_only=False)])
def test_a_copy_of_a_model_is_converted_and_independent(duplicate):
    model, x = ext.to_mkldnn(small_network().eval(), BF16), torch.randn(2, 3, 8, 8)
    other, expected = duplicate(model), model(x)
    nn.init.zeros_(model[0].weight)
    assert is_converted(other, x) and torch.equal(other(x), expected)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_state_crosses_to_a_process_without_the_package_and_back(dtype, tmp_path):
    def make():
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))

    model = ext.to_mkldnn(make(), dtype)
    model(torch.randn(2, 3, 8, 8)).square().sum().backward()
    torch.optim.SGD(model.parameters()).step()
    torch.save(model.state_dict(), tmp_path / "ours.pt")
    code = """
        import sys, torch
        sys.modules["torch_mkldnn_ext"] = None
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8))
        model.load_state_dict(torch.load(sys.argv[1]))
        torch.save(model.state_dict(), sys.argv[2])
    """
    run_python(code, tmp_path / "ours.pt", tmp_path / "plain.pt")
    other = ext.to_mkldnn(make(), dtype)
    other.load_state_dict(torch.load(tmp_path / "plain.pt"))
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(
        safetensors.torch.load(safetensors.torch.save(model.state_dict())), dict(model.state_dict())
    )


def test_save_pretrained(tmp_path):
    import transformers as hf

    config = hf.ResNetConfig(hidden_sizes=[16, 32], depths=[1, 1])
    model, x = ext.to_mkldnn(hf.ResNetForImageClassification(config).eval()), torch.randn(2, 3, 32, 32)
    model.save_pretrained(tmp_path)
    assert_close(model(x).logits, hf.ResNetForImageClassification.from_pretrained(tmp_path)(x).logits)


def test_a_newer_format_is_refused_by_name():
    function, (version, *rest) = mkldnn(torch.ones(2)).__reduce_ex__(2)
    with pytest.raises(RuntimeError, match="newer torch_mkldnn_ext"):
        function(version + 1, *rest)


@pytest.mark.parametrize("version", VERSIONS)
def test_files_of_released_versions_open_whole(version):
    folder = FIXTURES / version
    expected, tensors = torch.load(folder / "expected.pt"), torch.load(folder / "tensors.pt")
    assert "parameter" in tensors
    for name, tensor in tensors.items():
        assert tensor.is_mkldnn and isinstance(tensor, nn.Parameter) == (name == "parameter")
        torch.testing.assert_close(tensor.to_dense(), expected[name], rtol=0, atol=0)

    model = torch.load(folder / "model.pt", weights_only=False)
    torch.testing.assert_close(model.state_dict(), expected["state"], rtol=0, atol=0)
    optimizer = ext.master_weights(torch.optim.Adam(model.parameters()))
    optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    torch.testing.assert_close(optimizer.state_dict()["master_weights"]["weights"], expected["masters after a step"])
    assert is_converted(model, torch.randn(2, 2, 4, 4))
    assert ext.to_dense(model)[0].weight.dtype == F32
