# Your own table: pgf fit --config table --data.path houses.csv --data.target price
model:
  subspace: outputs
  additive: true
data:
  class_path: TableDataModule
trainer:
  max_epochs: 20
  callbacks:
    - class_path: pgf_lightning.callbacks.ReplayBudget
