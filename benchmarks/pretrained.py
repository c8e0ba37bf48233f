"""Fine-tuning steps of pretrained networks on photos, against tuned stock and against random weights on noise.

It needs timm and scikit-learn, and downloads the weights from Hugging Face.
"""

import argparse
import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from networks import IMAGES, library
from sample_photos import random_crops
from timing import fastest
from torch import Tensor, nn

import torch_mkldnn_ext
from torch_mkldnn_ext._diagnostics.check import environment
from torch_mkldnn_ext._diagnostics.memory import keep_pages

CLASSES = 10


class LowRank(nn.Module):
    """A frozen convolution with a trained update of rank 8 (LoRA)."""

    def __init__(self, frozen: nn.Conv2d) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Conv2d(frozen.in_channels, 8, 3, frozen.stride[0], 1, bias=False)
        self.up = nn.Conv2d(8, frozen.out_channels, 1, bias=False)
        nn.init.normal_(self.up.weight, std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.frozen(x) + self.up(self.down(x))
        return y


def freeze_backbone(model: nn.Module, images: Tensor) -> None:
    model.eval().requires_grad_(False).get_submodule("fc").requires_grad_()


def add_low_rank_updates(model: nn.Module, images: Tensor) -> None:
    freeze_backbone(model, images)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Conv2d) and module.kernel_size == (3, 3):
            model.set_submodule(name, LowRank(module))


def letterbox(model: nn.Module, images: Tensor) -> None:
    bar = images.shape[2] * 7 // 32  # A 16:9 frame leaves this much above and below.
    images[:, :, :bar] = images[:, :, -bar:] = 0.5


# Each job has a network's name, and a function that changes the network or its images in place.
JOBS: dict[str, tuple[str, Callable[[nn.Module, Tensor], object]]] = {
    "resnet18": ("resnet18", lambda model, images: None),
    "resnet50": ("resnet50", lambda model, images: None),
    "frozen_norms": ("resnet18", lambda model, images: model.eval()),
    "frozen_backbone": ("resnet50", freeze_backbone),
    "lora": ("resnet18", add_low_rank_updates),
    "letterbox": ("resnet18", letterbox),
}


def prepared(job: str, trained: bool) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    name, change = JOBS[job]
    create = library("timm").create_model
    model = create(f"{name}.a1_in1k", pretrained=trained, num_classes=CLASSES, zero_init_last=False)
    images = random_crops(IMAGES[0], IMAGES[2]) if trained else torch.randn(IMAGES)
    change(model, images)
    return model, images


def step_of(model: nn.Module, images: Tensor, bf16: bool) -> Callable[[], None]:
    labels = torch.arange(len(images)) % CLASSES
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-5, 0.9, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=bf16):
            loss = F.cross_entropy(model(images), labels)
        torch.autograd.backward(loss)
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--bf16", action="store_true", help="run under CPU autocast")
    args = parser.parse_args()
    keep_pages()
    print("{cpu}, {tier}, {threads} threads\n".format(**environment()))
    print("| Job | ms | Against tuned | Time over that of random weights |\n|---|--:|--:|--:|")
    for job in args.jobs:
        (model, images), (untrained, noise) = prepared(job, True), prepared(job, False)
        stock_model = copy.deepcopy(model)
        for parameter in stock_model.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        stock, ours, ours_untrained = fastest(
            step_of(stock_model, images.contiguous(memory_format=torch.channels_last), args.bf16),
            step_of(torch_mkldnn_ext.to_mkldnn(model), images, args.bf16),
            step_of(torch_mkldnn_ext.to_mkldnn(untrained), noise, args.bf16),
        )
        print(f"| {job} | {ours * 1e3:.0f} | {stock / ours:.2f}x | {ours / ours_untrained:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
