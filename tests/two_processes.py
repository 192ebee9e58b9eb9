"""Fits that test_distributed.py runs on one process and on two. As a script, it saves what two make of them."""

import sys
from contextlib import nullcontext
from unittest.mock import patch

import torch
from helpers import small, trainer, wave
from torch.utils.data import DataLoader, TensorDataset

from pgf_lightning import ProgressiveNet
from pgf_lightning.callbacks import StreamCheckpoint
from pgf_lightning.datamodules import ArrayDataModule

CASES = {
    "members": {"members": 3},
    "blocks": {"members": 2, "process_noise": "auto"},
    "sampled members": {"members": 2, "subspace": "activations", "activation": "tanh"},
    "samples": {"subspace": "activations", "activation": "tanh"},
    "nothing to share": {},
    "additive": {"additive": True},
    "plain loader": {"members": 2, "covariance": "low_rank", "rank": 4},
}


def result(name, **options):
    (x, y), model = wave({"blocks": 450, "additive": 280}.get(name, 70)), small(**CASES[name])
    y[33] = 500
    if name == "blocks":
        y[340] += 0.6  # A surprise in the middle of a block.
    data = ArrayDataModule(x, y, val_fraction=0.1, test_fraction=0.1, shuffle=False)
    checkpoint = StreamCheckpoint(f"{name}-{options.get('devices')}")
    runner = trainer(max_epochs=2, callbacks=[checkpoint], enable_checkpointing=True, log_every_n_steps=20, **options)
    if name == "plain loader":
        runner.fit(model, DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), batch_size=8))
    else:
        runner.fit(model, datamodule=data)
    metrics = dict(runner.callback_metrics) | runner.test(model, data, verbose=False)[0]
    saved = ProgressiveNet.load_from_checkpoint(checkpoint.path) if runner.is_global_zero else model
    beliefs = [[one.belief.mean, one.belief.covariance] for one in (model, saved)]
    return {"beliefs": beliefs, "metrics": metrics, "outliers": model.state_dict()["counters.outliers"]}


def crash():
    runner, model = trainer(devices=2, strategy="ddp"), small(members=2)
    with patch("pgf_lightning.model.online.absorb", side_effect=MemoryError) if runner.global_rank else nullcontext():
        try:
            runner.fit(model, ArrayDataModule(*wave(10)))
        except MemoryError:
            return True


def refusal():
    runner = trainer(devices=2, strategy="ddp")
    try:
        runner.fit(small(), DataLoader(TensorDataset(*map(torch.tensor, wave(10, seed=runner.global_rank)))))
    except ValueError as error:
        return str(error)


if __name__ == "__main__":
    results = {name: result(name, devices=2, strategy="ddp") for name in CASES}
    rank = torch.distributed.get_rank()
    torch.save(results | {"refusal": refusal(), "crash": crash()}, f"{sys.argv[1]}-{rank}.pt")
    torch.distributed.barrier()
