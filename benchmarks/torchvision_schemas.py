"""Importing this lets PyPI's torchvision be imported beside a CPU-only torch, where its own operators do not load."""

import torch

if "+cpu" in torch.__version__ and not hasattr(torch.ops.torchvision, "nms"):
    for operator in ("nms", "qnms"):
        torch.library.define(f"torchvision::{operator}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
