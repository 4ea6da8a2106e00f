"""Timestamp validation: a faulty log gives the clean log's result or an error, and an ordinary log is unchanged.

The logs are simulated. Helpers take and return Unix seconds, while the package uses ticks (microseconds here). The
horizon is the length of the forecast window. An outage is a gap that should have held many rows, and a placeholder is
a timestamp that stands for a missing one.
"""

import logging
import time
from datetime import UTC, date, datetime
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import influence
from influence import InputError
from influence.data.reading import read_tables
from influence.data.simulate import DAY, START
from influence.tasks.forecast_times import sample_forecast_times
from influence.validation.forecast_time import resolve_forecast_time
from influence.validation.horizons import compute_window_lengths, parse_horizon
from influence.validation.timeline import find_complete_until, find_last_action_time, find_log_span
from influence.validation.validate import validate_tables
from tests.helpers.scenario import FAST_OPTIONS, build_scenario

HOUR = 3600
TICKS_PER_SECOND = 10**6
END = START + 60 * DAY  # START is midnight on a Monday
HORIZON = DAY * TICKS_PER_SECOND
RING_GRAPH = pl.DataFrame({"follower": np.arange(200), "followee": (np.arange(200) + 1) % 200})
PLACEHOLDERS = {"0": 0, "1900": -2208988800, "2000": 946684800, "2038": 2**31 - 1, "9999": 253402214400}


