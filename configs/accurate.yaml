# An overlay for data that fits in memory: pgf fit --config uci --config accurate
model:
  subspace: outputs
  additive: true
trainer:
  max_epochs: 20
  callbacks+:
    - class_path: pgf_lightning.callbacks.ReplayBudget
      init_args:
        seconds: 600
