"""The usual trainers, and the examples."""

import re

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from helpers import BF16, F32, ROOT, TIERS, rows_of, run_python, small_network
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import torch_mkldnn_ext as ext

pytestmark = pytest.mark.filterwarnings("ignore")

# Training is slow on the portable tier, whose kernels test_tiers.py covers.
TRAINED_TIERS = [tier for tier in TIERS if tier != "portable"] or ["portable"]


def colours():
    """Noisy images whose class is their brightest channel."""
    labels = torch.arange(48) % 3
    return F.one_hot(labels)[..., None, None] + torch.randn(48, 3, 16, 16) / 2, labels


def tiny_resnet():
    return hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1], num_labels=3)
    )


def run_example(name, *args, **env):
    code = f"""
        import runpy, sys
        sys.path.append({str(ROOT / "benchmarks")!r})
        import torchvision_schemas
        runpy.run_path({str(ROOT / "examples" / name)!r}, run_name="__main__")
    """
    return run_python(code, *args, **env)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = small_network()

    def training_step(self, batch):
        return F.cross_entropy(self.network(batch[0]).float(), batch[1])

    def configure_optimizers(self):
        return ext.master_weights(torch.optim.Adam(self.parameters(), 0.01))


@pytest.mark.parametrize(("dtype", "precision"), [(F32, "32-true"), (F32, "bf16-mixed"), (BF16, "32-true")])
def test_lightning(dtype, precision, tmp_path):
    (images, labels), model = colours(), ext.to_mkldnn(Classifier(), dtype)
    trainer = lightning.Trainer(
        max_epochs=4, precision=precision, default_root_dir=tmp_path, logger=False, gradient_clip_val=1
    )
    with ext.report() as report:
        trainer.fit(model, DataLoader(TensorDataset(images, labels), 12))
    assert rows_of(report, "convolution") & {("weight gradient", "Winograd"), ("weight gradient", "direct")}
    assert torch.equal(model.network(images).argmax(1), labels)


@pytest.mark.parametrize("bf16", [False, True])
def test_transformers_trainer(bf16, tmp_path):
    (images, labels), model = colours(), ext.to_mkldnn(tiny_resnet())
    data = [{"pixel_values": x, "labels": y, "unused": 0} for x, y in zip(images, labels, strict=True)]
    arguments = hf.TrainingArguments(
        tmp_path, num_train_epochs=6, learning_rate=0.01, use_cpu=True, bf16=bf16, report_to=[]
    )
    trainer = hf.Trainer(model, arguments, train_dataset=data)
    with ext.report() as report:
        trainer.train()
    assert "weight gradient" in str(report)
    assert (trainer.predict(data).predictions.argmax(1) == labels.numpy()).mean() > 0.95


def test_finetune_example_with_frozen_batch_norm(tmp_path):
    for i, (image, label) in enumerate(zip(*colours(), strict=True)):
        folder = tmp_path / "images" / "rgb"[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.mul(200).clamp(0, 255).byte().permute(1, 2, 0).numpy()).save(folder / f"{i}.png")
    before = tiny_resnet()
    before.save_pretrained(tmp_path / "before")
    options = f"--model={tmp_path / 'before'}", f"--out={tmp_path / 'after'}", "--size=16", "--lr=0.01", "--epochs=8"
    assert "epoch 8: held-out accuracy 100.0%" in run_example(
        "finetune.py", tmp_path / "images", "--freeze-batch-norm", *options
    )
    after = hf.ResNetForImageClassification.from_pretrained(tmp_path / "after").state_dict()
    for name, tensor in before.state_dict().items():
        assert torch.equal(after[name], tensor) == ("normalization" in name), name


@pytest.mark.parametrize("tier", TRAINED_TIERS)
def test_demo_learns_digits_in_bf16_on_mkldnn_input(tier):
    output = run_example("demo.py", "--bf16", "--mkldnn-input", "--skip-stock", "--epochs=1", **TIERS[tier])
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) > 90


@pytest.mark.parametrize("tier", TRAINED_TIERS)
def test_brain_example_learns(tier):
    scores = re.findall(r"matter: ([\d.]+)", run_example("segment_brain.py", "--steps=50", **TIERS[tier]))
    assert len(scores) == 2 and min(map(float, scores)) > 0.7
