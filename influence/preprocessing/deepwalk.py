"""DeepWalk node embeddings (Perozzi et al., KDD 2014): gensim's skip-gram with hierarchical softmax on random walks."""

from collections.abc import Iterator

import numpy as np

from influence import runtime
from influence.errors import ResourceError
from influence.preprocessing.matrices import CsrMatrix
from influence.preprocessing.random_walks import compute_transitions, derive_seeds, sample_walks

WALKS_PER_USER = 10
WALK_LENGTH = 40
WALK_BATCH_SIZE = 10_000


class WalkCorpus:
    """`WALKS_PER_USER` rounds of one walk from every user, sampled lazily. Every iteration yields the same walks."""

    def __init__(self, graph: CsrMatrix, seeds: np.ndarray) -> None:
        self.transitions = compute_transitions(graph)
        self.seeds = seeds

    def __iter__(self) -> Iterator[list[int]]:
        for round_index in runtime.track_progress(range(WALKS_PER_USER), "DeepWalk"):
            round_seeds = derive_seeds(self.seeds, round_index)
            shuffled_users = np.argsort(round_seeds)
            for start in range(0, len(shuffled_users), WALK_BATCH_SIZE):
                origins = shuffled_users[start : start + WALK_BATCH_SIZE]
                yield from sample_walks(self.transitions, origins, round_seeds[origins], WALK_LENGTH).tolist()


def compute_deepwalk(graph: CsrMatrix, seeds: np.ndarray, dim: int, window: int) -> np.ndarray:
    """Train on one thread, because gensim's threads update shared vectors without locks, which is not reproducible.

    Args:
        graph: A symmetric adjacency matrix with no empty row.
        seeds: uint64 [users], one random seed per user.
        dim: The embedding dimension.
        window: The skip-gram context size, in walk steps.

    Returns:
        float32 [users, dim].

    Raises:
        ResourceError: gensim is not installed, or memory is insufficient.
    """
    try:
        from gensim.models import Word2Vec
    except ImportError:
        raise ResourceError('deepwalk needs gensim: run `pip install ".[deepwalk]"`, or use netsmf') from None
    required_bytes = graph.row_count * (16 * dim + 400) + 4 * len(graph.column) + 8 * len(graph.value)
    runtime.require_memory(required_bytes, "The DeepWalk embedding", "lower `dim`, or use fewer users")
    model_seed = int(seeds.min() % 2**32)
    model = Word2Vec(
        vector_size=dim, window=window, min_count=0, sample=0, sg=1, hs=1, negative=0, workers=1, seed=model_seed
    )
    # Walks start once from every user, and later steps visit users roughly in proportion to their degree.
    degree = graph.sum_rows()
    expected_visits = WALKS_PER_USER * (1 + (WALK_LENGTH - 1) * degree / degree.mean())
    model.build_vocab_from_freq(dict(enumerate(expected_visits.astype(np.int64).tolist())))
    model.train(WalkCorpus(graph, seeds), total_examples=WALKS_PER_USER * graph.row_count, epochs=1)
    return model.wv.vectors[np.argsort(model.wv.index_to_key)]
