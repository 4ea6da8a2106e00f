"""A t-SNE plot of a sample of the users' embeddings, colored by each user's number of adoptions."""

from typing import NamedTuple

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.ticker import NullLocator
from sklearn.manifold import TSNE
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

from influence.data.tables import Tables
from influence.preprocessing.node_features import NodeFeatures
from influence.reporting.drawing import FAINT_COLOR, create_figure, render_figure
from influence.runtime import get_thread_count

MIN_USERS = 10
MAX_PLOTTED_USERS = 1500


class EmbeddingPlot(NamedTuple):
    image: bytes  # SVG
    user_count: int  # the number of users plotted


def plot_embedding(tables: Tables, node_features: NodeFeatures | None) -> EmbeddingPlot | None:
    """Plot a run's embedding. Return None if the run has none, or fewer than `MIN_USERS` have a nonzero vector."""
    if node_features is None or node_features.embedding.shape[1] < 2:
        return None
    rows = node_features.get_user_rows(tables)
    users = np.flatnonzero(rows >= 0)
    vectors = node_features.embedding[rows[users]]
    nonzero = np.flatnonzero(vectors.any(axis=1))
    if len(nonzero) < MIN_USERS:
        return None
    random_order = np.argsort(tables.users.keys[users[nonzero]])  # Keys are hashes of the ids.
    sample = nonzero[random_order[:MAX_PLOTTED_USERS]]
    with threadpool_limits(get_thread_count(), user_api="openmp"):
        tsne = TSNE(perplexity=min(30, len(sample) / 4), init="random", max_iter=500, random_state=0)
        points = tsne.fit_transform(normalize(vectors[sample]))
    adoption_counts = np.diff(tables.log.user_offsets)[users[sample]]
    return EmbeddingPlot(_draw_points(points, adoption_counts), len(sample))


def _draw_points(points: np.ndarray, counts: np.ndarray) -> bytes:
    order = np.argsort(counts, kind="stable")  # The most active users are drawn on top.
    inactive = order[counts[order] == 0]
    active = order[counts[order] > 0]
    max_count = max(counts.max(), 2)
    style = {"s": 16, "linewidths": 0, "rasterized": True}
    with create_figure(6.4, 4.6) as figure:
        axes = figure.subplots()
        axes.set_axis_off()
        axes.scatter(*points[inactive].T, color=FAINT_COLOR, **style)
        scatter = axes.scatter(
            *points[active].T, c=counts[active], cmap="viridis_r", norm=LogNorm(1, max_count), **style
        )
        ticks = np.unique(np.geomspace(1, max_count, 5).round().astype(int))
        colorbar = figure.colorbar(
            scatter, shrink=0.7, label="items adopted (gray: none)", ticks=ticks, format="{x:,.0f}"
        )
        colorbar.ax.yaxis.set_minor_locator(NullLocator())
        colorbar.outline.set_visible(False)
        return render_figure(figure, "svg")
