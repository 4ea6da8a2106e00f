"""Type inference and parsing of attribute columns."""

from datetime import UTC, date, datetime

import numpy as np
import polars as pl
import pytest

from influence.data.attribute_types import (
    convert_lists_to_json,
    describe_type_mismatch,
    infer_attribute_type,
    parse_date_seconds,
    parse_vectors,
    split_tokens,
)
from influence.errors import ValidationError
from influence.io.time_encoding import TimeEncoding

DATES = TimeEncoding(is_datetime=True)
MARCH_13 = datetime(2024, 3, 13, tzinfo=UTC).timestamp()


def format_cells(template):
    """Return 40 cells. `{0}` is distinct in each, while `{1}` and `{2}` repeat."""
    return pl.Series("x", [template.format(index + 10, index % 5 + 1, index % 7 + 11) for index in range(40)])


def get_tokens(cells, encoding):
    pairs = split_tokens(pl.Series(cells, dtype=pl.String), encoding)
    return [set(pairs.filter(row=row)["token"]) for row in range(len(cells))]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("red mug {0}", "text"),
        ("Toy Story {0} (1995)", "text"),
        ("A mug, which holds {0} cups of tea, and has a lid", "text"),
        ("赤いマグカップ{0}", "text"),
        ("Home and Garden {1}", "category"),
        ("brand{0}", "category"),
        ("${0},500.25", "category"),
        ("10.{1}.{0}.1", "category"),
        ("user{0}@example.org", "category"),
        ("Town{0},Country{1}", "category"),
        ('{{"size":{0}}}', "category"),
        ("Genre{1}|Genre{2}", "tags"),
        ("actor {0}|director {0}", "tags"),
        ("tag {1}, tag {2}", "tags"),
        ("t{1};t{2}", "tags"),
        ('["a{1}", "b{2}"]', "tags"),
        ("['a{1}', 'b{2}']", "tags"),
        ("{{a{1},b{2}}}", "tags"),
        ("[{1}, {2}]", "tags"),
        ("[0, 0, {1}, {2}]", "vector"),
        ("[0.{0}, -1e-{1}]", "vector"),
        ("[ 0.{0} -0.5\n  2. ]", "vector"),
        ("19{0}-0{1}-{2}", "date"),
        ("2024-0{1}-{2}T10:{0}:00+02:00", "date"),
        ("{2}/0{1}/2024", "date"),
    ],
)
def test_type_is_inferred_from_text(template, expected):
    assert infer_attribute_type(format_cells(template), DATES)["type"] == expected


def test_dates_with_an_ambiguous_order_of_day_and_month_follow_the_log_or_are_reported(caplog):
    cells = format_cells("{1}/2/2024")
    assert infer_attribute_type(cells, TimeEncoding(is_datetime=True, day_first=False))["day_first"] is False
    assert not caplog.text
    assert infer_attribute_type(cells, DATES)["type"] == "category"
    assert "'x' is not read as dates, as '1/2/2024' is ambiguous" in caplog.text


def test_numbers_are_dates_only_if_they_and_the_log_are_unix_times():
    assert infer_attribute_type(pl.Series([1.6e12, 1.7e12]), DATES) == {"type": "date", "unit": "ms"}
    assert infer_attribute_type(pl.Series([1.6e12, 1.7e12]), TimeEncoding()) == {"type": "number"}
    assert infer_attribute_type(pl.Series([1e5, 1e9, 1e10]), DATES) == {"type": "number"}


@pytest.mark.parametrize("cells", [[], ["n/a"], ["[]"], ["|"], ["[", "]"], ["[a]", "[]"]])
def test_columns_without_content_are_not_vectors_or_dates(cells):
    assert infer_attribute_type(pl.Series(cells, dtype=pl.String), DATES)["type"] in ("category", "tags")


def test_every_spelling_of_a_list_gives_the_same_tags():
    list_cell = convert_lists_to_json(pl.Series([["Café", "sci fi", None]]))[0]
    cells = [list_cell, '["caf\\u00e9", "Sci Fi"]', "['café', 'sci fi']", '{café,"sci fi"}', "cafe\u0301 | sci fi|"]
    encoding = {"type": "tags", "delimiter": "|"}
    assert get_tokens(cells, encoding) == [{"café", "sci fi"}] * 5
    assert get_tokens(['["a, b", "c\\"d"]', "[]", None, "N/A"], encoding) == [{"a, b", 'c"d'}, set(), set(), set()]
    assert get_tokens([None], encoding) == [set()]


def test_text_is_split_into_distinct_words_and_unspaced_characters():
    assert get_tokens(["Red T-light, red!", "赤いmug", "?"], {"type": "text"}) == [
        {"red", "t", "light"},
        {"赤", "い", "mug"},
        set(),
    ]


