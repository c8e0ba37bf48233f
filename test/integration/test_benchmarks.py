"""The model of many cores gives the figures that its `--json` promises."""

import json
import subprocess
import sys

from helpers import ROOT


def test_the_model_of_many_cores():
    command = [sys.executable, ROOT / "benchmarks" / "cores.py", "tiny", "--rounds=2", "--json"]
    figures = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["tiny"]
    assert list(figures) == ["16", "64", "serial"]
    assert figures["16"] > 0 and figures["64"] > 0 and 0 < figures["serial"] < 1
