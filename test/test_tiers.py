"""The property tests again, on each narrower instruction set that this machine has, and as on bf16 hardware."""

from pathlib import Path

import pytest
from helpers import run_python

from torch_mkldnn_ext._native import ops

TIERS = ["portable", "avx2", "avx512"]


def run_again(condition, *names, select="", **env):
    code = f"""
        import sys, pytest
        from torch_mkldnn_ext._native import ops
        assert {condition}
        sys.exit(pytest.main(["-qx", "--capture=sys", "-p", "no:cacheprovider", "-k", *sys.argv[1:]]))
    """
    run_python(code, select, *(Path(__file__).with_name(f"test_{name}.py") for name in names), **env)


@pytest.mark.parametrize("tier", TIERS[: TIERS.index(ops.tier())])
def test_tier(tier):
    capability = tier.replace("portable", "default")
    run_again(
        f"ops.tier() == {tier!r}", "kernels", "random_programs", ATEN_CPU_CAPABILITY=capability, ONEDNN_MAX_CPU_ISA="AVX2"
    )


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
