"""Adoption ranks for the shuffle test: how early each adopter is among an item's adopters, and was expected to be.

An adoption is a user's first action on an item. Its rank runs from -0.5 (first) to 0.5 (last). Predicted ranks let the
test compare similar users, and placebo timestamps give it a control log that has no influence.
"""

import numpy as np

from influence.diffusion.coadoption_pairs import CoadoptionPairs

PRIOR_ADOPTIONS = 2  # the pseudo-count that shrinks a user's mean rank towards 0


def compute_ranks(item: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the mid-rank of each value within its item, scaled to (-0.5, 0.5). `item` is ascending."""
    keys = item.astype(np.int64) * len(item) + np.unique(values, return_inverse=True)[1]
    _, inverse, equal_counts = np.unique(keys, return_inverse=True, return_counts=True)
    item_sizes = np.bincount(item)
    mid_rank = (equal_counts.cumsum() - equal_counts / 2)[inverse] - (item_sizes.cumsum() - item_sizes)[item]
    return mid_rank / item_sizes[item] - 0.5


def predict_ranks(pairs: CoadoptionPairs, time: np.ndarray) -> np.ndarray:
    """Return a least-squares prediction of each adoption's rank in `time`, from the user's other adoptions and edges.

    The predictors are the user's followee count, follower count and adoption count, each as a logarithm and as a rank;
    the time of the user's first adoption of another item (tenure); and the user's mean rank on other items.
    """
    user = pairs.user
    rank = compute_ranks(pairs.item, time)
    adoption_counts = np.bincount(user)
    other_count = adoption_counts[user] - 1
    mean_other_rank = (np.bincount(user, rank)[user] - rank) / (other_count + PRIOR_ADOPTIONS)
    columns = [np.ones(len(user)), mean_other_rank]
    for counts in (*pairs.compute_degrees(), adoption_counts):
        columns += [np.log1p(counts[user]), compute_ranks(pairs.item, counts[user])]

    order = np.lexsort([time, user])
    user_start = (adoption_counts.cumsum() - adoption_counts)[user]  # an index into `order`
    is_first_adoption = order[user_start] == np.arange(len(user))
    first_other_row = order[np.where(is_first_adoption, user_start + 1, user_start).clip(max=len(user) - 1)]
    first_other_time = np.where(other_count > 0, time[first_other_row], pairs.end_time)
    columns.append(compute_ranks(pairs.item, first_other_time))

    design = np.column_stack(columns)
    coefficients = np.linalg.lstsq(design.T @ design, design.T @ rank)[0]
    return (design @ coefficients).round(9)  # equal predictors give equal scores


def build_placebo_times(pairs: CoadoptionPairs, rng: np.random.Generator) -> np.ndarray:
    """Return each item's timestamps, reassigned to its adopters in the order of their ranks on another of their items.

    Users who are early to everything stay early, while no adoption depends on a followee's adoption of the same item.
    A user with one adoption keeps its rank.
    """
    row_count = len(pairs.user)
    order = np.lexsort([rng.random(row_count), pairs.user])
    adoption_counts = np.bincount(pairs.user)
    # Each adoption takes the rank of the same user's next adoption in a random cyclic order.
    user_start = (adoption_counts.cumsum() - adoption_counts)[pairs.user[order]]
    next_index = user_start + (np.arange(row_count) - user_start + 1) % adoption_counts[pairs.user[order]]
    placebo_rank = np.empty(row_count)
    placebo_rank[order] = compute_ranks(pairs.item, pairs.time)[order[next_index]]
    time = np.empty_like(pairs.time)
    time[np.lexsort([rng.random(row_count), placebo_rank, pairs.item])] = pairs.time
    return time
