"""The pairs of user and item that a list may contain at one forecast time.

A pair is packed into one int64 as `item << 32 | user`, from the indices of the two ids. So pairs sort by item first.
"""

import logging
from collections.abc import Iterator

import numpy as np
import polars as pl

from influence.data.constants import USER_MASK as USER_MASK
from influence.data.exposure import find_exposed_users
from influence.data.first_seen import compute_item_launch_times, compute_listing_times, compute_user_first_seen_times
from influence.data.log import is_in_sorted
from influence.data.queries import Queries
from influence.data.tables import Entity, Tables
from influence.errors import ValidationError
from influence.retrieval.exclusions import resolve_exclusions
from influence.retrieval.top_k import find_highest
from influence.runtime import track_progress
from influence.tasks.target import ANY_ACTION, FIRST_ADOPTION, Target

logger = logging.getLogger("influence")
BLOCK_PAIRS = 200_000  # how many pairs are yielded at once


def pack_pairs(user: np.ndarray, item: np.ndarray | int) -> np.ndarray:
    """Return `item << 32 | user` as int64."""
    return np.asarray(item, np.int64) << 32 | user


def reject_truncated_items(items: pl.Series, truncated_items: frozenset[str]) -> None:
    """Raise `ValidationError` if any of these item ids is one whose earlier adopters the log lacks."""
    if not truncated_items:
        return
    rejected = items.filter(items.is_in(list(truncated_items)))
    if len(rejected):
        raise ValidationError(f"the log lacks the earlier adopters of item {rejected[0]!r}: export its whole history")


