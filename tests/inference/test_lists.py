"""Ranked (user, item) lists, exclusions, explanations and input validation of `predict`, on simulated data.

A pair is exposed if a followee of the user has adopted the item.
"""

import csv
import tracemalloc

import numpy as np
import polars as pl
import pytest

import influence
from influence.data.simulate import DAY, START
from influence.inference import lists
from influence.retrieval import candidates, top_k
from tests.helpers.scenario import FAST_OPTIONS, build_scenario, sample_queries, train_model

END_TIME = 30 * DAY + START


def predict_scenario(**arguments):
    return train_model().predict(*build_scenario().tables, **arguments)


@pytest.fixture(scope="module")
def exposed_list():
    return predict_scenario(among="exposed")


@pytest.fixture(scope="module")
def full_list():
    return predict_scenario()


def get_pairs(frame):
    return frame.select("user", "item").rows()


def test_full_list_ranks_all_unadopted_pairs_and_matches_query_scores(full_list, exposed_list):
    follows, actions, _ = build_scenario().tables
    forecast_time = actions["time"].max()
    exposures = follows.filter(pl.col("time") <= forecast_time).join(actions, left_on="followee", right_on="user")
    assert sorted(get_pairs(exposed_list)) == sorted(
        set(exposures.select("follower", "item").rows()) - set(get_pairs(actions))
    )
    assert len(set(get_pairs(full_list)) | set(get_pairs(actions))) == len(full_list) + len(actions) == 400 * 24
    assert set(get_pairs(full_list.filter(status="exposed"))) == set(get_pairs(exposed_list))
    assert full_list.columns == ["user", "item", "time", "probability", "status"]
    assert full_list["probability"].is_sorted(descending=True)
    assert set(full_list["time"]) == {forecast_time}
    query_predictions = predict_scenario(queries=full_list.select("user", "item", "time"))
    np.testing.assert_allclose(query_predictions["probability"], full_list["probability"], rtol=1e-4)
    assert query_predictions["status"].equals(full_list["status"])


def test_top_per_user_item_and_exclude_filter_the_full_list(full_list):
    assert get_pairs(predict_scenario(top=25)) == get_pairs(full_list)[:25]
    capped = full_list.filter(pl.int_range(pl.len()).over("user") < 2)
    assert get_pairs(predict_scenario(per_user=2)) == get_pairs(capped)
    assert get_pairs(predict_scenario(per_user=2, top=300)) == get_pairs(capped)[:300] != get_pairs(full_list)[:300]
    assert set(get_pairs(predict_scenario(item=["i3", "i5"]))) == {
        pair for pair in get_pairs(full_list) if pair[1] in ("i3", "i5")
    }

    ranked_pairs = get_pairs(full_list)
    exclude = pl.DataFrame(
        [(ranked_pairs[0][0], None), ranked_pairs[1], ("nobody", None)], ["user", "item"], orient="row"
    )
    assert (
        get_pairs(predict_scenario(top=20, exclude=exclude))
        == [pair for pair in ranked_pairs if pair[0] != ranked_pairs[0][0] and pair != ranked_pairs[1]][:20]
    )
    with pytest.raises(influence.InputError, match="none of the users in `exclude`"):
        predict_scenario(top=20, exclude=pl.DataFrame({"user": ["someone@example.org"]}))
    with pytest.raises(influence.InputError, match="none of the items in `exclude`"):
        predict_scenario(top=20, exclude=[(ranked_pairs[0][0], "Item 7")])
    assert get_pairs(predict_scenario(top=9, exclude=[ranked_pairs[0][0].upper(), "u399"])) == get_pairs(
        predict_scenario(top=9, exclude=[ranked_pairs[0][0], "u399"])
    )
    assert "followee" not in predict_scenario(exclude=exclude).columns  # attribution costs more than ranking


@pytest.mark.parametrize("item_ids", [np.array(["i3", "i5"]), pl.Series(["i5", "i3", "i3"]), (f"i{k}" for k in (3, 5))])
def test_ids_accept_any_iterable_and_limits_any_integral_number(item_ids):
    assert predict_scenario(item=item_ids, top=10.0, per_user=np.int8(1)).equals(
        predict_scenario(item=["i3", "i5"], top=10, per_user=1)
    )


