"""Plot an explained score: the user (the ego) in the center, and the followees with the largest effect on a ring."""

from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from influence.errors import OptionError
from influence.inference.explanation import Explanation
from influence.io.atomic import write_file_atomically
from influence.reporting.descriptions import format_percent, format_percentage_points
from influence.reporting.drawing import (
    FAINT_COLOR,
    METADATA_BY_FORMAT,
    MUTED_COLOR,
    PALETTE,
    TEXT_COLOR,
    create_figure,
    format_label,
    render_figure,
)

MAX_LABELED_FOLLOWEES = 12
MAX_Y = 1.42  # the top of the axes, in radii of the ring
INCHES_PER_UNIT = 1.5
DECREASE_COLOR = PALETTE[0]
INCREASE_COLOR = PALETTE[1]
LABEL_BOX_STYLE = {"boxstyle": "round,pad=0.2", "facecolor": "white", "edgecolor": "none", "alpha": 0.85}


def get_image_format(path: str | Path) -> str:
    """Return png, svg or pdf according to the suffix of `path`, or raise `OptionError`."""
    image_format = Path(path).suffix.lower()[1:]
    if image_format not in METADATA_BY_FORMAT:
        raise OptionError(f"{path} does not name a picture format: end it in .png, .svg or .pdf")
    return image_format


def save_ego_plot(explanation: Explanation, path: str | Path) -> None:
    """Write the plot atomically, in the format that the suffix of `path` names."""
    image = plot_ego_network(explanation, get_image_format(path))
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(image)


def plot_ego_network(explanation: Explanation, image_format: str, show_title: bool = True) -> bytes:
    """Return the plot as a png, svg or pdf file."""
    return render_figure(draw_ego_network(explanation, show_title), image_format)


def draw_ego_network(explanation: Explanation, show_title: bool = True) -> Figure:
    """Return the plot. A followee's effect is the change in probability that their adoption makes."""
    ego = explanation.user
    names = explanation.nodes
    effects = dict(explanation.followees.select("followee", "change").iter_rows())
    ring = list(effects)[:MAX_LABELED_FOLLOWEES]
    graph = nx.Graph((names[source], names[target]) for source, target in explanation.edges)
    graph.add_nodes_from([*names, ego])
    graph.add_edges_from((followee, ego) for followee in ring)  # The sampled network may lack some of them.
    coordinates = _compute_layout(graph, ego, ring)
    adopters = {name for name, is_active in zip(names, explanation.active, strict=True) if is_active}
    max_effect = max(map(abs, effects.values()), default=0) or 1

    # Few followees leave the bottom of the ring empty. A node on the ring needs room for its label.
    min_y = min(-0.35, *(y - (0.38 if name in ring else 0.1) for name, (_, y) in coordinates.items()))

    with create_figure(5.4, (1.1 if show_title else 0.6) + INCHES_PER_UNIT * (MAX_Y - min_y)) as figure:
        axes = figure.subplots()
        axes.set(xlim=(-1.75, 1.75), ylim=(min_y, MAX_Y), aspect="equal")
        axes.set_axis_off()
        segments = [(coordinates[source], coordinates[target]) for source, target in graph.edges]
        axes.add_collection(LineCollection(segments, colors=FAINT_COLOR, linewidths=0.5, alpha=0.7, zorder=1))
        for name in graph:
            if name in effects:
                _draw_followee(axes, coordinates[name], name if name in ring else None, effects[name], max_effect)
            elif name != ego:
                color = MUTED_COLOR if name in adopters else FAINT_COLOR
                axes.scatter(*coordinates[name], 30, color, edgecolors="white", zorder=2)
        axes.scatter(0, 0, 420, TEXT_COLOR, edgecolors="white", linewidths=1.5, zorder=5)
        axes.text(0, -0.15, format_label(ego, 16), ha="center", va="top", weight="bold", bbox=LABEL_BOX_STYLE, zorder=6)
        if show_title:
            query = f"User {format_label(ego, 20)}, item {format_label(explanation.item, 20)}"
            score = "already adopted" if explanation.status == "adopted" else format_percent(explanation.probability)
            figure.suptitle(f"{query}\n{score}, as of {explanation.time}")
        _draw_legend(figure, len(effects), explanation.status)
        return figure


def _compute_layout(graph: Any, ego: str, ring: list[str]) -> dict[str, np.ndarray]:
    """Return each node's (x, y). `ring` runs clockwise from the top of the unit circle; other nodes lie inside it."""
    angles = np.linspace(0, 2 * np.pi, len(ring), endpoint=False)
    fixed = {ego: np.zeros(2)} | dict(zip(ring, np.column_stack([np.sin(angles), np.cos(angles)]), strict=True))
    inner_nodes = [name for name in graph if name not in fixed]
    initial = dict(zip(inner_nodes, np.random.default_rng(0).uniform(-1, 1, (len(inner_nodes), 2)), strict=True))
    spring_layout = nx.spring_layout(graph, k=0.5, pos=initial | fixed, fixed=list(fixed), seed=0)
    # Keep each inner node's direction and radial order, and give each an annulus of equal area.
    inner_nodes.sort(key=lambda name: np.hypot(*spring_layout[name]))
    radii = np.sqrt(np.linspace(0.33**2, 0.85**2, len(inner_nodes)))
    return fixed | {
        name: spring_layout[name] * radius / (np.hypot(*spring_layout[name]) or 1)
        for name, radius in zip(inner_nodes, radii, strict=True)
    }


def _draw_followee(axes: Any, point: np.ndarray, name: str | None, effect: float, max_effect: float) -> None:
    """Draw a node whose area and saturation grow with |effect|. With a `name`, also draw its edge and its label."""
    strength = abs(effect) / max_effect
    outline_color = (MUTED_COLOR, INCREASE_COLOR, DECREASE_COLOR)[int(np.sign(effect))]
    fill_color = 1 - (1 - np.array(to_rgb(outline_color))) * (0.3 + 0.7 * strength)
    area = 30 + 100 * strength if name is None else 50 + 550 * strength
    axes.scatter(*point, area, color=fill_color, edgecolors=outline_color, linewidths=0.8, zorder=4)
    if name is None:
        return
    axes.plot([0, point[0]], [0, point[1]], color=fill_color, linewidth=0.8 + 3.2 * strength, zorder=3)
    x_sign, y_sign = np.sign(np.round(point, 1)).astype(int)  # The label points away from the center.
    axes.annotate(
        f"{format_label(name, 12)}\n{format_percentage_points(effect)}",
        point,
        point * (np.sqrt(area) / 2 + 4),
        textcoords="offset points",
        ha=("center", "left", "right")[x_sign],
        va="center" if x_sign and abs(point[1]) < 0.8 else ("center", "bottom", "top")[y_sign],
    )


def _draw_legend(figure: Any, followee_count: int, status: str) -> None:
    labels = {MUTED_COLOR: "other adopter", FAINT_COLOR: "has not adopted"}
    if followee_count:
        labels = {INCREASE_COLOR: "followee who raises the score", DECREASE_COLOR: "followee who lowers it"} | labels
        title = "Percentage points that each adoption adds"
        if followee_count > MAX_LABELED_FOLLOWEES:
            title += f": the top {MAX_LABELED_FOLLOWEES} of {followee_count:,}"
    else:
        title = "The user has adopted, so there is no score" if status == "adopted" else "No followee has adopted"
    handles = [Line2D([], [], marker="o", linestyle="", color=color) for color in labels]
    figure.legend(handles, labels.values(), loc="outside lower center", ncols=2, title=title)
