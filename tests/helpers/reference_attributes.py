"""Slow reference implementations of the features of dates, text, tags, vectors and vectorized categories.

The functions take a `reference_features.FullLogSnapshot`. A unit vector is a dictionary from dimension to weight. Cells
are in their simplest form: words between spaces, tags between bars, JSON arrays and ISO dates.
"""

import json
import math
from datetime import UTC, datetime
from functools import cache

import numpy as np
import polars as pl

from influence.data.vocabulary import Vocabulary
from influence.features import similarity, vectorizers


def parse_date(cell):
    return datetime.fromisoformat(cell).replace(tzinfo=UTC).timestamp()


@cache
def vectorize_cell(cell, attribute_type, arrays):
    """Return a cell's unit vector, its mean similarity to the training rows, and its leading components."""
    if cell is None:
        return {}, 0, [0] * min(arrays["basis"].shape[1], vectorizers.MAX_COMPONENTS)
    if attribute_type == "vector":
        projected = (np.array(json.loads(cell)) - arrays["mean"]) @ arrays["basis"]
        return dict(enumerate(projected / np.linalg.norm(projected))), 0, projected[: vectorizers.MAX_COMPONENTS]
    tokens = {"category": [cell], "text": cell.lower().split(), "tags": cell.lower().split("|")}[attribute_type]
    keys = arrays["keys"].tolist()
    token_keys = {token: int(Vocabulary(pl.Series([token])).keys[0]) for token in tokens}
    indices = {token: keys.index(key) for token, key in token_keys.items() if key in keys}
    weights = {token: float(arrays["idf"][indices.get(token, -1)]) for token in tokens}
    vector = {token: weight / math.hypot(*weights.values()) for token, weight in weights.items()}
    density = sum(vector[token] * arrays["centroid"][index] for token, index in indices.items())
    components = [sum(vector[token] * basis[index] for token, index in indices.items()) for basis in arrays["basis"].T]
    return vector, density, components


def compute_similarity_features(snapshot, entity_type, user, item):
    """Compare the item with the user's items, or the user with the item's adopters."""
    features = {}
    for name, encoding in snapshot.settings.get_attribute_encodings(entity_type).items():
        if "arrays" in encoding:
            columns = compute_similarity_columns(snapshot, entity_type, name, encoding, user, item)
            features |= {f"{name!r} {column}": value for column, value in columns.items()}
    return features


def compute_similarity_columns(snapshot, entity_type, name, encoding, user, item):
    is_item = entity_type == "item"

    def vectorize(entity_id):
        cell = snapshot.get_attribute(entity_type, entity_id, name)
        return vectorize_cell(cell, encoding["type"], encoding["arrays"])

    own_vector, density, _ = vectorize(item if is_item else user)

    def compute_cosine(entity_id):
        return sum(weight * own_vector.get(dimension, 0) for dimension, weight in vectorize(entity_id)[0].items())

    def apply_scale(value):
        return math.asinh(value / similarity.SCALES[encoding["type"]])

    latest_first = [pair[is_item] for pair in reversed(snapshot.adoption_times)]
    count = min(len(latest_first), similarity.MAX_GLOBAL_ADOPTIONS)
    span = max(count, snapshot.count_within(snapshot.adoption_times.values(), 1))
    usual = sum(compute_cosine(latest_first[index * span // count]) for index in range(count)) / max(count, 1)

    history = snapshot.get_user_adoptions(user) if is_item else snapshot.get_item_adoptions(item)
    history = history[-similarity.MAX_HISTORY :]
    cosines = np.array([compute_cosine(entity_id) for entity_id, _ in history])
    decays = np.array([snapshot.compute_decay(time) for _, time in history])
    mean = (cosines.sum() + 2 * usual) / (len(history) + 2)
    columns = {
        "mean": apply_scale(mean),
        "recent": apply_scale((cosines @ decays + 2 * usual) / (decays.sum() + 2)),
        "close": apply_scale(cosines.clip(0) ** 3 @ decays),
        "max": cosines.max(initial=0),
        "last": cosines[-1:].sum(),
        "usual": apply_scale(usual),
        "lift": apply_scale(mean) - apply_scale(usual),
        "popularity": apply_scale(usual) - apply_scale(density),
    }
    if is_item:
        followees = snapshot.get_followees(user)
        sample_size = min(len(followees), similarity.MAX_FOLLOWEES)
        followee_cosines = [
            compute_cosine(adopted_item)
            for rank in range(sample_size)
            for adopted_item, _ in snapshot.get_user_adoptions(followees[rank * len(followees) // sample_size])[
                -similarity.MAX_FOLLOWEE_ITEMS :
            ]
        ]
        columns["followees"] = apply_scale(sum(followee_cosines) / max(len(followee_cosines), 1))
    return columns