@pytest.mark.parametrize(
    "arguments", [{"top": "5"}, {"top": 2.5}, {"per_user": 10**30}, {"item": []}, {"item": [[1, 2]]}, {"among": "all"}]
)
def test_invalid_list_arguments_are_rejected(arguments):
    with pytest.raises(influence.InputError, match=f"`{next(iter(arguments))}` is"):
        predict_scenario(**arguments)


def test_exclusions_with_mismatched_id_format_are_rejected_despite_one_match(full_list):
    first_user, *other_users = full_list["user"].unique(maintain_order=True)[:6]
    with pytest.raises(influence.InputError, match="spelled unlike the tables'"):
        predict_scenario(top=9, exclude=[first_user, *(user.replace("u", "user_") for user in other_users)])
    wildcard_rows = [(first_user, "i3"), *zip(other_users, ["*", "ALL", "NA", "None", "n/a"], strict=True)]
    assert get_pairs(predict_scenario(top=50, exclude=wildcard_rows)) == get_pairs(
        predict_scenario(top=50, exclude=[wildcard_rows[0], *zip(other_users, [None] * 5, strict=True)])
    )
    assert get_pairs(predict_scenario(top=9, exclude=[first_user, "gone", "gone too"])) == get_pairs(
        predict_scenario(top=9, exclude=[first_user])
    )


@pytest.mark.parametrize("new_id", [{"user": "newcomer"}, {"item": "sequel"}])
def test_list_for_new_ids_is_accepted_as_exclusions(new_id, tmp_path):
    predict_scenario(top=3, **new_id, out=tmp_path / "sent.csv")
    assert get_pairs(predict_scenario(top=3, exclude=tmp_path / "sent.csv")) == get_pairs(predict_scenario(top=3))
    assert (
        get_pairs(predict_scenario(top=3, **new_id, exclude=tmp_path / "sent.csv"))
        == get_pairs(predict_scenario(top=6, **new_id))[3:]
    )


def test_extra_table_beside_loaded_tables_is_rejected():
    with pytest.raises(influence.InputError, match="append"):
        train_model().predict(train_model().read(*build_scenario().tables), build_scenario().actions, top=1)


def test_output_cannot_overwrite_loaded_or_appended_input(tmp_path, monkeypatch):
    follows, actions, users = build_scenario().tables
    (tmp_path / "log").mkdir()
    actions[:-5].write_parquet(tmp_path / "log/old.parquet")
    actions[-5:].write_parquet(tmp_path / "new.parquet")
    monkeypatch.chdir(tmp_path)
    model = influence.fit(follows, "log", users, model="count", **FAST_OPTIONS)
    tables = model.read(follows, "log", users).append("new.parquet")
    monkeypatch.chdir("log")
    for output_path in ("old.parquet", "../new.parquet"):
        with pytest.raises(influence.InputError, match="input"):
            model.predict(tables, top=1, out=output_path)
    with pytest.raises(influence.InputError, match="inside the input"):
        model.save("run")


def test_queries_without_known_users_are_rejected():
    swapped = sample_queries().select(user="item", item="user", time="time")
    for queries in (swapped[:2], sample_queries().with_columns(user="x" + pl.col("user"))):
        with pytest.raises(influence.InputError, match="no user in `queries` is in the tables"):
            predict_scenario(queries=queries)


def test_column_mapping_applies_to_queries_and_exclusions(cli, files, tmp_path):
    user, item = get_pairs(predict_scenario(top=1))[0]
    (tmp_path / "q.csv").write_text(f"user,item,time,asof\n{user},{item},{END_TIME - DAY},{END_TIME}\n")
    (tmp_path / "e.csv").write_text(f"account,product\n{user},{item}\n")
    command = "predict", files.run, *files.flags, "--out", tmp_path / "s.csv", "--column"
    assert cli(*command, "queries.time=asof", "--queries", tmp_path / "q.csv").code == 0
    assert pl.read_csv(tmp_path / "s.csv")["time"].to_list() == [END_TIME]
    assert (
        cli(*command, "exclude.user=account", "--column", "exclude.item=product", "--exclude", tmp_path / "e.csv").code
        == 0
    )
    remaining_pairs = get_pairs(pl.read_csv(tmp_path / "s.csv"))
    assert (user, item) not in remaining_pairs
    assert user in dict(remaining_pairs)


