"""Detection of log rows whose timestamps are not the times of the actions.

An outlier is one of a few rows far from all others. A placeholder is a value such as 0 or 9999-12-31 that stands for a
missing time. `times` is always sorted, times are in ticks (the log's integer unit), and `horizon` is the length of the
forecast window.
"""

import numpy as np

from influence.data.row_counts import find_boundaries
from influence.data.time_grid import get_ticks_per_day
from influence.io.time_encoding import TimeEncoding

MAX_OUTLIERS = 1000
MAX_PLACEHOLDERS = 4  # distinct values at each end of the log
MAX_UNDATED_FRACTION = 0.01  # of the log's rows
MIN_PLACEHOLDER_ROWS = 20  # for a leading value that is not extremely far from the others


def count_trailing_outliers(times: np.ndarray, horizon: int) -> int:
    """Return how many of the last rows follow a gap longer than three horizons and than the activity before it.

    That activity is the preceding tenth of the rows. Pass `times` reversed to count leading outliers.
    """
    row_count = len(times)
    max_count = min(MAX_OUTLIERS, max(1, row_count // 100))
    rows = np.arange(max(row_count - 1 - max_count, 1), row_count - 1)
    gaps = np.abs(times[rows + 1] - times[rows])
    earlier_rows = np.maximum(rows - max(row_count // 10, 50), 0)
    preceding_spans = np.abs(times[rows] - times[earlier_rows])
    rows_before_gap = rows[(gaps // 3 > horizon) & (gaps > preceding_spans)]
    return row_count - 1 - int(rows_before_gap[0]) if len(rows_before_gap) else 0


def count_placeholders(times: np.ndarray, horizon: int, time_encoding: TimeEncoding) -> tuple[int, int]:
    """Return the numbers of leading and of trailing rows whose timestamps are placeholders.

    These are a few distinct values very far from all others or, beyond a long gap, dates up to 1970 or in the future.
    Leading values with many rows need only be further from the other times than those are from each other.
    """
    gap_rows = find_boundaries(times, lambda first, last: (last - first) // 3 > horizon)
    if not len(gap_rows):
        return 0, 0
    gap_starts = times[gap_rows - 1]
    gap_ends = times[gap_rows]
    gap_lengths = gap_ends - gap_starts
    first_time, last_time = _trim_distinct_times(times)
    trimmed_span = max(last_time - first_time, horizon)
    is_extreme = gap_lengths // 20 > trimmed_span
    follows_many_rows = np.searchsorted(times, gap_ends) > max(MAX_UNDATED_FRACTION * len(times), MIN_PLACEHOLDER_ROWS)
    is_leading = (is_extreme | (follows_many_rows & (gap_lengths > trimmed_span))) & (gap_starts < first_time)
    is_trailing = is_extreme & (gap_starts >= last_time)
    now = time_encoding.get_current_tick()
    if now is not None:
        day = get_ticks_per_day(time_encoding)
        year = 365 * day
        is_leading |= (gap_starts < year) & (gap_lengths > 15 * year)
        is_trailing |= (gap_ends > now + day) & (gap_lengths > year)
    start = np.searchsorted(times, gap_ends[is_leading][-1]) if is_leading.any() else 0
    stop = np.searchsorted(times, gap_ends[is_trailing][0]) if is_trailing.any() else len(times)
    return int(start), len(times) - int(stop)


def _trim_distinct_times(times: np.ndarray) -> tuple[int, int]:
    """Return the first and last time without `MAX_PLACEHOLDERS` distinct ones at each end, or a quarter if fewer."""
    first_rows = [0]
    while len(first_rows) <= 4 * MAX_PLACEHOLDERS and times[first_rows[-1]] < times[-1]:
        first_rows.append(int(np.searchsorted(times, times[first_rows[-1]], "right")))
    trim_count = (len(first_rows) - 1) // 4
    last_time = times[-1]
    for _ in range(trim_count):
        last_time = times[np.searchsorted(times, last_time) - 1]
    return times[first_rows[trim_count]], last_time
