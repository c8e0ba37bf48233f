"""Real images for the benchmarks that run pretrained networks."""

import torch
from sklearn.datasets import load_sample_images


def random_crops(count: int, side: int) -> torch.Tensor:
    """Returns a batch of random squares from scikit-learn's two photos, normalized as for ImageNet."""
    photos = [torch.tensor(photo).permute(2, 0, 1) for photo in load_sample_images().images]
    crops = []
    for i in range(count):
        photo = photos[i % len(photos)]
        top, left = (int(torch.randint(length - side, ())) for length in photo.shape[1:])
        crops.append(photo[:, top : top + side, left : left + side])
    return (torch.stack(crops) / 255 - 0.45) / 0.23
