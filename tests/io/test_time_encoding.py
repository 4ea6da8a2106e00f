"""Parsing and formatting of times and durations by `TimeEncoding`."""

import json
import subprocess
import sys
import time
from dataclasses import asdict
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

from influence.errors import InputError
from influence.io.cells import CellError
from influence.io.time_encoding import TimeEncoding

NOON = 1_709_294_400  # 2024-03-01 12:00:00 UTC


def fit_encoding(*times, **options):
    cells = pl.Series("time", times)
    encoding = TimeEncoding.from_column(cells, **options)
    return encoding.fit_median_tick(encoding.parse_column(cells))


@pytest.mark.parametrize(
    "times",
    [
        [1, 2, 3],
        [-4, 0, 7],
        [0.5, 1.25, 2.000001],
        [NOON + 0.123456],
        *([NOON * 10**exponent + 1] for exponent in (0, 3, 6, 9)),
    ],
)
@pytest.mark.parametrize("convert", [lambda value: value, str])
def test_times_round_trip_exactly(times, convert):
    encoding = fit_encoding(*map(convert, times))
    ticks = encoding.parse_column(pl.Series("time", [convert(value) for value in times]))
    assert encoding.decode_ticks(ticks).equals(pl.Series("time", times), check_dtypes=True)
    assert [encoding.parse_time(encoding.format_time(tick)) for tick in ticks] == ticks.tolist()
    assert TimeEncoding(**json.loads(json.dumps(asdict(encoding)))) == encoding


def test_nanoseconds_with_an_exponent_stay_exact():
    assert fit_encoding(NOON * 10**9).parse_time("1.709294400000000001e18") == NOON * 10**9 + 1


def test_dates_and_unix_seconds_share_ticks():
    noon = datetime.fromtimestamp(NOON, UTC)
    for encoding in (
        fit_encoding(NOON),
        fit_encoding("2024-03-01"),
        fit_encoding(noon),
        fit_encoding(date(2024, 3, 1)),
    ):
        forms = [NOON, str(NOON), float(NOON), noon, "2024-03-01T14:00+02:00", np.datetime64("2024-03-01T12:00")]
        assert {encoding.parse_time(form) for form in forms} == {NOON * 10**6}
        assert (
            encoding.parse_duration("1h")
            == encoding.parse_duration(3600)
            == encoding.parse_duration(timedelta(hours=1))
            == 3600 * 10**6
        )
    assert encoding.decode_ticks(np.array([NOON * 10**6])).item() == noon
    assert encoding.format_time(NOON * 10**6) == "2024-03-01 12:00:00 UTC"


@pytest.mark.parametrize(("exponent", "fraction"), [(0, "01"), (3, "00.001"), (6, "00.000001"), (9, "00.000000001")])
def test_unix_times_are_shown_as_dates(exponent, fraction):
    value = NOON * 10**exponent + 1
    encoding = fit_encoding(value)
    assert encoding.format_time(encoding.parse_time(value)) == f"2024-03-01 12:00:{fraction} UTC"
    assert (
        encoding.format_readable_time(str(value))
        == encoding.format_readable_time(encoding.format_time(encoding.parse_time(value)))
        == "2024-03-01 12:00 UTC"
    )
    for tick in (0, -1, encoding.median_tick + 7):
        assert encoding.parse_time(encoding.format_time(tick)) == tick


def test_plain_numbers_are_not_shown_as_dates():
    assert fit_encoding(17, 18, time_unit="s").format_time(17 * 10**6) == "17"


def test_excel_date_serials_are_named_as_the_cause():
    with pytest.raises(InputError, match="Excel date serials"):
        fit_encoding(45352.5, 45400.25).parse_duration("1d")
    assert fit_encoding(45352.5, 45400.25).parse_duration(1) == 10**6
    assert fit_encoding(45352.5, 45400.25, time_unit="s").parse_duration("1s") == 10**6
    assert fit_encoding(10, 45352, 900_000).parse_duration("1s") == 10**6


@pytest.mark.parametrize("fraction", ["750", "750000", "750000000"])
def test_percent_f_is_a_fraction_after_any_separator(fraction):
    encoding = fit_encoding(f"2024-03-01 12:00:00,{fraction}", date_format="%Y-%m-%d %H:%M:%S,%f")
    assert encoding.median_tick == NOON * 10**6 + 750_000


def test_a_tick_depends_on_no_other_row():
    encoding = fit_encoding(NOON)
    cells = [str(NOON), "1.7e9", f"{NOON}.25", "2024-03-01", "2024-03-01T01:00:00+01:00"]
    assert encoding.parse_column(pl.Series("time", cells)).tolist() == [encoding.parse_time(cell) for cell in cells]


@pytest.mark.parametrize(
    ("text", "seconds"), [("45s", 45), ("90m", 5400), ("1.5h", 5400), ("30d", 2_592_000), ("2 weeks", 1_209_600)]
)
def test_durations_are_parsed_and_formatted(text, seconds):
    for encoding in (fit_encoding(NOON), fit_encoding(283, 100_000_000), fit_encoding(NOON * 1000, time_unit="ms")):
        assert encoding.parse_duration(text) == seconds * 10**6
        assert encoding.parse_duration(encoding.format_duration(seconds * 10**6)) == seconds * 10**6
    assert fit_encoding(NOON * 10**9, time_unit="ns").parse_duration(text) == seconds * 10**9


@pytest.mark.parametrize(("exponent", "unit"), [(3, "ms"), (6, "us"), (9, "ns")])
def test_duration_suffix_requires_unit_for_subsecond_epochs(exponent, unit):
    encoding = fit_encoding(NOON * 10**exponent)
    with pytest.raises(InputError, match=f"`time_unit='{unit}'`"):
        encoding.parse_duration("1h")
    assert encoding.parse_duration(5) == encoding.parse_time(NOON * 10**exponent + 5) - encoding.parse_time(
        NOON * 10**exponent
    )


@pytest.mark.parametrize("text", ["", "soon", "-1h", "0", 0, "1M", "1y", float("nan"), "1e30d", timedelta(-1)])
def test_invalid_durations_are_rejected(text):
    with pytest.raises(InputError, match="duration"):
        fit_encoding(NOON).parse_duration(text)


@pytest.mark.parametrize(
    "value", ["soon", "", "03/04/2024", NOON * 1000, None, pd.NaT, pd.NA, np.datetime64("NaT"), np.nan]
)
def test_invalid_times_are_rejected(value):
    with pytest.raises(InputError, match="`at`"):
        fit_encoding(NOON).parse_time(value)


def test_only_calendar_times_have_a_current_tick():
    assert fit_encoding(1, 2, 3).get_current_tick() is None and fit_encoding(100_000_000).get_current_tick() is None
    for encoding, digits in [(fit_encoding(NOON), 6), (fit_encoding("2001-01-01"), 6), (fit_encoding(NOON * 10**9), 9)]:
        assert encoding.get_current_tick() / 10**digits == pytest.approx(time.time(), abs=600)
        assert encoding.get_ticks_per_day() == 86_400 * 10**digits


def test_light_modules_do_not_import_numba():
    code = "import sys, influence.io.time_encoding, influence.io.output; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_year_and_month_in_six_digits_needs_its_format():
    with pytest.raises(CellError, match="`date_format='%Y%m'`"):
        fit_encoding(202412, 202501)
    encoding = fit_encoding(202412, 202501, date_format="%Y%m")
    assert encoding.parse_time(202501) - encoding.parse_time(202412) == 31 * encoding.get_ticks_per_day()
