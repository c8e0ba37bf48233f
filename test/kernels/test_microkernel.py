"""The microkernel alone, in each format, layout and tile. test_tiers.py runs this file on the other tiers."""

from pathlib import Path

import pytest
import torch
from layers import FORMATS

from torch_mkldnn_ext._native import ops

LAYOUTS = ["listed", "columns", "blocks"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("number_format", FORMATS)
def test_every_tile_gives_the_exact_product_of_whole_numbers(number_format, layout):
    lanes = range(ops.panel(), 0, -3)  # each number of vectors, whole and with a remainder
    for rows in [*range(1, 26), 33, 70]:
        for width in lanes:
            for terms in (1, 2, 7, 32, 64, 75):
                a, b, c = (
                    torch.randint(-8, 9, size).float() for size in ((rows, terms), (terms, width), (rows, width))
                )
                got = ops.multiply_trial(number_format, LAYOUTS.index(layout), a, b, c)
                assert torch.equal(got.double(), c.double().addmm(a.double(), b.double())), (rows, width, terms)


def test_the_formats_that_the_cpu_has_have_proved_themselves():
    features = torch.cpu.get_capabilities()
    has_amx = bool(features.get("amx_bf16") and torch.cpu._init_amx())
    is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()  # all of whose cores with AVX-512 have the spare pipes
    expected = {
        "avx512": {
            "bf16": features.get("avx512_bf16"),
            "int16": features.get("avx512_vnni"),
            "amx": has_amx,
            "paired": is_amd,
        },
        "avx2": {"int16": True},
        "neon": {"bf16": features.get("bf16")},
    }.get(ops.tier(), {})
    assert {name for name, is_fast in FORMATS.items() if is_fast} == {
        "f32",
        *(name for name in expected if expected[name]),
    }
