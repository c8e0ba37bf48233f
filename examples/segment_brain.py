"""Train a 3-D U-Net with bf16 weights on MKLDNN patches, to tell grey from white matter in a brain template.

The image and its tissue maps are the MNI ICBM152 2009a template (Fonov et al., McConnell Brain Imaging Centre), which
ships with nilearn. The front of the head is held out, and not one side, because the template is symmetric.
"""

import argparse

import torch
import torch.nn.functional as F
from nilearn import datasets
from torch import Tensor, nn
from tqdm import trange

import torch_mkldnn_ext

PATCH, BATCH = 16, 32  # many small patches keep the batch norms' statistics steady
FRONT = slice(152, 216)  # along the back-to-front axis


def stage(inputs: int, outputs: int) -> nn.Module:
    first = nn.Conv3d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm3d(outputs), nn.LeakyReLU()
    return nn.Sequential(
        *first, nn.Conv3d(outputs, outputs, 3, padding=1, bias=False), nn.BatchNorm3d(outputs), nn.LeakyReLU()
    )


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine, self.middle, self.coarse = stage(1, 16), stage(16, 32), stage(32, 64)
        self.to_middle, self.to_fine = nn.ConvTranspose3d(64, 32, 2, 2), nn.ConvTranspose3d(32, 16, 2, 2)
        self.merge_middle, self.merge_fine, self.classify = stage(64, 32), stage(32, 16), nn.Conv3d(16, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(x)
        middle = self.middle(F.max_pool3d(fine, 2))
        middle = self.merge_middle(torch.cat([middle, self.to_middle(self.coarse(F.max_pool3d(middle, 2)))], 1))
        scores: Tensor = self.classify(self.merge_fine(torch.cat([fine, self.to_fine(middle)], 1)))
        return scores


def load_brain() -> tuple[Tensor, Tensor]:
    """The T1 image, and each voxel's likeliest class: 0 for neither, 1 for grey and 2 for white matter."""
    loaders = datasets.load_mni152_template, datasets.load_mni152_gm_template, datasets.load_mni152_wm_template
    image, grey, white = (torch.tensor(load(resolution=1).get_fdata()).float()[18:178, :, :160] for load in loaders)
    return image / image.max(), torch.stack([1 - grey - white, grey, white]).argmax(0)


def random_patch(size: torch.Size) -> tuple[slice, ...]:
    starts = [int(torch.randint(limit - PATCH + 1, ())) for limit in (size[0], FRONT.start, size[2])]
    return tuple(slice(start, start + PATCH) for start in starts)


def random_batch(image: Tensor, tissue: Tensor) -> tuple[Tensor, Tensor]:
    patches = [random_patch(image.shape) for _ in range(BATCH)]
    x = torch.stack([image[patch] for patch in patches]).unsqueeze(1).to_mkldnn()
    return x, torch.stack([tissue[patch] for patch in patches])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--precision", choices=["ieee", "tf32", "bf16"], help="keep f32 weights, at this fp32_precision"
    )
    args = parser.parse_args()
    torch.backends.fp32_precision = args.precision or "ieee"  # type: ignore[attr-defined]
    torch.manual_seed(args.seed)
    image, tissue = load_brain()
    model = torch_mkldnn_ext.to_mkldnn(UNet(), torch.float32 if args.precision else torch.bfloat16)
    optimizer = torch_mkldnn_ext.master_weights(torch.optim.AdamW(model.parameters(), 5e-3, fused=True))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    for _ in (progress := trange(args.steps, unit="step")):
        x, labels = random_batch(image, tissue)
        loss = F.cross_entropy(model(x).float(), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}")

    with torch.no_grad():
        found, truth = model.eval()(image[None, None, :, FRONT].to_mkldnn()).argmax(1)[0], tissue[:, FRONT]
    for label, name in ((1, "grey"), (2, "white")):
        dice = 2 * ((found == label) & (truth == label)).sum() / ((found == label).sum() + (truth == label).sum())
        print(f"Held-out Dice, {name} matter: {dice:.3f}")


if __name__ == "__main__":
    main()
