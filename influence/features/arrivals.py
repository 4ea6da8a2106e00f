"""Decayed adoption counts that rank items for a new user, and users for a new item.

A user is new for one horizon after their first adoption, and so is an item. Ages are measured in horizons (lengths of
the prediction window).
"""

import math
from typing import Any

import numpy as np

from influence.data.point_in_time import find_item_range, find_user_range, prefetch_rows
from influence.features.base import FeatureColumn, FeatureContext, FeatureGroup, FeatureRequest, is_same_as_previous
from influence.features.item_cache import use_item_cache
from influence.kernels import bare_kernel, inner_kernel

MAX_ADOPTIONS = 256  # latest adoptions of the user or the item that are summed


def _define_columns(scope: str, partner: str) -> dict[str, FeatureColumn]:
    return {
        **{
            f"decayed_{length}": FeatureColumn(
                0.05, f"sum of exp(-age / {length}) over the {scope}'s latest {MAX_ADOPTIONS} adoptions"
            )
            for length in (4, 16, 64)
        },
        **{
            f"early_{length}": FeatureColumn(
                0.05, f"sum of exp(-age / {length}) over those adoptions whose {partner} was new"
            )
            for length in (1, 4, 16, 64)
        },
        "first_16": FeatureColumn(0.05, f"sum of exp(-age / 16) over those adoptions that were the {partner}'s first"),
    }


def fill_item_features(request: FeatureRequest, out: np.ndarray) -> None:
    """Write the raw values of the item's columns into `out`, one record per query."""
    items = request.context.queries.item
    with use_item_cache(request, ITEM_GROUP.name, np.float32, len(out.dtype.descr)) as cache:
        values = out.view(np.float32).reshape(len(out), len(out.dtype.descr))
        if len(cache.is_filled) and items.min() >= 0 and cache.is_filled[items].all():
            cache.values.take(items, 0, values, "clip")
            return
        _fill_records(request.context, False, out)
        if len(cache.is_filled):
            first_rows = np.flatnonzero(np.diff(items, prepend=-1))  # of each known item; the queries are sorted
            cache.values[items[first_rows]] = values[first_rows]


def fill_user_features(request: FeatureRequest, out: np.ndarray) -> None:
    """Write the raw values of the user's columns into `out`, one record per query."""
    _fill_records(request.context, True, out)


@bare_kernel
def _fill_records(context: FeatureContext, is_user: bool, out: np.ndarray) -> None:
    queries = context.queries
    log = context.log
    for query in range(len(out)):
        time = queries.time[query]
        if is_same_as_previous(queries.user if is_user else queries.item, queries.time, query):
            out[query] = out[query - 1]
        elif is_user:
            start, stop = find_user_range(log, queries.user[query], time)
            for row in range(max(start, stop - MAX_ADOPTIONS), stop):
                first_time = log.item_time[log.item_offsets[log.user_item[row]]]
                _add_adoption(log.user_time[row], first_time, time, context.horizon, out[query])
        else:
            start, stop = find_item_range(log, queries.item[query], time)
            prefetch_rows(log.user_offsets, log.user_time, log.item_user[max(start, stop - MAX_ADOPTIONS) : stop])
            for row in range(max(start, stop - MAX_ADOPTIONS), stop):
                first_time = log.user_time[log.user_offsets[log.item_user[row]]]
                _add_adoption(log.item_time[row], first_time, time, context.horizon, out[query])


@inner_kernel
def _add_adoption(adoption_time: int, partner_first_time: int, time: int, horizon: int, row: Any) -> None:
    weight_64 = math.exp((adoption_time - time) / horizon / 64)
    weight_16 = weight_64**4
    weight_4 = weight_16**4
    row.decayed_64 += weight_64
    row.decayed_16 += weight_16
    row.decayed_4 += weight_4
    if adoption_time - partner_first_time <= horizon:
        row.early_64 += weight_64
        row.early_16 += weight_16
        row.early_4 += weight_4
        row.early_1 += weight_4**4
        if adoption_time == partner_first_time:
            row.first_16 += weight_16


ITEM_GROUP = FeatureGroup("newcomers", 1, _define_columns("item", "user"), fill_item_features, sort_key="item")
USER_GROUP = FeatureGroup("launches", 1, _define_columns("user", "item"), fill_user_features, is_user_only=True)
