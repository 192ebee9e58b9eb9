# y = x³ plus noise of sd 3, which the model learns.
model:
  hidden: [100]
data:
  class_path: CubicDataModule
trainer:
  val_check_interval: 0.125
