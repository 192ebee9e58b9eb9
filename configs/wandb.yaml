# An overlay that logs to Weights & Biases as well: pgf fit --config cubic --config wandb
trainer:
  logger:
    - class_path: lightning.pytorch.loggers.TensorBoardLogger
      init_args:
        save_dir: .
    - class_path: lightning.pytorch.loggers.WandbLogger
      init_args:
        save_dir: .
        project: pgf_lightning
