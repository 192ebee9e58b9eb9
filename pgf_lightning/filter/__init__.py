"""The Progressive Gaussian Filter in plain torch. It knows nothing of Lightning, files or plots.

The belief over all D weights is one Gaussian N(m, C). A row's likelihood depends on the weights only
through k linear combinations of them, so one update has three parts:

    project    the belief onto those combinations, in coordinates u ~ N(0, I)    (subspaces.py)
    progress   u from its prior to its posterior, in tempered steps              (progression.py)
    lift       the result back to all weights, by conditioning                   (covariances/)

`update.py` joins them. Conventions:

- M independent filters, the members, run as one batch. They are the first axis of every tensor in a
  state, and the items of every plain tuple. Usually M is 1.
- m, C and all k×k algebra are float64. Work on N samples at once is float32, unless k is tiny.
- Sample sets are (k, N/2): one column for each pair ±e.
- Every function is pure and no tensor in a state is ever written to, so states can share their parts.
"""
