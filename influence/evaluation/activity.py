"""The number of events over time and the log's anomalies, which a run stores so that its report needs no tables."""

import numpy as np

from influence.data.tables import Tables
from influence.data.time_grid import TimeGrid
from influence.tasks.base import Metrics
from influence.validation.anomalies import find_anomalies
from influence.validation.timeline import find_log_span

MAX_BIN_COUNT = 400
# The bin widths for calendar times, in days: a minute, ten minutes, an hour, six hours, a day and a week.
CALENDAR_BIN_DAYS = (1 / 1440, 1 / 144, 1 / 24, 1 / 4, 1, 7)


def summarize_activity(tables: Tables, horizon: int) -> Metrics:
    """Count the events in bins of equal width, the last of which ends with the log. `horizon` is in ticks.

    Returns:
        `start` and `end`, between which the bins lie; `bin`, their width; `counts`; and `anomalies`, each with a
        `code`, a `message`, and a `start` and an `end` that may be None. Times and the width are text.
    """
    encoding = tables.time_encoding
    times = tables.events.time
    start, end = find_log_span(tables, horizon, warn=False)
    grid = TimeGrid.from_times(times, encoding)
    if grid is not None and grid.step >= (end - start) / MAX_BIN_COUNT:
        # One bin for each grid point. Equal bins would hold unequal numbers of months.
        first_index, last_index = grid.to_indices(np.array([start, end]))
        indices = grid.to_indices(times) - first_index
        counts = np.bincount(indices[(indices >= 0) & (indices <= last_index - first_index)])
        start = int(grid.to_nominal_times(np.array([first_index - 1]))[0])
        width_text = f"{grid.step_months}mo" if grid.step_months else encoding.format_duration(grid.step)
    else:
        width = _choose_bin_width(end - start, encoding.get_ticks_per_day(), grid.step if grid else 1)
        edges = end - width * np.arange((end - start) // width + 1, -1, -1)
        counts = np.diff(np.searchsorted(times, edges, "right"))
        start = int(edges[0])
        width_text = encoding.format_duration(width)

    def format_time(time: int | None) -> str | None:
        return None if time is None else encoding.format_time(time)

    anomalies = [
        {
            "code": finding.code,
            # The stored metrics do not depend on the name of the input file.
            "message": finding.message.replace(f"{tables.source_names.get('actions')} has", "The log has", 1),
            "start": format_time(finding.start),
            "end": format_time(finding.end),
        }
        for finding in find_anomalies(tables, horizon)
    ]
    span = {"start": format_time(start), "end": format_time(end), "bin": width_text}
    return span | {"counts": counts.tolist(), "anomalies": anomalies}


def _choose_bin_width(span: int, ticks_per_day: int | None, step: int) -> int:
    """Return a round multiple of `step` that divides `span` into fewer than `MAX_BIN_COUNT` bins."""
    min_width = span // (MAX_BIN_COUNT - 1) + 1
    units = [round(days * ticks_per_day) for days in CALENDAR_BIN_DAYS] if ticks_per_day else []
    units = [unit for unit in units if unit and unit % step == 0] or [step * 10 ** (len(str(min_width // step)) - 1)]
    unit = next((unit for unit in units if unit >= min_width), units[-1])
    return -(-min_width // unit) * unit
