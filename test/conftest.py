import pytest
import torch

import torch_mkldnn_ext  # noqa: F401

# transformers and lightning import torchvision if it is installed, and PyPI's fails beside a CPU-only torch unless
# these two schemas exist.
if "+cpu" in torch.__version__:
    _torchvision = torch.library.Library("torchvision", "FRAGMENT")
    for _name in ("nms", "qnms"):
        _torchvision.define(f"{_name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
