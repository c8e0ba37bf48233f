import pytest
import torch
import torchvision_schemas  # noqa: F401  (transformers and lightning import torchvision if it is installed)

import torch_mkldnn_ext  # noqa: F401


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
