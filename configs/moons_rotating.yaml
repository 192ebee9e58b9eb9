# The moons turn by 20° ten times, with 100 rows after each turn. val/accuracy follows the current angle.
model:
  hidden: [10, 10]
  likelihood: bernoulli
  prior: unit
  process_noise: 0.001
data:
  class_path: MoonsDataModule
  init_args:
    rotations: 10
    num_test: 500
trainer:
  val_check_interval: 50
