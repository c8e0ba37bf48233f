"""transformers' ResNet-50 under its Trainer."""

from typing import Any

import common
import transformers as hf


class Trainer(hf.Trainer):
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().training_step(*args, **kwargs)
        common.log_step(loss)
        return loss


hf.set_seed(0)
data: Any = [{"pixel_values": x, "labels": i % 10} for i, x in enumerate(common.blobs(8 * common.STEPS, 3, 224, 224))]
arguments = hf.TrainingArguments(num_train_epochs=1, learning_rate=1e-6, use_cpu=True, save_strategy="no")
model = hf.ResNetForImageClassification(hf.ResNetConfig.from_dict({"num_labels": 10}))
Trainer(model, arguments, train_dataset=data).train()
