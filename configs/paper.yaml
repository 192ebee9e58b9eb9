# An overlay with the paper's exact settings. It is slow: a third of a second or more for each row.
#   pgf fit --config cubic --config paper --model.noise_variance 9
#   pgf fit --config uci --config paper --data.name yacht --data.test_fraction 0.2
model:
  subspace: weights
  num_samples: 25000
  sampler: lcd
  activation: relu
  prior: unit
  standardize: range
  memory: 0