@pytest.mark.parametrize("dtype", [pl.List(pl.Float64), pl.Array(pl.Float64, 2)])
def test_vectors_survive_conversion_to_text_exactly(dtype):
    cells = convert_lists_to_json(pl.Series([[1 / 3, -2e-30], None, [np.nan, 1.0]], dtype=dtype))
    expected = [[1 / 3, -2e-30], [np.nan] * 2, [np.nan] * 2]
    np.testing.assert_array_equal(parse_vectors(cells, {"length": 2}), expected)
    assert np.isnan(parse_vectors(cells.clear(2), {"length": 2})).all()


@pytest.mark.parametrize("cell", ["[1, 2, 3]", "[1, x]", "text"])
def test_vector_of_another_length_is_rejected(cell):
    cells = pl.Series("embedding", ["[1, 2]", cell])
    encoding = {"type": "vector", "length": 2}
    with pytest.raises(ValidationError, match="'embedding' holds vectors of 2 numbers"):
        parse_vectors(cells, encoding)
    assert cell in describe_type_mismatch(cells, encoding)
    assert describe_type_mismatch(cells[:1], encoding) is None


@pytest.mark.parametrize(
    "template",
    [
        "0.{0},-1e-05,2.5",
        "0.{0} -1e-05 2.5",
        "(0.{0}, -1e-05, 2.5)",
        "[np.float32(0.{0}), np.float32(-1e-05), np.float32(2.5)]",
    ],
)
def test_every_spelling_of_a_vector_gives_the_same_numbers(template):
    cells = format_cells(template)
    encoding = infer_attribute_type(cells, DATES)
    assert encoding == {"type": "vector", "length": 3}
    assert parse_vectors(cells, encoding)[1].tolist() == [0.11, -1e-5, 2.5]


@pytest.mark.parametrize(
    ("template", "cause"),
    [("[0.{0}, 0.5]", "differ in length"), ("[0.{0} ... 0.5]", "have elements that are not numbers")],
)
def test_numeric_lists_that_are_not_vectors_are_reported(template, cause, caplog):
    infer_attribute_type(pl.concat([format_cells("[{0}, 1]"), format_cells("[{0}]")]), DATES)
    assert not caplog.text
    cells = pl.concat([format_cells(template), format_cells("[0.{0}, 0.5, 0.5]")])
    assert infer_attribute_type(cells, DATES)["type"] == "tags"
    assert f"'x' is read as tags, not as vectors, as its lists {cause}" in caplog.text


def test_dates_of_any_form_are_parsed_and_placeholders_are_missing():
    encoding = {"type": "date", "day_first": True, "date_format": None}
    typed_cells = [pl.Series([value]).cast(str)[0] for value in (date(2024, 3, 13), datetime(2024, 3, 13, tzinfo=UTC))]
    cells = pl.Series([*typed_cells, "13/03/2024", "0000-00-00", "unknown", None])
    assert parse_date_seconds(cells, encoding).to_list() == [MARCH_13] * 3 + [None] * 3
    assert "held dates" in describe_type_mismatch(pl.Series(["soon"]), encoding)
    with pytest.raises(ValidationError, match="holds dates"):
        parse_date_seconds(format_cells("03/13/20{0}"), encoding)


def test_years_and_months_among_dates_mean_their_first_day():
    cells = pl.concat([format_cells(template) for template in ("19{0}", "19{0}-0{1}", "19{0}-0{1}-{2}")])
    encoding = infer_attribute_type(cells, DATES)
    assert encoding["type"] == "date"
    expected = [datetime(1910, 1, 1, tzinfo=UTC), datetime(1911, 2, 1, tzinfo=UTC), datetime(1910, 1, 11, tzinfo=UTC)]
    assert parse_date_seconds(cells, encoding)[[0, 41, 80]].to_list() == [day.timestamp() for day in expected]
    assert infer_attribute_type(format_cells("0{0}{1}"), DATES)["type"] == "category"


def test_date_format_of_the_log_applies_to_attributes():
    cells = pl.Series(["13.03.24"])
    encoding = infer_attribute_type(cells, TimeEncoding(is_datetime=True, date_format="%d.%m.%y"))
    assert parse_date_seconds(cells, encoding).to_list() == [MARCH_13]


def test_dates_with_month_names_are_ordered():
    cells = pl.Series("released", ["05-Mar-1971", "14-Feb-1995", "03-Jan-1998"])
    encoding = infer_attribute_type(cells, TimeEncoding())
    assert encoding["type"] == "date"
    assert parse_date_seconds(cells, encoding).is_sorted()
