"""The operator table's way from Python into the extension."""

import re

import pytest
from helpers import ROOT

from torch_mkldnn_ext._native import native
from torch_mkldnn_ext._routing.casts import Policy
from torch_mkldnn_ext._routing.operator_table import Kind, Line, Reading, Reduction, ResultOrder, complete_lines

HEADERS = "".join((ROOT / "csrc" / "dispatch" / name).read_text() for name in ("operator_table.h", "casts.h"))


@pytest.mark.parametrize(
    ("enumeration", "cpp_name"),
    [
        (Reading, "Reading"),
        (ResultOrder, "ResultOrder"),
        (Kind, "MkldnnKind"),
        (Reduction, "PlainReduction"),
        (Policy, "Policy"),
    ],
)
def test_enumerators_have_the_same_numbers_in_both_languages(enumeration, cpp_name):
    (body,) = re.findall(rf"enum class {cpp_name} {{(.*?)}}", HEADERS, re.DOTALL)
    cpp_names = [name.removeprefix("by_").upper() for name in re.findall(r"\w+", body)]
    assert [cpp_names[member] for member in enumeration] == [member.name for member in enumeration]


def test_a_line_covers_the_in_place_variant_and_an_images_backward():
    lines = complete_lines()
    assert lines["aten::add_"] == lines["aten::add"]._replace(updates=True)
    assert (lines["aten::add_"].capture, lines["aten::add"].updates) == ("add", False)
    backward = lines["aten::avg_pool2d_backward"]
    assert (backward.reading, backward.rank, backward.routes) == (Reading.IMAGE, 2, ())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"routes": ("missing",)}, "routes is wrong: no route is registered as missing"),
        ({"routes": "mean"}, "routes is wrong: it must be a tuple"),
        ({"capture": "missing"}, "capture is wrong: no capture is registered as missing"),
        ({"reading": "image"}, "reading is wrong: it must be an int"),
        ({"densifies": 1}, "densifies is wrong: it must be a bool"),
    ],
)
def test_a_wrong_line_is_refused(fields, message):
    with pytest.raises(RuntimeError, match=f"line for test::example, the field {message}"):
        native.define_operators({"test::example": Line(capture="")._replace(**fields)})