def test_order_is_preserved_across_blocks_and_external_sort(exposed_list, monkeypatch):
    monkeypatch.setattr(candidates, "BLOCK_PAIRS", 500)
    monkeypatch.setattr(top_k, "BLOCK_ROWS", 300)
    monkeypatch.setattr(top_k, "PIVOT_STRIDE", 16)
    for arguments, rows in (({}, len(exposed_list)), ({"top": 40}, 40)):
        chunked = predict_scenario(among="exposed", **arguments)
        np.testing.assert_allclose(chunked["probability"], exposed_list["probability"][:rows], rtol=1e-4)
    assert sorted(get_pairs(predict_scenario(among="exposed"))) == sorted(get_pairs(exposed_list))


def test_unlimited_list_contains_exposed_and_top_unexposed_pairs(full_list, exposed_list, monkeypatch):
    monkeypatch.setattr(lists, "LONG_LIST_ROWS", 700)
    assert get_pairs(predict_scenario())[:700] == get_pairs(predict_scenario(top=700)) == get_pairs(full_list)[:700]
    assert (
        set(get_pairs(predict_scenario()))
        == set(get_pairs(exposed_list)) | set(get_pairs(full_list)[:700])
        != set(get_pairs(exposed_list))
    )


@pytest.mark.parametrize(("top", "per_user"), [(None, None), (100, None), (None, 1)])
def test_ranking_memory_does_not_grow_with_candidate_count(top, per_user, monkeypatch):
    monkeypatch.setattr(top_k, "BLOCK_ROWS", 10_000)

    def measure_peak_memory(block_count):
        def generate_blocks():
            for item in range(block_count):
                block = np.empty(10_000, top_k.SCORED_PAIR_DTYPE)
                block["cost"] = -np.random.default_rng(item).integers(50, size=10_000)  # many equal scores
                block["pair"] = item << 32 | np.arange(10_000)
                yield block

        tracemalloc.start()
        row_count = 0
        last_row = (-np.inf, 0)
        for block in top_k.sort_scored_blocks(generate_blocks(), top, per_user, None):
            assert not len(block) or last_row < block[0].item()
            row_count += len(block)
            if len(block):
                last_row = block[-1].item()
        assert row_count == (top or 10_000 * (per_user or block_count))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(60) < 3 * measure_peak_memory(6)


def test_followee_column_matches_top_followee_of_explain():
    tables = train_model().read(*build_scenario().tables)
    for user, item, _, probability, _, followee in (
        train_model().predict(tables, top=8, among="exposed").drop_nulls().rows()
    ):
        explanation = train_model().explain(tables, user=user, item=item)
        assert explanation.probability == pytest.approx(probability, rel=1e-4)
        assert explanation.followees.sort("change")["followee"][-1] == followee
        assert explanation.nodes[-1] == user
        assert explanation.active[explanation.nodes.index(followee)]


@pytest.mark.parametrize("name", ["count", "propagation"])
def test_leave_one_out_equals_deleting_the_adoption_for_exposure_only_models(name):
    follows, actions, _ = build_scenario().tables
    user, item, forecast_time, *_ = train_model(name).predict(follows, actions, top=1, among="exposed").row(0)
    for followee, _, ablated_probability, change in (
        train_model(name).explain(follows, actions, user=user, item=item).followees.rows()[:3]
    ):
        ablated_actions = actions.filter((pl.col("user") != followee) | (pl.col("item") != item))
        assert train_model(name).predict(follows, ablated_actions, queries=[(user, item, forecast_time)])[
            "probability"
        ][0] == pytest.approx(ablated_probability)
        assert change > 0


