"""grid_sample against float64, and against stock where rounding decides the side of a pixel."""

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    BF16,
    F32,
    LIMITS,
    RAN,
    Lambda,
    as_lazy,
    assert_close,
    channels_last,
    check_function,
    like_stock,
    routed,
    rows_of,
    threads,
    values_and_gradients,
)

import torch_mkldnn_ext as ext

PADDINGS = ["zeros", "border", "reflection"]
SHAPES = [  # of x, and of the points
    ((2, 3, 17, 23), (25, 27)),
    ((1, 1, 9, 10, 11), (11, 12, 13)),
    ((3, 21, 12, 9), (19, 20)),
    ((1, 40, 5, 8, 7), (9, 11, 12)),
    ((2, 4, 1, 30), (1, 700)),
    ((5, 2, 6, 1, 4), (3, 9, 9)),
]


def sampler(padding, aligns):
    return lambda x, points: F.grid_sample(x, points, padding_mode=padding, align_corners=aligns)


def points_between_pixels(size, points, aligns):
    """They reach far outside the image, and none is within rounding of a pixel or of the edge, where gradients jump."""
    sides = torch.tensor(size[:1:-1])
    shape = (size[0], *points, len(points))
    halves = (torch.randn(shape) * 1.5 * sides + sides).floor() + 0.1 + 0.8 * torch.rand(shape)
    return halves / (sides - 1).clamp_min(1) - 1 if aligns else (halves + 1) / sides - 1


@pytest.mark.parametrize("aligns", [False, True])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(("size", "points"), SHAPES, ids=str)
def test_values_and_gradients_match_float64(size, points, padding, aligns):
    function = sampler(padding, aligns)
    inputs = torch.randn(size), points_between_pixels(size, points, aligns)
    with ext.report() as report, threads(1 + size[1] % 4):
        check_function(function, *inputs, run=routed(lambda x, at: function(as_lazy(x, formula=aligns), at)))
    assert rows_of(report, "grid_sample") == RAN


@pytest.mark.parametrize("padding", PADDINGS)
def test_bf16_is_computed_in_f32(padding):
    inputs = torch.randn(2, 8, 16, 16).to(BF16), (torch.rand(2, 30, 30, 2) * 2.4 - 1.2).to(BF16)
    function = sampler(padding, False)
    expected = values_and_gradients(function, [t.float() for t in inputs], BF16)
    with ext.report() as report:
        for got, want in zip(values_and_gradients(routed(function), inputs, BF16), expected, strict=True):
            assert got.dtype == BF16
            assert_close(got, want)
    assert rows_of(report, "grid_sample") == RAN


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("aligns", [False, True])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("size", [(2, 3, 28, 37), (1, 6, 11, 14, 13)], ids=str)
def test_an_identity_warp_takes_stocks_side_of_each_pixel(size, padding, aligns, autocast):
    def use(model):
        x = channels_last(torch.randn(size)).requires_grad_()
        identity = torch.eye(len(size) - 2, len(size) - 1).expand(size[0], -1, -1)
        points = F.affine_grid(identity, size, align_corners=aligns).requires_grad_()
        with torch.autocast("cpu", enabled=autocast):
            y = model(x.to(BF16 if autocast else F32), points)
        return y, torch.autograd.grad(y, (points,) if autocast else (x, points), torch.randn(y.shape))

    with ext.report() as report, ext.verify():
        like_stock(use, Lambda(lambda _, *inputs: sampler(padding, aligns)(*inputs)))
    assert rows_of(report, "grid_sample") == RAN


@pytest.mark.parametrize("hard", [torch.nan, torch.inf, -1e35, 1e12])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(("size", "points"), SHAPES[:2], ids=str)
def test_hard_points_and_pixels_give_stocks_values(size, points, padding, hard):
    x, at = torch.randn(size), points_between_pixels(size, points, False)
    x.view(-1)[::97], at.view(-1)[::50] = torch.inf, hard
    function = sampler(padding, False)
    with torch.no_grad():
        assert_close(routed(function)(x, at), function(x, at), LIMITS[F32])


def test_the_gradient_has_the_same_bits_on_any_threads():
    inputs, results = (torch.randn(1, 3, 10, 12, 12), torch.randn(1, 20, 20, 20, 3) / 2), []
    for count in (1, 2, 7):
        with threads(count):
            results.append(values_and_gradients(routed(sampler("zeros", True)), inputs, F32))
    assert all(torch.equal(got, want) for other in results[1:] for got, want in zip(other, results[0], strict=True))
