"""Fit a Bayesian neural network to a noisy cubic in one pass, and ask it how sure it is."""

from lightning import Trainer

from pgf_lightning import ProgressiveNet
from pgf_lightning.datamodules import CubicDataModule

model, data = ProgressiveNet(hidden=[100]), CubicDataModule()
trainer = Trainer(max_epochs=1, devices=1)
trainer.fit(model, datamodule=data)
trainer.test(model, datamodule=data)

inputs = [0.0, 3.0, 8.0]  # The last lies far outside the data.
prediction = model.predict(inputs)
for x, mean, lower, upper in zip(inputs, prediction.mean, *prediction.interval(0.9), strict=True):
    print(f"x = {x}: {mean:.1f}, and with probability 0.9 between {lower:.1f} and {upper:.1f}")
