"""The model without Lightning: raw rows in, and predictions in the data's units out.

A row goes from `driver` through `Learner` to `warmup`, `online` or `replay`, and from there to the filter.
"""
