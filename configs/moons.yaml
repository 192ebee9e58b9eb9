# Two interleaved half circles, with the paper's network and prior.
model:
  hidden: [10, 10]
  likelihood: bernoulli
  prior: unit
data:
  class_path: MoonsDataModule
trainer:
  val_check_interval: 0.1
