"""The property tests again, on each narrower instruction set that this machine has."""

import pytest
from helpers import ROOT, TIERS, run_python


def run_again(condition, *names, **env):
    code = f"""
        import sys, pytest
        from torch_mkldnn_ext._native import ops
        assert {condition}
        sys.exit(pytest.main(["-qx", "--capture=sys", "-p", "no:cacheprovider", *sys.argv[1:]]))
    """
    run_python(code, *(next(ROOT.glob(f"test/*/test_{name}.py")) for name in names), **env)


@pytest.mark.parametrize("tier", list(TIERS)[:-1])
def test_tier(tier):
    run_again(
        f"ops.tier() == {tier!r}",
        "kernels",
        "pointwise",
        "attention",
        "batched_product",
        "recurrent",
        "roi_align",
        "microkernel",
        "plans",
        "contract",
        "fp32_precision",
        "expressions",
        "functions",
        "readers",
        "losses",
        "grid_sample",
        "rearrangement",
        **TIERS[tier] | ({"PLANS": "20"} if tier == "portable" else {}),  # it is slow, and `make plans` goes further
    )
