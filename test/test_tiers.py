"""The property tests again, on each narrower instruction set that this machine has."""

from pathlib import Path

import pytest
from helpers import run_python

from torch_mkldnn_ext._native import ops

TIERS = ["portable", "avx2", "avx512"]


@pytest.mark.parametrize("tier", TIERS[: TIERS.index(ops.tier())])
def test_tier(tier):
    code = """
        import sys, pytest, torch, torch_mkldnn_ext
        assert torch.ops._mkldnn_ext.tier() == sys.argv[1]
        sys.exit(pytest.main(["-qx", "-p", "no:cacheprovider", *sys.argv[2:]]))
    """
    files = [Path(__file__).with_name(name) for name in ("test_kernels.py", "test_sequences.py")]
    run_python(code, tier, *files, ATEN_CPU_CAPABILITY=tier.replace("portable", "default"), ONEDNN_MAX_CPU_ISA="AVX2")
