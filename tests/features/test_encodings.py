"""Fitted attribute encodings: their vectors against scikit-learn's, their use of the training period, and storage."""

import copy
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from scipy.sparse import csr_array
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics.pairwise import cosine_similarity

import influence
from influence.data.attribute_types import convert_lists_to_json
from influence.data.reading import read_tables
from influence.data.simulate import DAY, START
from influence.features import screening, vectorizers
from influence.features.encodings import fit_attribute_encodings, get_row_vectors
from influence.features.vectorizers import compute_row_vectors, fit_vectorizer
from tests.helpers.scenario import build_scenario


@pytest.fixture(autouse=True)
def keep_random_attributes(monkeypatch):
    monkeypatch.setattr(screening, "MIN_PAIRS", np.inf)


def generate_titles(count, seed=0):
    rng = np.random.default_rng(seed)
    return pl.Series("title", [" ".join(f"word{number}" for number in rng.zipf(1.3, 5)) for _ in range(count)])


def fit_encoding(cells, **encoding):
    return encoding | {"arrays": fit_vectorizer(cells, encoding)}


def compute_similarities(vectors):
    matrix = csr_array((vectors.weight, vectors.dimension, vectors.offsets))
    return (matrix @ matrix.T).toarray()


def test_text_vectors_match_tf_idf():
    titles = generate_titles(60)
    vectors = compute_row_vectors(titles, fit_encoding(titles, type="text"))
    expected = cosine_similarity(TfidfVectorizer(binary=True).fit_transform(titles))
    np.testing.assert_allclose(compute_similarities(vectors), expected, atol=1e-6)
    shared = TfidfVectorizer(binary=True, min_df=2).fit(titles).get_feature_names_out()
    vectorizer = TfidfVectorizer(binary=True)
    matrix = vectorizer.fit_transform(titles).toarray()[:, np.isin(vectorizer.get_feature_names_out(), shared)]
    np.testing.assert_allclose(vectors.density, (matrix @ matrix.T).mean(1), atol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(vectors.components, axis=0), np.linalg.svd(matrix)[1][:8], rtol=0.01)


def test_numeric_vectors_match_principal_components():
    values = np.random.default_rng(0).normal(5, np.arange(1, 41), (200, 40))
    cells = convert_lists_to_json(pl.Series(values))
    vectors = compute_row_vectors(cells, fit_encoding(cells, type="vector", length=40))
    expected = cosine_similarity(PCA(vectorizers.MAX_DIMENSIONS, svd_solver="full").fit_transform(values))
    np.testing.assert_allclose(compute_similarities(vectors), expected, atol=1e-5)


@pytest.mark.parametrize("attribute_type", ["text", "tags", "category"])
def test_unseen_tokens_match_each_other_and_change_no_other_row(attribute_type):
    cells = pl.concat([generate_titles(30)] * 2)
    encoding = fit_encoding(cells, type=attribute_type, delimiter=" ")
    similarities = compute_similarities(compute_row_vectors(cells, encoding))
    later_cells = pl.concat([pl.Series("title", ["a", "a", "z", None]), cells])
    later_similarities = compute_similarities(compute_row_vectors(later_cells, encoding))
    np.testing.assert_array_equal(later_similarities[4:, 4:], similarities)
    np.testing.assert_allclose(later_similarities[:4, :4], [[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]])
    assert not len(compute_row_vectors(cells.clear(3), encoding).weight)


def test_long_text_keeps_a_bounded_number_of_words_with_fitted_ones_first():
    encoding = fit_encoding(generate_titles(60), type="text")
    vectors = compute_row_vectors(
        pl.Series([" ".join(f"new{index}" for index in range(300)) + " word2", "word2"]), encoding
    )
    assert np.diff(vectors.offsets).tolist() == [vectorizers.MAX_ROW_TOKENS, 1]
    assert compute_similarities(vectors)[0, 1] > 0


@pytest.mark.parametrize(
    ("attribute_type", "cells"),
    [("category", ["a", "b"]), ("category", ["a", "a"]), ("text", []), ("vector", ["[1, 2]"] * 3), ("vector", [])],
)
def test_values_without_shared_structure_get_no_vectors(attribute_type, cells):
    assert fit_vectorizer(pl.Series(cells, dtype=pl.String), {"type": attribute_type, "length": 2}) is None


def build_items(count=24):
    return pl.DataFrame({"item": [f"i{index}" for index in range(count)], "title": generate_titles(count)})


def test_rows_outside_the_training_period_are_not_fitted_and_types_are_logged(caplog):
    actions = build_scenario().actions
    items = build_items()
    with caplog.at_level(logging.INFO, "influence"):
        expected = fit_attribute_encodings(read_tables(None, actions, items=items), "item")
    assert "item attributes: 'title' (text)" in caplog.text
    later_rows = items.with_columns(title=generate_titles(24, seed=1), time=START + 99 * DAY)
    with_unused_rows = pl.concat([build_items(40), later_rows], how="diagonal")
    assert fit_attribute_encodings(read_tables(None, actions, items=with_unused_rows), "item") == expected
    assert fit_attribute_encodings(read_tables(None, actions, items=later_rows.drop("time")), "item") != expected


def test_appending_actions_reuses_the_vectors_and_appending_items_does_not():
    tables = read_tables(None, build_scenario().actions, items=build_items())
    encoding = fit_attribute_encodings(tables, "item")["title"]
    vectors = get_row_vectors(tables.item_attributes, "title", encoding)
    tables = tables.append({"user": "u1", "item": "a new item", "time": START + DAY})
    assert get_row_vectors(tables.item_attributes, "title", encoding) is vectors
    tables = tables.append(items={"item": "a new item", "title": "word1"})
    assert len(get_row_vectors(tables.item_attributes, "title", encoding).density) == 25


def test_vectorizing_an_appended_table_does_not_block_queries_on_the_old_one():
    tables = read_tables(None, build_scenario().actions, items=build_items())
    old_table = tables.item_attributes
    new_table = tables.append(items={"item": "a new item", "title": "word1"}).item_attributes
    with ThreadPoolExecutor(1) as executor:
        result = new_table.get_derived("key", lambda: executor.submit(old_table.get_derived, "key", list).result(10))
    assert result == []
    assert copy.deepcopy(old_table).get_derived("key", dict) == {}


def test_saved_run_predicts_the_same_without_importing_scikit_learn(tmp_path):
    scenario = build_scenario()
    rng = np.random.default_rng(0)
    items = build_items(30).with_columns(
        embedding=convert_lists_to_json(pl.Series(rng.normal(size=(30, 3)))),
        released=pl.Series(np.datetime64("1960-01-01") + rng.integers(9999, size=30)),
    )
    model = influence.fit(
        actions=scenario.actions, users=scenario.users, items=items[:24], model="gbdt", horizon="2d", max_instances=3000
    )
    model.save(tmp_path / "run")
    assert influence.load(tmp_path / "run").run.input_builder.feature_plan == model.run.input_builder.feature_plan
    queries = scenario.users[:9, :1].join(items.select("item", time=START + 20 * DAY), how="cross")
    tables = {"actions": scenario.actions, "users": scenario.users, "items": items, "queries": queries}
    for name, table in tables.items():
        table.write_csv(tmp_path / f"{name}.csv")
    script = (
        "import sys, influence;"
        f"influence.load('run').predict(**{ {name: f'{name}.csv' for name in tables} }, out='scores.parquet');"
        "assert 'sklearn' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    expected = model.predict(**tables)["probability"]
    np.testing.assert_array_equal(pl.read_parquet(tmp_path / "scores.parquet")["probability"], expected)
