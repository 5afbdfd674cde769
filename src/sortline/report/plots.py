"""SVG plots. The class legend is in the HTML, because a browser has fonts for names in any script."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby, pairwise
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from sortline.visualization import get_class_color

PLOT_RC_PARAMS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "sortline",
    "axes.spines.top": False,
    "axes.spines.right": False,
}
MAX_SCATTER_POINTS = 1500


@contextmanager
def _open_svg_axes(svg: io.StringIO, x_label: str, y_label: str) -> Iterator[Any]:
    with matplotlib.rc_context(PLOT_RC_PARAMS):
        fig = Figure((5, 3.3), layout="constrained")
        axes = fig.subplots()
        axes.set(xlabel=x_label, ylabel=y_label)
        yield axes
        fig.savefig(svg, format="svg", metadata={"Date": None})


def _get_normalized_color(class_id: int) -> np.ndarray:
    return np.array(get_class_color(class_id)) / 255


def plot_anchors(box_sizes: np.ndarray, class_id: np.ndarray, anchors: Sequence[Sequence[float]]) -> str:
    """Plot `box_sizes`, of shape (N, 2), and `anchors`, both as width and height in model input pixels."""
    sample = slice(None, None, len(box_sizes) // MAX_SCATTER_POINTS + 1)
    svg = io.StringIO()
    with _open_svg_axes(svg, "width at the model's input, px", "height, px") as axes:
        axes.scatter(
            *box_sizes[sample].T,
            s=7,
            c=[_get_normalized_color(class_index) for class_index in class_id[sample]],
            alpha=0.5,
            linewidths=0,
        )
        axes.scatter(*np.transpose(anchors), marker="x", color="black", label="anchors")
        axes.set(xlim=0, ylim=0)
        axes.legend(frameon=False)
    return svg.getvalue()


def plot_training_curves(
    curve: Sequence[Mapping[str, float]], labels_by_key: Mapping[str, str], y_label: str
) -> str:
    svg = io.StringIO()
    with _open_svg_axes(svg, "training step", y_label) as axes:
        for key, label in labels_by_key.items():
            axes.plot(
                [point["step"] for point in curve], [point[key] for point in curve], "o-", ms=3, label=label
            )
        axes.set(xlim=0, ylim=0)
        axes.legend(frameon=False)
    return svg.getvalue()


def plot_precision_recall(points: Sequence[Mapping[str, Any]], classes: Sequence[str]) -> str:
    svg = io.StringIO()
    with _open_svg_axes(
        svg, "share of objects found (recall)", "share of detections right (precision)"
    ) as axes:
        for name, group in groupby(points, key=lambda point: point["class"]):
            recall, precision = zip(*((point["recall"], point["precision"]) for point in group), strict=True)
            axes.plot(recall, precision, color=_get_normalized_color(classes.index(name)))
        axes.set(xlim=(0, 1.01), ylim=(0, 1.02))
    return svg.getvalue()


def plot_angle_histogram(edges: Sequence[int], counts: Sequence[int]) -> str:
    svg = io.StringIO()
    with _open_svg_axes(svg, "degrees between the two labellers", "objects") as axes:
        axes.bar([f"{low}–{high}" for low, high in pairwise(edges)], counts)
        axes.tick_params(axis="x", labelsize=8)
    return svg.getvalue()


def plot_learning_curve(rows: Sequence[Mapping[str, Any]]) -> str:
    """Plot test mAP50 against the number of labeled images. Each row's name ends in that number."""
    svg = io.StringIO()
    with _open_svg_axes(svg, "labelled training photos", "test mAP50, with 95% interval") as axes:
        for name, group in groupby(rows, key=lambda row: row["name"].rpartition(", ")[0]):
            points = sorted(group, key=lambda row: row["photos"])
            counts = [row["photos"] for row in points]
            scores = [row["map50"] for row in points]
            axes.plot(counts, scores, "o-", label=name.replace("$", r"\$"))
            axes.fill_between(
                counts,
                *np.transpose([row["map50_interval"] or [row["map50"]] * 2 for row in points]),
                alpha=0.2,
            )
        axes.set_xscale("log")
        axes.set_xticks(counts, map(str, counts))
        axes.minorticks_off()
        axes.legend(frameon=False)
    return svg.getvalue()


def plot_model_comparison(rows: Sequence[Mapping[str, Any]]) -> str:
    """Plot each model's mAP with its confidence interval, and its parameter count, GFLOPs and latency."""
    costs = {
        "parameters": ("million parameters", 1e-6),
        "gflops": ("GFLOPs", 1),
        "latency_ms": ("ms a photo", 1),
    }
    names = [row["name"] for row in rows]
    svg = io.StringIO()
    with matplotlib.rc_context(PLOT_RC_PARAMS | {"text.parse_math": False}):
        fig = Figure((12, 1.2 + 0.35 * len(rows)), layout="constrained")
        panels = fig.subplots(1, 5, sharey=True, width_ratios=[2, 2, 1, 1, 1])
        for axes, (key, label) in zip(
            panels, {"map50": "test mAP50", "map50_95": "test mAP50-95"}.items(), strict=False
        ):
            for y, row in enumerate(rows):
                color = "tab:gray" if row["against_best"] == "behind" else "tab:blue"
                axes.plot(row[f"{key}_interval"] or [row[key]] * 2, [y, y], color=color)
                axes.plot(row[key], y, "o", color=color)
            axes.set_xlabel(label)
        for axes, (key, (label, scale)) in zip(panels[2:], costs.items(), strict=True):
            axes.barh(range(len(rows)), [row[key] * scale for row in rows], 0.6, color="tab:gray")
            axes.set_xlabel(label)
        panels[0].set_yticks(range(len(rows)), names)
        panels[0].invert_yaxis()
        fig.suptitle(
            "Lines are 95% intervals. Grey rows are significantly below the best mAP50-95.", fontsize=10
        )
        fig.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()
