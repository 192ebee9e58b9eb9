# A UCI regression set under default settings. Choose with --data.name and --data.split.
data:
  class_path: UCIDataModule
