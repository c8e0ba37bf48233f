"""roi_align against float64. Where torchvision's compiled operators load, they are the reference as well."""

import contextlib
import math

import pytest
import torch
from helpers import BF16, F32, RAN, Lambda, as_lazy, assert_close, check_function, like_stock, routed, rows_of, threads

import torch_mkldnn_ext as ext

SCHEMA = "roi_align(Tensor input, Tensor rois, float scale, int height, int width, int points, bool aligned) -> Tensor"


def points_along(start, end, size, bins, points, aligned):
    """[bins, points, 2] pixels and their weights, and which points lie inside."""
    length = (end - start if aligned else max(end - start, 1)) / bins
    points = points if points > 0 else max(math.ceil(length), 0)
    places = start + length * (torch.arange(bins)[:, None] + (torch.arange(points).double() + 0.5) / points)
    inside, places = (places >= -1) & (places <= size), places.clamp(0, size - 1)
    before, share = places.long(), places.frac()
    pixels = torch.stack([before, (before + 1).clamp_max(size - 1)], 2)
    return pixels, torch.stack([1 - share, share], 2) / points, inside


def by_definition(x, boxes, scale, height, width, points, aligned):
    results = [x[:0, :, :1, :1].expand(-1, -1, height, width)]
    for sample, *corners in boxes.tolist():
        left, top, right, bottom = (value * scale - aligned / 2 for value in corners)
        rows, down, within_rows = points_along(top, bottom, x.shape[2], height, points, aligned)
        columns, across, within_columns = points_along(left, right, x.shape[3], width, points, aligned)
        rows, down, within_rows = (t[(..., *[None] * (6 - t.dim()))] for t in (rows, down, within_rows))
        inside = within_rows & within_columns[..., None]
        values = x[int(sample)][:, rows * inside, columns * inside] * (down * across * inside).to(x.dtype)
        results.append(values.sum((2, 3, 5, 6))[None])
    return torch.cat(results)


@pytest.fixture(scope="module", autouse=True)
def operator():
    with contextlib.suppress(ImportError):
        import torchvision  # noqa: F401
    with torch.library._scoped_library("torchvision", "FRAGMENT") as library:
        if not hasattr(torch.ops.torchvision, "roi_align"):
            library.define(SCHEMA)
            library.impl("roi_align", by_definition, "CompositeImplicitAutograd")
        yield


def random_boxes(count, samples=3):
    """Some leave the image or are inverted. Their points keep clear of the edges, where the result jumps."""
    corners = torch.randint(-20, 110, [count, 4]) + torch.tensor([0.137, 0.291, 0.473, 0.719])
    corners[: count // 2] = corners[: count // 2].view(-1, 2, 2).sort(1).values.view(-1, 4)
    return torch.cat([torch.randint(samples, [count, 1]), corners], 1)


def aligning(boxes, *options):
    return lambda x: torch.ops.torchvision.roi_align(as_lazy(x, formula=True), boxes.to(x.dtype), *options)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    ("channels", "options"), [(8, (0.25, 7, 7, 2, False)), (37, (0.25, 3, 5, -1, True)), (64, (0.3, 1, 2, 3, True))]
)
def test_values_and_gradients_match_float64(channels, options, dtype):
    x, boxes = torch.randn(3, channels, 23, 19).to(dtype), random_boxes(12)
    run = routed(lambda x: torch.ops.torchvision.roi_align(as_lazy(x), boxes, *options))
    with threads(3), ext.report() as report:
        check_function(lambda x: by_definition(x, boxes, *options), x, run=run)
    assert rows_of(report, "roi_align") == RAN


@pytest.mark.parametrize("count", [0, 9])
@pytest.mark.parametrize("points", [2, 0])
def test_values_and_strides_are_stocks(points, count):
    align = aligning(random_boxes(count, samples=2), 0.25, 4, 3, points, False)

    def use(model):
        x = torch.randn(3, 16, 23, 19, requires_grad=True)
        y = model(x)
        return y, torch.autograd.grad(y, x, torch.randn(y.shape))

    with ext.report() as report, ext.verify():
        like_stock(use, Lambda(lambda _, x: align(x)))
    assert rows_of(report, "roi_align") == RAN


def test_a_nan_spreads_as_on_stock():
    x, align = torch.randn(3, 16, 23, 19), aligning(random_boxes(20), 0.25, 4, 3, 2, True)
    x[0, 3, 0, 0] = x[1, 5, 11, 9] = torch.nan
    with ext.report() as report:
        expected = align(x.double())
        assert_close(routed(align)(x), expected)
    assert expected[:, 3].isnan().any() and rows_of(report, "roi_align") == {("forward", "fused")}


@pytest.mark.parametrize("sample", [-1, 3, math.nan])
def test_a_box_of_an_absent_image_is_refused(sample):
    boxes = torch.tensor([[0, 1, 1, 9, 9.0], [sample, 1, 1, 9, 9]])
    with pytest.raises(IndexError, match=r"box 1 names image .* the batch has 3"):
        routed(aligning(boxes, 1.0, 2, 2, 2, False))(torch.randn(3, 16, 23, 19))
