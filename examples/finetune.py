"""Fine-tune a pretrained ResNet-50 on a folder of your images, which has one subfolder for each class."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, random_split
from tqdm import tqdm
from transformers import AutoModelForImageClassification

import torch_mkldnn_ext

MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])  # ImageNet's


class ImageFolder(Dataset[tuple[Tensor, int]]):
    def __init__(self, folder: Path, size: int) -> None:
        self.size = size
        self.files = sorted(p for p in folder.glob("*/*") if p.suffix.lower() in Image.registered_extensions())
        self.classes = sorted({path.parent.name for path in self.files})

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        with Image.open(self.files[index]) as image:
            square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (self.size, self.size))
        pixels = torch.frombuffer(bytearray(square.tobytes()), dtype=torch.uint8).view(self.size, self.size, 3)
        return ((pixels / 255 - MEAN) / DEVIATION).permute(2, 0, 1), self.classes.index(self.files[index].parent.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="microsoft/resnet-50", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--freeze-batch-norm", action="store_true", help="keep its pretrained statistics and weights")
    parser.add_argument("--bf16", action="store_true", help="bf16 weights with f32 masters")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--out", type=Path, help="a folder for the tuned model, which loads without this package")
    args = parser.parse_args()

    torch.manual_seed(0)
    data = ImageFolder(args.folder, args.size)
    if len(data.classes) < 2 or len(data) < 5:
        parser.error(f"{args.folder} needs 5 images in 2 subfolders or more; found {len(data)} in {len(data.classes)}")
    training, held_out = random_split(data, [0.8, 0.2])
    model = AutoModelForImageClassification.from_pretrained(
        args.model, id2label=dict(enumerate(data.classes)), ignore_mismatched_sizes=True
    )
    torch_mkldnn_ext.to_mkldnn(model, torch.bfloat16 if args.bf16 else torch.float32)
    frozen = nn.ModuleList(m for m in model.modules() if args.freeze_batch_norm and isinstance(m, nn.BatchNorm2d))
    frozen.requires_grad_(False)
    optimizer = torch_mkldnn_ext.master_weights(torch.optim.AdamW(model.parameters(), args.lr, fused=True))

    for epoch in range(1, args.epochs + 1):
        model.train()
        frozen.eval()
        for images, labels in tqdm(DataLoader(training, args.batch, shuffle=True), desc=f"epoch {epoch}"):
            optimizer.zero_grad()
            F.cross_entropy(model(images).logits.float(), labels).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            right = sum(int(model(x).logits.argmax(1).eq(y).sum()) for x, y in DataLoader(held_out, args.batch))
        print(f"epoch {epoch}: held-out accuracy {right / len(held_out):.1%}")
    if args.out:
        torch_mkldnn_ext.to_dense(model).save_pretrained(args.out)


if __name__ == "__main__":
    main()
