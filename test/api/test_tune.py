"""The tune command, and the prices that it stores."""

import argparse
import json
import math
import re
from pathlib import Path

import pytest
import torch
from helpers import ROOT, command_line
from layers import Layer

from torch_mkldnn_ext import _prices
from torch_mkldnn_ext._cli import check, tune
from torch_mkldnn_ext._diagnostics.check import environment
from torch_mkldnn_ext._native import ops
from torch_mkldnn_ext._prices.fit import fit

LAYER = Layer([8, 64, 32, 32], [64, 64, 3, 3], [1, 1], [1, 1], [1, 1], 1)


@pytest.fixture
def own_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    yield _prices.own_file(ops.tier())
    monkeypatch.undo()
    _prices.load()


def test_tuned_prices_apply_until_they_are_reset(own_file):
    assert "tune" in environment()["prices"]
    result = command_line("tune", "--seconds", "0.1")
    assert result.returncode == 0 and str(own_file) in result.stdout, result.stderr
    _prices.load()
    assert environment()["prices"] == "measured on this CPU"
    assert _prices.in_use[ops.tier()].cycles != _prices.built_in(ops.tier()).cycles
    assert command_line("tune", "--reset").returncode == 0 and not own_file.exists()


def test_the_planner_follows_a_stored_file_of_version_1(own_file):
    assert LAYER.chosen(0).describe().startswith("Winograd")
    own_file.parent.mkdir()
    own_file.write_bytes((ROOT / "test/fixtures/prices/v1.json").read_bytes())  # in which transforms are very dear
    _prices.load()
    assert not LAYER.chosen(0).describe().startswith("Winograd")


def test_a_kind_of_work_that_a_stored_file_lacks_follows_the_other_prices(own_file):
    defaults = _prices.built_in(ops.tier()).cycles
    _prices.write(own_file, _prices.Prices({k: 10 * p for k, p in defaults.items() if k != "paired_fma"}, "older"))
    _prices.load()
    assert _prices.in_use[ops.tier()].cycles["paired_fma"] == pytest.approx(10 * defaults["paired_fma"])


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ("{", "JSONDecodeError"),
        ("[]", "TypeError"),
        (json.dumps({"version": 2}), "version 2"),
        (json.dumps({"version": 1, "source": "", "prices": {"fma": math.nan}}), "fma is not a positive number"),
    ],
)
def test_a_damaged_file_is_named_and_left_out(stored, cause, own_file):
    own_file.parent.mkdir()
    own_file.write_text(stored)
    with pytest.warns(UserWarning, match=f"{own_file.name}.*{cause}"):
        _prices.load()
    assert _prices.in_use[ops.tier()] == _prices.built_in(ops.tier())


def test_a_fit_finds_the_prices_behind_exact_times():
    work = (torch.rand(300, 2) * 1000).tolist()
    samples = [{"layer": i // 3, "work": {"a": a, "b": b}, "cycles": 3 * a + b / 2} for i, (a, b) in enumerate(work)]
    expected = {"a": 3, "b": 0.5, "unseen": 7 * (3 * 0.5) ** 0.5}  # which follows the others' geometric mean
    assert fit(samples, {"a": 1, "b": 1, "unseen": 7}) == pytest.approx(expected, rel=0.02)


def test_check_says_that_the_prices_for_arm_are_a_model(own_file, capsys):
    _prices.use(ops.tier(), _prices.built_in(ops.tier())._replace(source=_prices.built_in("neon").source))
    assert check.execute(argparse.Namespace(json=False), argparse.ArgumentParser()) == 0
    assert re.search(r"^prices .*model", capsys.readouterr().out, re.M)


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_the_output_is_written_through_a_link(link, tmp_path, monkeypatch):
    monkeypatch.setattr(tune, "keep_pages", lambda: None)
    monkeypatch.setattr(tune, "fitted_prices", lambda seconds: ({"fma": 2.0}, ""))
    (shared := tmp_path / "shared.json").touch()
    link(output := tmp_path / "prices.json", shared)
    tune.execute(argparse.Namespace(output=output, seconds=1, reset=False), argparse.ArgumentParser())
    assert output.samefile(shared) and _prices.read(shared).cycles == {"fma": 2.0}
