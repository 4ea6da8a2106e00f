"""A permutation test of whether an attribute's vectors are related to the action log.

Similarities and components of unrelated vectors would slow every score, and let a model memorize users and items.
Two statistics are compared with their distribution when the vectors are shuffled among the rows:

- taste: the similarity between consecutive items of one user, or between consecutive adopters of one item;
- popularity: the squared norm of the sum of the vectors, each weighted by its centered log adoption count.
"""

import numpy as np

from influence.data.tables import Entity, Tables
from influence.features.vectorizers import RowVectors

MAX_PAIRS = 20_000
MAX_ROWS = 100_000  # for the popularity statistic
MIN_PAIRS = 200  # with fewer, the test has too little power to exclude an attribute
PERMUTATION_COUNT = 32
MIN_Z_SCORE = 2.5


def is_related_to_log(tables: Tables, side: Entity, vectors: RowVectors, is_training_row: np.ndarray) -> bool:
    """Return False if neither statistic exceeds its shuffled values by `MIN_Z_SCORE` standard deviations.

    Args:
        tables: The training data.
        side: "user" or "item": the table that has the attribute.
        vectors: The attribute's vector for each row of that table.
        is_training_row: bool [rows]: the rows to test.
    """
    from scipy.sparse import csr_array

    table = tables.get_attributes(side)
    assert table is not None
    log = tables.log
    tested_rows = np.flatnonzero(is_training_row & (np.diff(vectors.offsets) > 0))
    matrix = csr_array((vectors.weight, vectors.dimension, vectors.offsets))[tested_rows]
    matrix.sort_indices()

    # The adoptions of each user (for an item attribute) or of each item, in order of time, as rows of `matrix`.
    offsets, entities, times = (
        (log.user_offsets, log.user_item, log.user_time)
        if side == "item"
        else (log.item_offsets, log.item_user, log.item_time)
    )
    matrix_rows = np.full(len(is_training_row) + 1, -1)  # the last entry is for row -1
    matrix_rows[tested_rows] = np.arange(len(tested_rows))
    rows = matrix_rows[table.find_rows_at(entities, times)]
    owners = np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))[rows >= 0]
    rows = rows[rows >= 0]
    starts = np.flatnonzero(owners[1:] == owners[:-1])
    starts = starts[:: len(starts) // MAX_PAIRS + 1]
    pairs = np.unique(np.sort([rows[starts], rows[starts + 1]], axis=0), axis=1)  # [2, pairs]
    if pairs.shape[1] < MIN_PAIRS:
        return True
    sampled_rows = np.arange(0, len(tested_rows), len(tested_rows) // MAX_ROWS + 1)
    weights = np.log1p(np.bincount(rows, minlength=len(tested_rows)))[sampled_rows]
    weights -= weights.mean()

    def compute_statistics(permutation: np.ndarray) -> list[float]:
        taste = matrix[permutation[pairs[0]]].multiply(matrix[permutation[pairs[1]]]).sum()
        return [taste, np.square(weights @ matrix[permutation[sampled_rows]]).sum()]

    rng = np.random.default_rng(0)
    shuffled = np.array([compute_statistics(rng.permutation(len(tested_rows))) for _ in range(PERMUTATION_COUNT)])
    excess = compute_statistics(np.arange(len(tested_rows))) - shuffled.mean(0)
    return bool((excess > MIN_Z_SCORE * shuffled.std(0)).any())
