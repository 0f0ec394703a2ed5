"""The charts of the report, each rendered as an SVG data URI.

Each chart fits the width of a phone screen, so its text is legible in any page layout. The HTML page renders the
legends, because it can wrap text and has fonts for every writing system.
"""

import base64
import functools
import io
import warnings
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial

from sealtune.review.analysis import BLUE, GREY, ORANGE, Calibration
from sealtune.storage.trials import is_feasible
from sealtune_objectives.formatting import truncate_text
from sealtune_objectives.inference.network import Array
from sealtune_objectives.scoring.metrics import Ranking

_STYLE: Any = {
    "font.size": 10.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",
    "text.parse_math": False,  # labels contain user-provided text
    "axes.formatter.useoffset": False,
}
_FIGURE_SIZE_INCHES = (3.5, 2.7)
_UNIT_SQUARE_AXES = {
    "xticks": np.linspace(0, 1, 6),
    "yticks": np.linspace(0, 1, 6),
    "xlim": (0, 1.02),
    "ylim": (0, 1.02),
}
_TITLE_MARGIN_POINTS, _DIGIT_WIDTH_POINTS = 24, 6.7
_MAX_POINTS = 500
_MAX_CHARACTERS_PER_AXIS = 28
_MAX_TICK_LABEL_LENGTH = 12
P = ParamSpec("P")


def _render_as_svg(draw: Callable[Concatenate[Any, P], None]) -> Callable[P, str]:
    """Wrap `draw` so that it receives a new Axes as its first argument and returns the figure as an SVG data URI."""

    @functools.wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> str:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser renders text with its own fonts
            figure = Figure(_FIGURE_SIZE_INCHES)
            figure.subplots_adjust(left=0.22, right=0.93, top=0.96, bottom=0.19)
            axis = figure.subplots()
            axis.locator_params(nbins=5, steps=[1, 2, 5, 10])
            draw(axis, *args, **kwargs)
            _widen_left_margin(axis)
            svg = io.BytesIO()
            figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format")))
        return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

    return render


def _widen_left_margin(axis: Any) -> None:
    """Make room for long tick labels and the axis title. A layout engine would double the time of each chart."""
    labels = axis.yaxis.get_major_formatter().format_ticks(axis.get_yticks())
    margin_points = _TITLE_MARGIN_POINTS + _DIGIT_WIDTH_POINTS * max(map(len, labels))
    axis.figure.subplots_adjust(left=max(axis.figure.subplotpars.left, margin_points / 72 / _FIGURE_SIZE_INCHES[0]))


def get_class_colors(count: int) -> list[str]:
    if count == 1:
        return [BLUE]
    if count <= 10:
        colors = matplotlib.colormaps["tab10"](range(count))
    else:
        colors = matplotlib.colormaps["turbo"](np.linspace(0, 1, count))
    return [matplotlib.colors.to_hex(color) for color in colors]


@_render_as_svg
def plot_history(axis: Any, trials: list[FrozenTrial], selected: FrozenTrial, f1_name: str) -> None:
    complete = {trial.number: trial.value for trial in trials if trial.value is not None and is_feasible(trial)}
    incomplete = [trial.number for trial in trials if trial.number not in complete]
    axis.plot(complete.keys(), complete.values(), ".", color=BLUE)
    axis.step(complete.keys(), np.maximum.accumulate([*complete.values()]), where="post", color=BLUE, linewidth=1)
    axis.plot(incomplete, [0.03] * len(incomplete), "|", color=GREY, transform=axis.get_xaxis_transform())
    _draw_star(axis, selected.number, selected.value)
    _set_integer_ticks(axis)
    axis.margins(y=0.2)
    axis.set(xlabel="trial", ylabel=f"validation {f1_name}")


@_render_as_svg
def plot_effect(
    axis: Any, name: str, scored: list[tuple[FrozenTrial, float]], selected: FrozenTrial, score_name: str
) -> None:
    distribution = selected.distributions[name]
    scored = [(trial, score) for trial, score in scored if name in trial.params]
    points = {trial.number: (distribution.to_internal_repr(trial.params[name]), score) for trial, score in scored}
    axis.plot(*zip(*points.values(), strict=True), ".", color=BLUE, alpha=0.6)
    _draw_star(axis, *points[selected.number])
    axis.figure.subplots_adjust(bottom=0.11)  # the HTML caption names the hyperparameter
    _set_distribution_ticks(axis, distribution)
    axis.set(ylabel=score_name)


@_render_as_svg
def plot_losses(axis: Any, training: Array, validation: Array, best_epoch: float | None) -> None:
    axis.plot(training, color=GREY)
    axis.plot(validation, color=BLUE)
    axis.fill_between(range(len(training)), training, validation, color=BLUE, alpha=0.1)
    if best_epoch is not None:
        axis.axvline(best_epoch, color=ORANGE, linestyle="--")
    _set_integer_ticks(axis)
    axis.set(xlabel="epoch", ylabel="loss, mean of folds")


@_render_as_svg
def plot_precision_recall(axis: Any, rankings: list[Ranking], selected: tuple[float, float] | None) -> None:
    """Plot precision-recall curves, and mark the operating point `selected`, given as `(recall, precision)`."""
    for ranking, color in zip(rankings, get_class_colors(len(rankings)), strict=True):
        steps = np.searchsorted(ranking.recall, np.linspace(0, 1, _MAX_POINTS))
        indices = np.unique(steps.clip(max=len(ranking.recall) - 1))
        axis.plot(ranking.recall[indices], ranking.precision[indices], color=color)
    if selected:
        _draw_star(axis, *selected)
    axis.set(**_UNIT_SQUARE_AXES, xlabel="recall", ylabel="precision")


@_render_as_svg
def plot_calibration(axis: Any, curve: Calibration) -> None:
    axis.plot([0, 1], [0, 1], color=GREY, linestyle="--")
    axis.plot(curve.predicted, curve.observed, color=BLUE, marker="o")
    axis.set(**_UNIT_SQUARE_AXES, xlabel="predicted probability", ylabel="observed frequency")


def _set_distribution_ticks(axis: Any, distribution: BaseDistribution) -> None:
    if isinstance(distribution, CategoricalDistribution):
        labels = [_truncate_label(str(choice)) for choice in distribution.choices]
        axis.set_xticks(range(len(labels)), labels)
        axis.set_xlim(-0.5, len(labels) - 0.5)
        if len(labels) * max(map(len, labels)) > _MAX_CHARACTERS_PER_AXIS:
            axis.tick_params(axis="x", labelrotation=90)
            axis.figure.subplots_adjust(bottom=0.42)
        return
    low, high = axis.dataLim.intervalx
    if getattr(distribution, "log", False) and high >= 10 * low:
        axis.set_xscale("log")
        axis.xaxis.set_major_locator(LogLocator(subs=(1,) if high >= 100 * low else (1, 3), numticks=5))
        axis.minorticks_off()
    elif isinstance(distribution, IntDistribution):
        _set_integer_ticks(axis)
    else:
        axis.locator_params(axis="x", nbins=4)
    axis.xaxis.set_major_formatter("{x:.0e}" if axis.get_xscale() == "log" and low < 1e-3 else "{x:g}")


def _set_integer_ticks(axis: Any) -> None:
    axis.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def _truncate_label(text: str) -> str:
    return truncate_text(text if text.isprintable() else ascii(text), _MAX_TICK_LABEL_LENGTH)


def _draw_star(axis: Any, x: float, y: float | None) -> None:
    axis.plot([x], [y], "*", color=ORANGE, markersize=13)
