# The model asks for 50 of 300 moons' labels. val/accuracy is charted against the number of labels.
# Compare with --data.method random.
model:
  hidden: [10, 10]
  likelihood: bernoulli
  subspace: outputs
data:
  class_path: SimulatedActiveDataModule
  init_args:
    source:
      class_path: MoonsDataModule
      init_args:
        num_train: 300
        num_test: 1000
trainer:
  val_check_interval: 5
  log_every_n_steps: 5