def build_tables(times, dates=False):
    """Return tables with one action at each of `times`. Each item has 100 consecutive rows."""
    row = np.arange(len(times))
    actions = pl.DataFrame({"user": row % 200, "item": row // 100, "time": np.asarray(times, np.int64)})
    return read_tables(RING_GRAPH, actions.with_columns(pl.from_epoch("time")) if dates else actions)


def normalize_tables(tables, horizon):
    return validate_tables(tables, horizon).require_valid()


def generate_uniform_times(row_count=12_000):
    """Return sorted times that are uniform between START and END."""
    return np.sort(np.random.default_rng(0).integers(START, END, row_count))


def generate_daily_times():
    return generate_uniform_times() // DAY * DAY


def generate_office_times():
    """Return times on weekdays only, from about 09:00 to 17:00."""
    times = generate_uniform_times(60_000)
    opening = 9 * HOUR + np.random.default_rng(1).integers(-HOUR // 2, HOUR // 2, 60)[(times - START) // DAY]
    return times[((times - START) // DAY % 7 < 5) & (times % DAY > opening) & (times % DAY < 17 * HOUR)]


def generate_calendar_times(every, first=date(2019, 1, 1), count=40, zone="UTC"):
    """Return 40 rows at each of `count` local midnights, `every` apart."""
    days = pl.date_range(first, date(2100, 1, 1), every, eager=True)[:count]
    return np.repeat(days.cast(pl.Datetime).dt.replace_time_zone(zone).dt.epoch("s").to_numpy(), 40)


def overwrite_times(times, fraction, timestamp):
    """Replace a random `fraction` of `times` by `timestamp`."""
    return np.where(np.random.default_rng(timestamp % 97).random(len(times)) < fraction, timestamp, times)


def drop_days(times, first_day, last_day):
    return times[(times < START + first_day * DAY) | (times >= START + last_day * DAY)]


def sample_training_times(tables, text="1d"):
    """Return the forecast times that training samples for the horizon `text`."""
    horizon = parse_horizon(tables, text)
    return (
        sample_forecast_times(normalize_tables(tables, horizon), horizon, None, np.random.default_rng(0))
        // TICKS_PER_SECOND
    )


def find_complete_times(times, at, horizon=HORIZON):
    """Return the time up to which the log is complete, for each forecast time in `at`."""
    return find_complete_until(build_tables(times), horizon, np.atleast_1d(at) * TICKS_PER_SECOND) // TICKS_PER_SECOND


def resolve_time(times, at=None, trained_until=START + 20 * DAY, **options):
    """Return the forecast time that prediction uses for a log with these `times`."""
    reference = SimpleNamespace(horizon=HORIZON, end=trained_until * TICKS_PER_SECOND)
    report = validate_tables(build_tables(times), HORIZON)
    report.require_valid()
    return resolve_forecast_time(reference, report, at, **options) // TICKS_PER_SECOND


ORDINARY_LOGS = {
    "steady": generate_uniform_times,
    "sparse": lambda: generate_uniform_times(150),
    "daily": generate_daily_times,
    "office hours": generate_office_times,
    "working days": lambda: generate_office_times() // DAY * DAY,
    "daylight saving": lambda: generate_calendar_times("1d", count=500, zone="America/Los_Angeles"),
    "growing": lambda: START + np.repeat(np.arange(14), 2 ** np.arange(14)) * DAY,
}


@pytest.mark.parametrize("log_type", ORDINARY_LOGS)
def test_ordinary_log_is_unchanged_and_complete(log_type, caplog):
    times = ORDINARY_LOGS[log_type]()
    tables = build_tables(times)
    assert normalize_tables(tables, HORIZON) is tables
    assert resolve_time(times, trained_until=times[0]) == times[-1]
    assert len(sample_training_times(tables)) >= (times[-1] - times[0]) // DAY - 3
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    later_times = np.arange(times[0] + 8 * DAY, times[-1], HOUR)  # after a full week of history
    incomplete_times = later_times[find_complete_times(times, later_times) != later_times]
    assert len(incomplete_times) == (log_type == "daylight saving")  # the first 25-hour day cannot be predicted


def test_nights_and_weekends_are_not_outages_under_a_short_horizon():
    times = generate_office_times()
    assert np.ptp(np.diff(sample_training_times(build_tables(times), "1h"))) == 0
    later_times = np.arange(START + 8 * DAY, times[-1], 600)
    assert (find_complete_times(times, later_times, HOUR * TICKS_PER_SECOND) == later_times).mean() > 0.995


@pytest.mark.parametrize("dates", [False, True])
@pytest.mark.parametrize("fraction", [0.02, 0.3, 0.9])
@pytest.mark.parametrize("placeholder", PLACEHOLDERS)
def test_placeholder_dates_are_rejected_and_described(placeholder, fraction, dates):
    times = overwrite_times(generate_uniform_times(), fraction, PLACEHOLDERS[placeholder])
    count = (times == PLACEHOLDERS[placeholder]).sum()
    with pytest.raises(InputError, match=rf"{count:,} action\(s\) at .*such as user .*placeholders"):
        sample_training_times(build_tables(times, dates))


def test_placeholders_at_both_ends_of_a_small_integer_log_are_rejected():
    periods = overwrite_times(overwrite_times(np.repeat(np.arange(1, 31), 10), 0.02, 9999), 0.02, -9999)
    with pytest.raises(InputError, match=r"at -9999 .* and .* at 9999 "):
        sample_training_times(build_tables(periods), "1")


@pytest.mark.parametrize("outlier", [START + 400 * DAY, 253402300799, 0])
def test_outlier_time_is_excluded_from_the_log_span(outlier):
    times = generate_uniform_times()
    tables = normalize_tables(build_tables([*times, outlier]), HORIZON)
    assert find_log_span(tables, HORIZON) == (times[0] * TICKS_PER_SECOND, times[-1] * TICKS_PER_SECOND)
    assert normalize_tables(tables, HORIZON) is tables


def test_few_undated_adoptions_are_kept_without_changing_item_launch_times():
    times = generate_uniform_times()
    undated = np.where(np.arange(len(times)) % 200 == 50, 0, times)
    clean = build_tables(times).log
    repaired = normalize_tables(build_tables(undated), HORIZON).log
    np.testing.assert_array_equal(repaired.lookup_item, clean.lookup_item)
    np.testing.assert_array_equal(
        repaired.item_time[repaired.item_offsets[:-1]], clean.item_time[clean.item_offsets[:-1]]
    )


def test_future_outlier_does_not_become_the_forecast_time(caplog):
    assert resolve_time([*generate_uniform_times(), 2 * START]) == generate_uniform_times()[-1]
    assert "1 stray" in caplog.text


@pytest.mark.parametrize("generate_times", [generate_uniform_times, generate_daily_times])
@pytest.mark.parametrize("days", [[30], [57], [10, 25, 40], [30, 31, 32]])
def test_training_times_avoid_imports_and_their_aftereffects(generate_times, days):
    times = generate_times()
    for day in days:
        times = overwrite_times(times, 0.3 / len(days), START + day * DAY)
    times = np.sort(times)
    training_days = (sample_training_times(build_tables(times)) - START) / DAY
    for day in days:
        assert not ((training_days >= day - 1) & (training_days < day + 3)).any()
    assert len(np.unique(training_days.astype(int))) > 35
    assert resolve_time(times, START + days[0] * DAY + HOUR) == START + days[0] * DAY + HOUR


def test_many_rows_dated_a_year_before_the_log_are_placeholders():
    with pytest.raises(InputError, match="placeholders"):
        sample_training_times(build_tables(overwrite_times(generate_uniform_times(), 0.05, START - 365 * DAY)))


@pytest.mark.parametrize("days", [(0, 30), (30, 60), (54, 60)])
def test_partly_daily_log_is_rejected_under_a_shorter_horizon(days):
    times = np.where(
        np.isin(generate_uniform_times(), drop_days(generate_uniform_times(), *days)),
        generate_uniform_times(),
        generate_daily_times(),
    )
    with pytest.raises(InputError, match=r"whose times are 1.* apart"):
        sample_training_times(build_tables(times), "1h")


def test_history_imported_at_the_start_of_the_log_is_kept():
    times = np.maximum(generate_uniform_times(), START + 20 * DAY)
    assert START + 24 * DAY <= sample_training_times(build_tables(times))[0] < START + 25 * DAY


@pytest.mark.parametrize("generate_times", [generate_uniform_times, generate_daily_times])
@pytest.mark.parametrize("outages", [[(3, 5)], [(30, 31)], [(50, 55)], [(10, 13), (24, 27), (41, 44)]])
def test_training_times_avoid_outages_and_their_aftereffects(generate_times, outages):
    times = generate_times()
    for outage in outages:
        times = drop_days(times, *outage)
    days = (sample_training_times(build_tables(times)) - START) / DAY
    for first, last in outages:
        assert not ((days > first - 1) & (days < last + min(last - first, 4) - 1.1)).any()
    assert days[0] < 1
    assert np.diff(days).max() < 13


@pytest.mark.parametrize("generate_times", [generate_uniform_times, generate_daily_times])
def test_sparse_rows_do_not_end_an_outage(generate_times):
    times = np.sort([*drop_days(generate_times(), 30, 36), *(START + np.array([31, 32, 32, 33, 35]) * DAY)])
    days = (sample_training_times(build_tables(times)) - START) / DAY
    assert not ((days > 29) & (days < 39)).any()
    assert (days > 44).any()


def test_missing_weekday_is_an_outage_but_a_long_weekend_allows_a_forecast():
    days = (sample_training_times(build_tables(drop_days(generate_office_times(), 30, 31))) - START) / DAY
    assert not ((days > 29) & (days < 32)).any()
    holiday = drop_days(generate_office_times(), 56, 57)
    assert resolve_time(holiday) == holiday[-1]


def test_gaps_stop_neither_training_nor_a_forecast():
    times = generate_uniform_times()
    moved = np.where(times > END - 4 * DAY, times + 365 * DAY, times)
    assert sample_training_times(build_tables(moved))[-1] < END - 5 * DAY
    assert resolve_time(moved, trained_until=moved[-1]) == moved[-1]
    assert resolve_time(drop_days(times, 30, 33)) == times[-1]


@pytest.mark.parametrize("generate_times", [generate_uniform_times, generate_daily_times])
def test_first_rows_after_a_long_closure_are_not_outliers(generate_times):
    times = drop_days(generate_times(), 50, 59)
    times = times[: np.searchsorted(times, START + 59 * DAY) + 90]  # under 1% of the rows
    assert find_log_span(build_tables(times), HORIZON)[1] == times[-1] * TICKS_PER_SECOND


def test_placeholders_and_off_grid_times_of_repeats_are_handled_like_those_of_adoptions():
    times = generate_daily_times()
    row = np.arange(len(times))

    def read_repeats(times):
        return read_tables(None, pl.DataFrame({"user": row % 1000, "item": 0, "time": times}), repeats=True)

    repaired = normalize_tables(read_repeats(times + 777 * (row % 50 == 7)), HORIZON)
    np.testing.assert_array_equal(repaired.events.time, times * TICKS_PER_SECOND)
    with pytest.raises(InputError, match="placeholders"):
        normalize_tables(read_repeats(np.where(row >= 11_000, PLACEHOLDERS["9999"], times)), HORIZON)


@pytest.mark.parametrize("later_rows", [1, 5000])
def test_rows_after_the_forecast_time_change_no_error_or_warning(later_rows, caplog):
    times = generate_uniform_times()
    outcomes = []
    for log in (times, [*times, *(times[:later_rows] + 400 * DAY)]):
        caplog.clear()
        with pytest.raises(InputError, match="is stale") as error:
            resolve_time(log, END + 100 * DAY, max_staleness="2d")
        outcomes.append((str(error.value), resolve_time(log, END + 100 * DAY), caplog.messages))
    assert outcomes[0] == outcomes[1]
    assert "complete only up to" in outcomes[0][2][0]


def test_max_staleness_is_measured_from_the_present(monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: (END + 3 * DAY) * 10**9)
    with pytest.raises(InputError, match="is stale"):
        resolve_time(generate_uniform_times(), max_staleness="2d")
    assert (
        resolve_time(generate_uniform_times(), max_staleness="4d")
        == resolve_time(generate_uniform_times(), max_staleness="1mo")
        == generate_uniform_times()[-1]
    )


def test_late_export_is_complete_until_its_last_row():
    last = generate_uniform_times()[-1]
    forecast_times = last + np.array([400 * DAY, 60, DAY // 2, 0, -70 * DAY])
    assert find_complete_times(generate_uniform_times(), forecast_times).tolist() == [
        last,
        last + 60,
        last,
        last,
        last - 70 * DAY,
    ]
    last = generate_daily_times()[-1]
    assert find_complete_times(generate_daily_times(), last + np.array([DAY // 2, DAY, 3 * DAY])).tolist() == [
        last + DAY // 2,
        last,
        last,
    ]


@pytest.mark.parametrize(("row_count", "hours"), [(12_000, 2), (12_000, 6), (300_000, 16)])
def test_partly_exported_day_is_incomplete(row_count, hours):
    times = generate_uniform_times(row_count)
    today = END - DAY
    assert find_complete_times(times // DAY * DAY, today) == today
    partial = times[times < today + hours * HOUR] // DAY * DAY
    assert find_complete_times(partial, [today, today + HOUR, END + DAY]).tolist() == [today - DAY] * 3
    assert sample_training_times(build_tables(partial))[-1] == today - 2 * DAY
    assert resolve_time(partial) == today


@pytest.mark.parametrize("generate_times", [generate_uniform_times, generate_daily_times, generate_office_times])
def test_find_complete_until_reads_no_later_row(generate_times):
    times = drop_days(drop_days(generate_times(), 22, 25), 43, 44)
    times = times[(times // DAY != START // DAY + 36) | (np.arange(len(times)) % 10 == 0)]
    forecast_times = np.arange(START + DAY, END + 2 * DAY, 29 * HOUR)
    complete_times = find_complete_times(times, forecast_times)
    assert complete_times.tolist() == [find_complete_times(times[times <= at], at)[0] for at in forecast_times]
    assert (complete_times < forecast_times).any()


@pytest.mark.parametrize(
    ("times", "text"),
    [
        (generate_daily_times(), "1d"),
        (generate_calendar_times("1w"), "1w"),
        (generate_calendar_times("2w"), "2w"),
        (generate_calendar_times("1mo"), "1mo"),
        (generate_calendar_times("1mo") - DAY, "1mo"),
        (generate_calendar_times("3mo", date(2010, 3, 15)), "3mo"),
        (generate_calendar_times("1d", count=400, zone="Europe/Berlin"), "1d"),
        (generate_calendar_times("1mo", zone="Europe/Berlin"), "1mo"),
    ],
    ids=["days", "weeks", "two weeks", "months", "month ends", "quarters", "local days", "local months"],
)
def test_few_off_grid_rows_are_snapped_to_the_time_grid(times, text):
    perturbed = times.copy()
    perturbed[7::50] += np.resize([1, -1, 15 * HOUR, 777], len(perturbed[7::50]))
    clean = build_tables(times)
    horizon = parse_horizon(build_tables(times), text)
    repaired = normalize_tables(build_tables(perturbed), horizon)
    assert all(map(np.array_equal, repaired.log, clean.log))
    assert normalize_tables(repaired, horizon) is repaired
    assert normalize_tables(clean, horizon) is clean
    forecast_times = sample_training_times(repaired, text)
    grid_times = np.unique(times)
    window_ends = forecast_times + horizon // TICKS_PER_SECOND
    points_per_window = np.searchsorted(grid_times, window_ends, "right") - np.searchsorted(
        grid_times, forecast_times, "right"
    )
    assert np.isin(forecast_times, grid_times).all()
    assert set(points_per_window) == {1}
    assert len(forecast_times) > 0.85 * len(grid_times)
    with pytest.raises(InputError, match="apart"):
        sample_training_times(repaired, "1h")


@pytest.mark.parametrize(("text", "suggestion"), [("30d", "1mo"), ("4w", "1mo"), ("90d", "3mo")])
def test_horizon_in_days_that_does_not_fit_a_monthly_grid_is_rejected(text, suggestion):
    with pytest.raises(InputError, match=f"`horizon='{suggestion}'`"):
        sample_training_times(build_tables(generate_calendar_times("1mo")), text)


@pytest.mark.parametrize(("text", "months"), [("31d", 1), ("2mo", 2), ("3mo", 3), ("1y", 12)])
def test_every_window_of_a_monthly_log_has_the_same_month_count(text, months):
    tables = build_tables(generate_calendar_times("1mo"))
    grid_times = np.unique(generate_calendar_times("1mo"))
    times = sample_training_times(tables, text)
    ends = times + parse_horizon(tables, text) // TICKS_PER_SECOND
    assert set(np.searchsorted(grid_times, ends, "right") - np.searchsorted(grid_times, times, "right")) == {months}


def test_calendar_month_horizons_follow_the_calendar():
    fine = build_tables(generate_uniform_times())
    monthly = build_tables(generate_calendar_times("1mo"))
    assert [parse_horizon(fine, text) // HORIZON for text in ("1mo", "3 months", "1y", "30d")] == [31, 92, 366, 30]
    days = (2024, 2, 1), (2023, 2, 1, 23), (2024, 1, 31), (2024, 12, 15)
    times = np.array([int(datetime(*day, tzinfo=UTC).timestamp()) * TICKS_PER_SECOND for day in days])
    assert (compute_window_lengths(fine, "1mo", times) / HORIZON).tolist() == [29, 28, 29, 31]
    assert (compute_window_lengths(fine, "1y", times) / HORIZON).tolist() == [366, 365, 366, 365]
    assert set(compute_window_lengths(monthly, "1mo", times)) == {31 * HORIZON}
    assert set(compute_window_lengths(fine, "1d", times)) == {HORIZON}
    with pytest.raises(InputError, match="not dates"):
        parse_horizon(build_tables(np.arange(500)), "1mo")


def test_daily_log_with_one_off_grid_row_gives_the_same_forecast():
    follows = build_scenario().follows
    days = build_scenario().actions.with_columns(pl.col("time") // DAY * DAY)
    moved = days.with_columns(pl.col("time") + (pl.int_range(pl.len()) == len(days) - 1))
    predictions = [
        influence.fit(follows, log, model="count", **FAST_OPTIONS).predict(follows, log) for log in (days, moved)
    ]
    assert predictions[0].equals(predictions[1])
    assert len(predictions[0]) > 1000


def test_monthly_log_trains_and_predicts_by_month():
    month = pl.format("{}mo", (pl.col("time") - START) // DAY)
    follows = build_scenario().follows.drop("time")
    actions = build_scenario().actions.with_columns(time=pl.date(2020, 1, 1).dt.offset_by(month))
    model = influence.fit(follows, actions, model="count", horizon="1mo", max_instances=6000)
    assert model.predict(follows, actions, top=1)["time"][0].day == 1
    assert 0.5 < model.evaluate()["calibration"] < 2


def build_rare_adoptions():
    """Return simulated edges, a few purchases, and views that continue for two days after the last purchase."""
    follows, actions, _ = build_scenario().tables
    rng = np.random.default_rng(0)
    end = actions["time"].max()
    ids = {name: rng.choice(actions[name], 8000) for name in ("user", "item")}
    views = pl.DataFrame(ids | {"time": rng.integers(actions["time"].min(), end + 2 * DAY, 8000), "action": "view"})
    return follows, actions[::8].with_columns(action=pl.lit("buy")), views


def test_log_ends_with_its_last_action_of_any_type():
    follows, buys, views = build_rare_adoptions()
    tables = read_tables(follows, pl.concat([buys, views]), action=["buy"])
    assert find_last_action_time(tables, DAY * 10**6 // 2) == views["time"].max() * 10**6


def test_late_export_is_detected_from_frequent_action_types():
    follows, buys, views = build_rare_adoptions()
    end = views["time"].max()
    typed = read_tables(follows, pl.concat([buys, views]), action=["buy"])
    untyped = read_tables(follows, buys.drop("action"))
    forecast_times = np.array([end + DAY // 2]) * 10**6
    assert find_complete_until(typed, 2 * DAY * 10**6, forecast_times) == end * 10**6
    assert find_complete_until(untyped, 2 * DAY * 10**6, forecast_times) == forecast_times