class Candidates:
    """The product of some users and some items, less the excluded pairs.

    A requested id that the tables lack gets an index after the tables' own. Pairs that `target` rules out, such as
    those already adopted, are still in the product; scoring removes them.

    Attributes:
        user_ids: The id of every user index, the tables' ids first.
        item_ids: The id of every item index, likewise.
        users: The indices of the candidate users, ascending.
        items: The indices of the candidate items, ascending.
        is_launched: bool [item_ids]: whether anyone has acted on the item by `time`.
        excluded_pairs: Packed pairs that are left out, ascending.
        item_weights: float64 [item_ids], or None for equal weights. A list ranks by probability times weight. The
            weight of every candidate pair is positive and finite, and that of another item may be 0.
    """

    def __init__(
        self,
        tables: Tables,
        time: int,
        users: list[str] | None = None,
        items: list[str] | None = None,
        exclude: pl.DataFrame | None = None,
        include_unlaunched: bool = True,
        truncated_items: frozenset[str] = frozenset(),
        *,
        target: Target,
    ) -> None:
        """Select the candidates.

        Args:
            tables: The validated tables.
            time: The forecast time, in ticks.
            users: The requested user ids. None means every user that the tables know at `time`.
            items: The requested item ids. None means every item that the tables know at `time`.
            exclude: Users, items and pairs to leave out, as `read_exclusions` returns them.
            include_unlaunched: Whether to keep the items that nobody has acted on.
            truncated_items: Ids of items whose earlier adopters the log lacks. They are left out.
            target: The definition of what is predicted.

        Raises:
            InputError: If a requested item is truncated, or the ids in `exclude` do not match the tables'.
        """
        self.tables = tables
        self.time = time
        self.target = target
        self.user_ids, self.users = self._select_ids("user", users)
        self.item_ids, self.items = self._select_ids("item", items)
        self.is_launched = np.zeros(len(self.item_ids), bool)
        self.is_launched[: len(tables.items)] = compute_item_launch_times(tables) <= time
        if truncated_items:
            selected_ids = self.item_ids.gather(self.items)
            if items is not None:
                reject_truncated_items(selected_ids, truncated_items)
            self.items = self.items[~selected_ids.is_in(list(truncated_items)).to_numpy()]
        if not include_unlaunched:
            if items is not None and not self.is_launched[self.items].all():
                logger.warning("this run cannot rank items that nobody has acted on, so they are left out")
            self.items = self.items[self.is_launched[self.items]]
        self.excluded_pairs = np.empty(0, np.int64)
        self.item_weights: np.ndarray | None = None
        if exclude is not None and len(exclude):
            self._apply_exclusions(exclude)

    def __len__(self) -> int:
        return len(self.users) * len(self.items)

    @property
    def includes_repeats(self) -> bool:
        """Whether pairs that have been adopted are candidates."""
        return self.target is ANY_ACTION

    def exclude_later_adoptions(self) -> None:
        """Also leave out the pairs that the log dates after the forecast time.

        When the forecast time is the log's end, those are rows with a wrong timestamp, whose users have adopted.
        """
        log = self.tables.log
        later_rows = slice(np.searchsorted(log.time, self.time, "right"), None)
        later = Queries.from_arrays(log.user[later_rows], log.item[later_rows], log.time[later_rows])
        later = later.take(~self.target.filter_candidates(self.tables, later))
        self.excluded_pairs = np.union1d(self.excluded_pairs, pack_pairs(later.user, later.item))

    def restrict_users(self, users: np.ndarray) -> None:
        """Keep only the candidate users whose indices are in `users`."""
        self.users = np.intersect1d(self.users, users)

    def restrict_items(self, items: np.ndarray) -> None:
        """Keep only the candidate items whose indices are in `items`."""
        remaining_items = np.intersect1d(self.items, items)
        if len(remaining_items):
            self.items = remaining_items
        else:  # No pair is left. The users are emptied, so a caller that requested one item still finds it.
            self.users = self.users[:0]

    def apply_item_weights(self, weights: np.ndarray) -> None:
        """Rank by probability times `weights`, float64 [item_ids], and leave out items without a positive weight."""
        self.item_weights = np.where(weights > 0, weights, 0.0)
        self.restrict_items(np.flatnonzero(self.item_weights))

    def get_weights(self, pairs: np.ndarray) -> np.ndarray | float:
        """Return the weight of each packed pair's item."""
        return 1.0 if self.item_weights is None else self.item_weights[pairs >> 32]

    def get_eligible_users(self, item: int) -> np.ndarray:
        """Return the indices of the users who may be paired with the item of this index."""
        return self._drop_excluded(pack_pairs(self.users, item)) & USER_MASK

    def to_queries(self, pairs: np.ndarray) -> Queries:
        """Unpack pairs into queries at the forecast time. An id that the tables lack gets the index -1."""
        users = pairs & USER_MASK
        items = pairs >> 32
        users[users >= len(self.tables.users)] = -1
        items[items >= len(self.tables.items)] = -1
        return Queries.from_arrays(users, items, self.time)

    def iterate_all_pairs(self) -> Iterator[np.ndarray]:
        """Yield every pair, in blocks of at most `BLOCK_PAIRS`."""
        for start in track_progress(range(0, len(self), BLOCK_PAIRS), "pairs"):
            stop = min(start + BLOCK_PAIRS, len(self))
            item_rows, user_rows = np.divmod(np.arange(start, stop), len(self.users))
            yield self._drop_excluded(pack_pairs(self.users[user_rows], self.items[item_rows]))

    def iterate_exposed_pairs(self) -> Iterator[np.ndarray]:
        """Yield the pairs whose user follows an adopter of the item, in at least one block. No item is split."""
        is_candidate = np.zeros(len(self.user_ids), bool)
        is_candidate[self.users] = True
        pending = [np.empty(0, np.int64)]
        pending_count = 0
        known_items = self.items[self.items < len(self.tables.items)]
        for item in track_progress(known_items.tolist(), "items"):
            users = find_exposed_users(self.tables, item, self.time)
            pending.append(pack_pairs(users[is_candidate[users]], item))
            pending_count += len(pending[-1])
            if pending_count >= BLOCK_PAIRS:
                yield self._drop_excluded(np.concatenate(pending))
                pending = [np.empty(0, np.int64)]
                pending_count = 0
        yield self._drop_excluded(np.concatenate(pending))

    def iterate_adopted_pairs(self) -> Iterator[np.ndarray]:
        """Yield the pairs that have been adopted, in at least one block of at most `BLOCK_PAIRS`."""
        log = self.tables.log
        users = self.users[self.users < len(self.tables.users)]
        counts = log.user_offsets[users + 1] - log.user_offsets[users]
        rows = np.arange(counts.sum()) + np.repeat(log.user_offsets[users] - (counts.cumsum() - counts), counts)
        is_listed = (log.lookup_time[rows] <= self.time) & is_in_sorted(self.items, log.lookup_item[rows])
        pairs = self._drop_excluded(np.sort(pack_pairs(np.repeat(users, counts), log.lookup_item[rows])[is_listed]))
        yield from np.array_split(pairs, len(pairs) // BLOCK_PAIRS + 1)

    def find_browsed_pairs(self, max_count: int) -> np.ndarray:
        """Return the pairs that are not adopted and have one of the latest `max_count` other actions, such as views."""
        activity = self.tables.activity
        if activity is None:
            return np.empty(0, np.int64)
        is_other_type = ~np.isin(activity.action_types, activity.adoption_types or activity.action_types)
        rows = np.flatnonzero(is_other_type[activity.action_type] & (activity.time <= self.time))
        rows = rows[np.isin(activity.user[rows], self.users) & np.isin(activity.item[rows], self.items)]
        rows = rows[find_highest(activity.time[rows], max_count)]
        pairs = self._drop_excluded(np.unique(pack_pairs(activity.user[rows], activity.item[rows])))
        return pairs[FIRST_ADOPTION.filter_candidates(self.tables, self.to_queries(pairs))]

    def _select_ids(self, entity: Entity, requested: list[str] | None) -> tuple[pl.Series, np.ndarray]:
        """Return the id of every user or item index, and the selected indices."""
        vocabulary = self.tables.get_vocabulary(entity)
        if requested is None:
            compute_first_times = compute_user_first_seen_times if entity == "user" else compute_item_launch_times
            known_since = np.minimum(compute_first_times(self.tables), compute_listing_times(self.tables, entity))
            return vocabulary.ids, np.flatnonzero(known_since <= self.time)
        ids = pl.Series(requested, dtype=pl.String).unique().sort()
        indices = vocabulary.get_indices(ids)
        new_ids = ids.filter(indices < 0)
        if len(new_ids):
            logger.warning("the tables have no %s %s: taken to be new", entity, ", ".join(map(repr, new_ids[:5])))
        indices[indices < 0] = len(vocabulary) + np.arange(len(new_ids))
        return pl.concat([vocabulary.ids, new_ids]), np.unique(indices)

    def _apply_exclusions(self, exclude: pl.DataFrame) -> None:
        rows = resolve_exclusions(exclude, self.user_ids, self.item_ids)
        self.users = np.setdiff1d(self.users, rows.user[rows.is_for_every_item])
        self.restrict_items(np.setdiff1d(self.items, rows.item[rows.is_for_every_user]))
        is_known_pair = (rows.user >= 0) & (rows.item >= 0)
        self.excluded_pairs = np.unique(pack_pairs(rows.user, rows.item)[is_known_pair])

    def _drop_excluded(self, pairs: np.ndarray) -> np.ndarray:
        return pairs[~is_in_sorted(self.excluded_pairs, pairs)]