def test_explain_prints_caveat_once_and_writes_plot(cli, files, tmp_path):
    user, item, *_, followee = predict_scenario(top=9).drop_nulls().row(0)
    result = cli("explain", files.run, *files.flags, "--user", user, "--item", item, "--out", tmp_path / "ego.png")
    assert result.code == 0
    assert followee in result.out
    assert result.out.count("not proof of cause") == 1
    assert (tmp_path / "ego.png").read_bytes().startswith(b"\x89PNG")


def test_new_user_scores_higher_with_active_followees_than_with_inactive_ones():
    follows, actions, users = build_scenario().tables
    trending_item = actions.filter(pl.col("time") > END_TIME - DAY)["item"].mode().sort()[0]
    adopters = actions.filter(pl.col("item") == trending_item)["user"][-4:]
    new_edges = follows[:4].with_columns(follower=pl.lit("joiner"), followee=adopters, time=END_TIME - 5 * DAY)
    non_adopters = actions.join(actions.filter(item=trending_item), "user", "anti")["user"].unique().sort()[:4]
    inactive_edges = new_edges.with_columns(follower=pl.lit("loner"), followee=non_adopters)
    extended_follows = pl.concat([follows, new_edges, inactive_edges], how="vertical_relaxed")
    predictions = train_model().predict(
        extended_follows,
        actions,
        users,
        queries=[("joiner", trending_item, END_TIME), ("loner", trending_item, END_TIME)],
    )
    assert predictions["status"].to_list() == ["exposed", "unexposed"]
    assert 0 < predictions["probability"][1] < predictions["probability"][0] < 1


def test_ids_are_escaped_in_csv_and_unchanged_in_parquet(tmp_path):
    names = {"u0": "=1+1", "u1": "<script>", "u2": "007", "u3": "@x", "i1": "+cmd"}
    follows, actions, _ = (table.with_columns(pl.col(pl.String).replace(names)) for table in build_scenario().tables)
    model = influence.fit(follows, actions, model="count", **FAST_OPTIONS)
    queries = [(user, "+cmd", END_TIME) for user in ("=1+1", "<script>", "007", "@x")]
    for name in ("s.csv", "s.parquet"):
        model.predict(follows, actions, queries=queries, out=tmp_path / name)
    assert pl.read_parquet(tmp_path / "s.parquet").select("user", "item", "time").rows() == queries
    rows = list(csv.reader((tmp_path / "s.csv").read_text().splitlines()))[1:]
    assert [row[:2] for row in rows] == [[user, "'+cmd"] for user in ("'=1+1", "<script>", "007", "'@x")]


def test_integer_ids_and_datetimes_keep_their_types():
    simulation = influence.simulate(200, 2000, 12)
    actions = simulation.actions.with_columns(pl.from_epoch("time").dt.replace_time_zone("UTC")).to_pandas()
    top = influence.fit(simulation.follows.to_pandas(), actions, **FAST_OPTIONS).predict(
        simulation.follows, actions, top=5
    )
    assert top["user"].dtype.is_integer()
    assert top["item"].dtype.is_integer()
    assert top["followee"].dtype.is_integer()
    assert top["time"][0] == actions["time"].max()


@pytest.mark.parametrize("name", ["temporal", "gat"])
def test_single_query_memory_does_not_grow_with_graph_size(name):
    def measure_peak_memory(extra_user_count):
        follows, actions, users = build_scenario().tables
        extra_edges = pl.select(k=pl.int_range(extra_user_count)).select(
            follower=pl.format("far{}", "k"), followee=pl.format("far{}", pl.col("k") + 1)
        )
        extra_actions = extra_edges.select(
            user="follower", item=pl.lit("elsewhere"), time=START + pl.int_range(pl.len()) * (30 * DAY) // pl.len()
        )
        tables = train_model(name).read(
            pl.concat([follows, extra_edges], how="diagonal"), pl.concat([actions, extra_actions]), users
        )
        first_result = train_model(name).predict(tables, queries=sample_queries(1))
        tracemalloc.start()
        assert train_model(name).predict(tables, queries=sample_queries(1)).equals(first_result)
        assert first_result["probability"][0] > 0
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(200_000) < measure_peak_memory(10) + 50_000
