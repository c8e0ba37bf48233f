"""A residual network in Keras 3 on its torch backend, with Keras's own optimizer and loop."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import common
import keras
import torch
from keras import layers

keras.utils.set_random_seed(0)
x = images = keras.Input((64, 64, 3))
for width in (32, 64, 128):
    x = skip = layers.Conv2D(width, 3, padding="same")(x)
    for _ in range(2):
        x = layers.Conv2D(width, 3, padding="same")(layers.ReLU()(layers.BatchNormalization()(x)))
    x = layers.MaxPooling2D()(x + skip)
model = keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
data = common.blobs(32 * common.STEPS, 3, 64, 64).movedim(1, -1).contiguous().numpy()
log = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: common.log_step(torch.tensor(logs["loss"])))
model.fit(data, torch.randint(10, [len(data)]).numpy(), batch_size=32, verbose=0, callbacks=[log])
