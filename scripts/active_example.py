"""Let the model choose which 50 of 300 rows to have labelled, and chart its accuracy in TensorBoard."""

from lightning import Trainer

from pgf_lightning import ProgressiveNet
from pgf_lightning.datamodules import ActiveDataModule, MoonsDataModule

pool, _, test = MoonsDataModule(num_train=300, num_test=1000).splits


def oracle(indices: list[int]) -> list[float]:
    """A person or an experiment would answer here."""
    return pool.y[indices, 0].tolist()


model = ProgressiveNet(hidden=[10, 10], likelihood="bernoulli", subspace="outputs")
data = ActiveDataModule(pool.x, oracle, validation=test, budget=50)
trainer = Trainer(max_epochs=1, devices=1, val_check_interval=5)
trainer.fit(model, datamodule=data)
print(f"Accuracy after {len(data.asked)} labels: {trainer.callback_metrics['val/accuracy']:.1%}")
