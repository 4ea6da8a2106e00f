"""`features` writes what the model reads in `predict`, in query order and as of each query's time."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from influence.data.simulate import DAY, START
from influence.errors import InputError
from influence.inference import feature_export
from tests.helpers.scenario import build_scenario, sample_queries, train_model

KEY_COLUMNS = ["user", "item", "time", "candidate"]
END = START + 30 * DAY


def sample_mixed_queries(days):
    """Return shuffled queries on several days, with a duplicate, an unknown user and an unknown item."""
    queries = pl.concat(sample_queries(60, seed=day, day=day) for day in days)
    first = queries.head(1)
    extra_rows = [first, first.with_columns(user=pl.lit("new")), first.with_columns(item=pl.lit("new"))]
    return pl.concat([queries, *extra_rows]).sample(fraction=1, shuffle=True, seed=0)


def test_features_are_the_models_input_also_after_a_spike(monkeypatch):
    forecaster = train_model("gbdt")
    follows, actions, users = build_scenario().tables
    rng = np.random.default_rng(0)
    # The usual rate continues for 10 days, and as many rows again arrive in one hour, shortly before day 38.
    times = np.append(END + rng.integers(10 * DAY, size=500), END + 8 * DAY - 7200 + rng.integers(3600, size=500))
    later_actions = sample_queries(len(times)).with_columns(time=times)
    tables = forecaster.read(follows, pl.concat([actions, later_actions]), users)
    predictor = forecaster.predictors.get_predictor(tables)
    assert predictor.history.get_tables(tables.time_encoding.parse_time(START + 38 * DAY)) is not predictor.tables
    queries = sample_mixed_queries([20, 38])
    monkeypatch.setattr(feature_export, "EXPORT_CHUNK_SIZE", 50)
    features = forecaster.features(tables, queries=queries)
    predictions = forecaster.predict(tables, queries=queries)  # This also fills the cache of the drift correction.
    assert_frame_equal(features.select("user", "item", "time"), predictions.select("user", "item", "time"))
    assert features["candidate"].to_list() == (predictions["status"] != "adopted").to_list()

    model = forecaster.run.main_model.model
    predict_logits = model.predict_logits
    recorded_inputs = []
    monkeypatch.setattr(model, "predict_logits", lambda x: recorded_inputs.append(x) or predict_logits(x))
    forecaster.predict(tables, queries=queries)
    assert features.columns == KEY_COLUMNS + [feature.name for feature in recorded_inputs[0].features]
    exported = features.filter("candidate").sort("time", maintain_order=True).drop(KEY_COLUMNS).to_numpy()
    np.testing.assert_array_equal(exported, np.concatenate([inputs.x for inputs in recorded_inputs]))


def test_later_rows_change_no_feature():
    follows, actions, users = build_scenario().tables
    time = START + 29 * DAY
    later_time = pl.lit(END - 60, pl.Int64)
    queries = sample_mixed_queries([10, 29])
    later_actions = sample_queries(40).with_columns(user=pl.lit("new"), time=later_time)
    later_actions = pl.concat([later_actions, later_actions.head(1).with_columns(item=pl.lit("new"))])
    later_edges = follows.head(40).with_columns(follower=pl.lit("new"), time=later_time)
    forecaster = train_model("gbdt")
    earlier = forecaster.features(follows, actions.filter(pl.col("time") <= time), users, queries=queries)
    later_tables = pl.concat([follows, later_edges]), pl.concat([actions, later_actions]), users
    assert_frame_equal(forecaster.features(*later_tables, queries=queries), earlier, check_exact=True)
    appended = forecaster.read(follows, actions, users).append(later_actions, later_edges)
    assert_frame_equal(forecaster.features(appended, queries=queries), earlier, check_exact=True)
    assert repr(appended) == repr(forecaster.read(*later_tables))


def test_features_are_finite_with_missing_attributes_and_unknown_ids():
    follows, actions, users = build_scenario().tables
    users = users.with_columns(pl.when(pl.int_range(pl.len()) % 20 > 0).then(pl.col("age", "plan")))
    features = train_model("gbdt").features(follows, actions, users, queries=sample_mixed_queries([1, 20]))
    assert np.isfinite(features.drop(KEY_COLUMNS).to_numpy()).all()


def test_command_writes_labels_and_documented_transforms(cli, files, tmp_path):
    queries = sample_mixed_queries([10, 20, 29])
    queries.write_csv(tmp_path / "queries.csv")
    flags = "--queries", tmp_path / "queries.csv", "--labels", "--out", tmp_path / "features.parquet"
    assert cli("features", files.run, *files.flags, *flags).code == 0
    features = pl.read_parquet(tmp_path / "features.parquet")

    actions = build_scenario().actions
    adoption_times = {(user, item): time for user, item, time in actions.select("user", "item", "time").rows()}
    expected_labels = []
    for user, item, time in queries.rows():
        adoption_time = adoption_times.get((user, item), np.inf)
        is_known = time < adoption_time and time + 2 * DAY <= END
        expected_labels.append(adoption_time <= time + 2 * DAY if is_known else None)
    assert set(expected_labels) == {True, False, None}
    assert features["label"].to_list() == expected_labels
    counts = [len(actions.filter(pl.col("time") <= time, user=user)) for user, _, time in queries.rows()]
    np.testing.assert_allclose(features["user.adoptions"], np.log1p(counts), rtol=1e-6)


def test_invalid_requests_are_rejected(files, tmp_path):
    tables = build_scenario().tables
    queries = sample_queries(50)
    with pytest.raises(InputError, match="no history features"):
        train_model("count").features(*tables, queries=queries, out=tmp_path / "features.parquet")
    with pytest.raises(InputError, match="the right way round"):
        train_model("gbdt").features(*tables, queries=queries.rename({"user": "item", "item": "user"}))
    assert list(tmp_path.iterdir()) == []
    queries.write_csv(tmp_path / "queries.csv")
    with pytest.raises(InputError, match=r"queries\.csv"):
        train_model("gbdt").features(*tables, queries=tmp_path / "queries.csv", out=tmp_path / "queries.csv")
    assert pl.read_csv(tmp_path / "queries.csv").equals(queries)
