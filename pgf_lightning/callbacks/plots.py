"""Figures of a model's predictions. They never touch pyplot, so they need no display."""

from collections.abc import Callable

import torch
from matplotlib.figure import Figure
from torch import Tensor

from pgf_lightning.distributions import BernoulliPrediction, ClassPrediction, Prediction

Predict = Callable[[Tensor], Prediction]


def figures_for(predict: Predict, x: Tensor, y: Tensor, is_table: bool = False) -> dict[str, Figure]:
    """Every figure that suits held-out rows x (n, ...) and y (n, T). A table's cells make no axes."""
    prediction = predict(x)
    figures = {"calibration": calibration(prediction, y)}
    if isinstance(prediction, ClassPrediction):
        if x.shape[1:] == (2,) and y.shape[1] == 1 and not is_table:
            figures["decision_surface"] = decision_surface(predict, x, y)
    elif x.shape[1:] == (1,) and y.shape[1] == 1 and not is_table:
        figures["predictive_band"] = predictive_band(predict, x, y)
    else:
        figures["predicted_vs_observed"] = predicted_vs_observed(prediction, y)
    return figures


def predictive_band(predict: Predict, x: Tensor, y: Tensor) -> Figure:
    """The mean and its uncertainty over one input, reaching half as far again as the rows."""
    figure = _figure()
    axes = figure.subplots()
    grid = _span(x, margin=0.25, steps=300)
    prediction = predict(grid)
    mean, reach = prediction.mean.cpu(), 1.96 * prediction.epistemic_variance.sqrt().cpu()
    lower, upper = (bound.cpu() for bound in prediction.interval(0.95))
    axes.fill_between(grid, lower, upper, color="C0", alpha=0.2, linewidth=0, label="95 % of targets")
    axes.fill_between(grid, mean - reach, mean + reach, color="C0", alpha=0.4, linewidth=0, label="95 % of the mean")
    axes.plot(grid, mean, color="C0", label="mean")
    axes.scatter(x.cpu(), y.cpu(), s=5, color="black", alpha=0.6, linewidths=0, label="held-out rows")
    axes.set(xlabel="x", ylabel="y")
    axes.legend(frameon=False)
    return figure


def decision_surface(predict: Predict, x: Tensor, y: Tensor) -> Figure:
    """Over two inputs: the predicted class, and how unsure the model is of its own probabilities."""
    first, second = torch.meshgrid(_span(x[:, 0], 0.3, 80), _span(x[:, 1], 0.3, 80), indexing="xy")
    prediction = predict(torch.stack([first.flatten(), second.flatten()], dim=1))
    assert isinstance(prediction, ClassPrediction)
    doubt = prediction.epistemic_variance.reshape(first.numel(), -1).amax(1).sqrt()
    if isinstance(prediction, BernoulliPrediction):
        colours, panels = "coolwarm", [("Probability of class 1", prediction.probs, "coolwarm")]
    else:
        colours, panels = "turbo", [("Likeliest class", prediction.mode, "turbo")]
    panels.append(("Epistemic sd of the probability", doubt, "Greys"))
    figure = _figure(width=10)
    for axes, (title, values, palette) in zip(figure.subplots(1, 2), panels, strict=True):
        mesh = axes.pcolormesh(first, second, values.view_as(first).cpu(), cmap=palette, shading="gouraud")
        figure.colorbar(mesh)
        axes.scatter(*x.cpu().T, c=y.cpu().flatten(), cmap=colours, s=12, edgecolors="white", linewidths=0.4)
        axes.set(title=title, xlabel="x₁", ylabel="x₂")
    return figure


def calibration(prediction: Prediction, y: Tensor) -> Figure:
    """What the model promised against what happened. A calibrated model lies on the diagonal."""
    y, figure = prediction.align(y), _figure(width=4.5)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="grey", linestyle="--", linewidth=1)
    if isinstance(prediction, ClassPrediction):
        confidence, right = prediction.log_prob(prediction.mode).exp(), (prediction.mode == y).double()
        bins = (confidence * 10).long().clamp(max=9)
        points = [(confidence[bins == b].mean().item(), right[bins == b].mean().item()) for b in bins.unique()]
        axes.set(xlabel="Confidence", ylabel="Accuracy")
    else:
        points = []
        for level in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99):
            lower, upper = prediction.interval(level)
            points.append((level, ((lower <= y) & (y <= upper)).double().mean().item()))
        axes.set(xlabel="Interval's probability", ylabel="Share of targets inside")
    axes.plot(*zip(*points, strict=True), marker="o")
    axes.set(title="Calibration", aspect="equal")
    return figure


def predicted_vs_observed(prediction: Prediction, y: Tensor) -> Figure:
    """Each row's mean and 90 % interval against its target, for up to four targets."""
    columns = [v.reshape(len(y), -1).T.cpu() for v in (y, prediction.mean, *prediction.interval(0.9))]
    count = min(len(columns[0]), 4)
    figure = _figure(width=4.5 * count)
    for axes, observed, mean, lower, upper in zip(figure.subplots(1, count, squeeze=False)[0], *columns, strict=False):
        axes.axline((observed[0].item(),) * 2, slope=1, color="grey", linestyle="--", linewidth=1)
        axes.vlines(observed, lower, upper, alpha=0.3)
        axes.scatter(observed, mean, s=8)
        axes.set(xlabel="Observed", ylabel="Predicted, with 90 % interval")
    return figure


def _figure(width: float = 6) -> Figure:
    return Figure(figsize=(width, 4.2), layout="constrained")


def _span(values: Tensor, margin: float, steps: int) -> Tensor:
    low, high = values.min().item(), values.max().item()
    reach = margin * (high - low) or 1.0
    return torch.linspace(low - reach, high + reach, steps, dtype=torch.float64)
