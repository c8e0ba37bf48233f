import os

os.environ["XDG_CONFIG_HOME"] = os.devnull  # so that the prices are the built-in ones, whatever `tune` has written

import pytest
import torch
import torchvision_schemas  # noqa: F401  (transformers and lightning import torchvision if it is installed)

import torch_mkldnn_ext  # noqa: F401


@pytest.fixture(autouse=True)
def _seeded():
    torch.default_generator.manual_seed(0)  # torch.manual_seed also records a stack trace for each kind of GPU
