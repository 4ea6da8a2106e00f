"""Ranked lists: the pairs of user and item with the highest probabilities at one forecast time."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl

from influence.data.exposure import count_active_followees
from influence.data.log import is_in_sorted
from influence.distributed import SINGLE_PROCESS, Cluster
from influence.features import items, network_position, users
from influence.features.base import FeatureSettings
from influence.features.plan import FeaturePlan
from influence.inference.appended_lists import rank_all_pairs, rank_compacted_pairs
from influence.inference.predictor import Predictor
from influence.inference.scoring import STATUS_LABELS, find_top_followees
from influence.options import ListOptions
from influence.retrieval.candidates import USER_MASK, Candidates
from influence.retrieval.constraints import ListLimits, select_list_from_blocks
from influence.retrieval.search import MAX_EXHAUSTIVE_PAIRS, PairScorer, retrieve_top_pairs
from influence.retrieval.top_k import BLOCK_ROWS, build_scored_pairs, sort_scored_blocks

# A list with no limit holds this many best pairs, plus every other exposed pair and repeat.
LONG_LIST_ROWS = 100_000
DEFAULT_HORIZON_COUNT = 32  # If a run has no horizon, the search divides the log into this many.


def make_pair_scorer(predictor: Predictor, candidates: Candidates, cluster: Cluster = SINGLE_PROCESS) -> PairScorer:
    """Return a function that scores packed pairs of `candidates`, and drops those that their target rules out."""

    def score_pairs(pairs: np.ndarray) -> np.ndarray:
        queries = candidates.to_queries(pairs)
        is_candidate = candidates.target.filter_candidates(candidates.tables, queries)
        probability = predictor.score_distributed(queries.take(is_candidate), cluster)
        pairs = pairs[is_candidate]
        return build_scored_pairs(pairs, probability * candidates.get_weights(pairs))

    return score_pairs


def retrieve_list(
    predictor: Predictor, candidates: Candidates, limits: ListLimits, cluster: Cluster = SINGLE_PROCESS
) -> np.ndarray:
    """Search for the best list within `limits`, and return it as rows of `SCORED_PAIR_DTYPE`, best first."""
    plan = predictor.run.input_builder.feature_plan
    if plan is None:  # A run of the paper's protocol has no horizon.
        times = candidates.tables.log.time
        horizon = max(int(candidates.time - times[0]) // DEFAULT_HORIZON_COUNT, 1)
        plan = FeaturePlan(FeatureSettings(horizon, 0, [], {}), [users.GROUP, items.GROUP, network_position.GROUP])
    return retrieve_top_pairs(make_pair_scorer(predictor, candidates, cluster), candidates, plan, limits)


def rank_pairs(
    predictor: Predictor,
    candidates: Candidates,
    options: ListOptions,
    cluster: Cluster = SINGLE_PROCESS,
    spool_directory: Path | None = None,
) -> Iterator[np.ndarray]:
    """Return the list, best first, as at least one block of `SCORED_PAIR_DTYPE` rows.

    Args:
        predictor: The model and the tables.
        candidates: The pairs that may be listed.
        options: The limits on the list, and whether to score every pair instead of searching.
        cluster: The workers that share the scoring.
        spool_directory: Where a list with no limit is sorted on disk. None is the system's temporary directory.
    """
    score_pairs = make_pair_scorer(predictor, candidates, cluster)
    top = options.top
    per_user = options.per_user

    def select_rows(blocks: Iterable[np.ndarray], max_count: int | None) -> Iterator[np.ndarray]:
        scored_blocks = map(score_pairs, blocks)
        if options.per_item is None:
            return sort_scored_blocks(scored_blocks, max_count, per_user, spool_directory)
        limits = ListLimits(max_count, per_user, options.per_item)
        id_counts = (len(candidates.user_ids), len(candidates.item_ids))
        rows = select_list_from_blocks(scored_blocks, limits, *id_counts, spool_directory)
        return iter(np.array_split(rows, len(rows) // BLOCK_ROWS + 1))

    if options.among == "exposed":
        predictor.tables.require_graph("`among='exposed'`")
    has_only_related_pairs = options.among == "exposed" or options.only == "repeats"
    if not candidates.tables.is_compact:
        if len(candidates) <= MAX_EXHAUSTIVE_PAIRS and not has_only_related_pairs and options.per_item is None:
            return iter([rank_all_pairs(score_pairs, candidates, top, per_user)])
        rank = partial(
            rank_pairs, predictor.compact(), options=options, cluster=cluster, spool_directory=spool_directory
        )
        return rank_compacted_pairs(rank, candidates)
    if has_only_related_pairs:
        return select_rows(_iterate_related_pairs(candidates, options), top)

    def find_best_rows(max_count: int | None) -> np.ndarray:
        if options.exhaustive:
            return np.concatenate(list(select_rows(candidates.iterate_all_pairs(), max_count)))
        return retrieve_list(predictor, candidates, ListLimits(max_count, per_user, options.per_item), cluster)

    if per_user or options.per_item or (top is not None and top < LONG_LIST_ROWS):
        return iter([find_best_rows(top)])
    best_rows = find_best_rows(top or LONG_LIST_ROWS)
    if len(best_rows) < LONG_LIST_ROWS:  # There are no other pairs.
        return iter([best_rows])
    listed_pairs = np.sort(best_rows["pair"])
    other_rows = (
        score_pairs(pairs[~is_in_sorted(listed_pairs, pairs)]) for pairs in _iterate_related_pairs(candidates, options)
    )
    return sort_scored_blocks(chain([best_rows], other_rows), top, None, spool_directory)


def _iterate_related_pairs(candidates: Candidates, options: ListOptions) -> Iterator[np.ndarray]:
    """Yield the pairs whose user follows an adopter of the item or may repeat it, as far as `options` allow them."""
    if options.only != "repeats":
        yield from candidates.iterate_exposed_pairs()
    if candidates.includes_repeats:
        for pairs in candidates.iterate_adopted_pairs():
            if options.among == "exposed":
                pairs = pairs[_is_exposed(candidates, pairs)]
            yield pairs


def _is_exposed(candidates: Candidates, pairs: np.ndarray) -> np.ndarray:
    return count_active_followees(candidates.tables, candidates.to_queries(pairs), max_count=1) > 0


def build_list_frame(predictor: Predictor, candidates: Candidates, rows: np.ndarray, reasons: bool) -> pl.DataFrame:
    """Return scored pairs as `user, item, time, probability, status`, and as requested `expected_value, followee`."""
    tables = predictor.tables
    queries = candidates.to_queries(rows["pair"])
    probability = -rows["cost"] / candidates.get_weights(rows["pair"])
    forecast_time = tables.time_encoding.decode_ticks(np.array([candidates.time]))
    columns = [
        candidates.user_ids.gather(rows["pair"] & USER_MASK).rename("user"),
        candidates.item_ids.gather(rows["pair"] >> 32).rename("item"),
        forecast_time.gather(np.zeros(len(rows), np.uint32)),
        pl.Series("probability", probability),
        STATUS_LABELS.gather(predictor.compute_status(queries)),
    ]
    if candidates.item_weights is not None:
        columns.append(pl.Series("expected_value", -rows["cost"]))
    if reasons:
        columns.append(find_top_followees(predictor, queries, probability))
    return pl.DataFrame(columns)
