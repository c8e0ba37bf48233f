"""YOLO11n from scratch, on coloured boxes. Its trainer builds the model anew."""

from pathlib import Path

import common
import torch
import torchvision
import ultralytics.data.utils
from PIL import Image, ImageDraw
from ultralytics.utils.nms import TorchNMS

# The first would download a font, and the second needs torchvision's compiled operators.
vars(ultralytics.data.utils)["check_font"] = lambda font: None
torchvision.ops.nms = TorchNMS.nms

torch.manual_seed(0)
for split, count in {"train": 8 * common.STEPS, "val": 2}.items():
    for kind in ("images", "labels"):
        Path(kind, split).mkdir(parents=True)
    for i, background in enumerate(common.blobs(count, 3, 320, 320)):
        image = Image.fromarray(background.sigmoid().mul(255).byte().permute(1, 2, 0).numpy())
        x, y = (torch.rand(2) * 0.6 + 0.2).tolist()
        ImageDraw.Draw(image).rectangle([320 * v + d for d in (-48, 48) for v in (x, y)], ("red", "blue")[i % 2])
        image.save(f"images/{split}/{i}.png")
        Path(f"labels/{split}/{i}.txt").write_text(f"{i % 2} {x} {y} 0.3 0.3")
Path("boxes.yaml").write_text(f"path: {Path.cwd()}\ntrain: images/train\nval: images/val\nnames: [red, blue]")

model = ultralytics.YOLO("yolo11n.yaml")
model.add_callback("on_train_batch_end", lambda trainer: common.log_step(trainer.loss))
options = {"epochs": 1, "imgsz": 320, "batch": 8, "nbs": 8, "device": "cpu", "plots": False, "amp": False}
model.train(data="boxes.yaml", project=Path.cwd() / "runs", **options)
