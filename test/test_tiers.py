"""The property tests again, on each narrower instruction set that this machine has, and as on bf16 hardware."""

from pathlib import Path

import pytest
from helpers import TIERS, run_python

from torch_mkldnn_ext._native import ops


def run_again(condition, *names, select="", **env):
    code = f"""
        import sys, pytest
        from torch_mkldnn_ext._native import ops
        assert {condition}
        sys.exit(pytest.main(["-qx", "--capture=sys", "-p", "no:cacheprovider", "-k", *sys.argv[1:]]))
    """
    run_python(code, select, *(Path(__file__).with_name(f"test_{name}.py") for name in names), **env)


@pytest.mark.parametrize("tier", list(TIERS)[:-1])
def test_tier(tier):
    run_again(f"ops.tier() == {tier!r}", "kernels", "random_programs", **TIERS[tier])


@pytest.mark.skipif(ops.tier() != "avx512" or ops.has_native_bf16(), reason="needs AVX-512 without bf16")
def test_the_choices_made_on_bf16_hardware():
    select = "(convolution or winograd or bf16) and not opcheck"
    run_again(
        "ops.has_native_bf16()",
        "kernels",
        "convolution",
        "conversion",
        select=select,
        _TORCH_MKLDNN_EXT_PRETEND_BF16="1",
    )
