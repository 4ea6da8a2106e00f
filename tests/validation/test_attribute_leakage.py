"""Undated attributes that summarize the action log are dropped, and real traits are kept, regardless of their names.

The data are simulated. `total`, `last_seen` and `lifetime` are computed from the whole log and so leak its future.
`activity`, `community`, `topic` and `appeal` are real traits.
"""

from functools import cache

import numpy as np
import polars as pl
import pytest

from influence.data.queries import Queries
from influence.data.reading import read_tables
from influence.data.simulate import DAY, START, simulate
from influence.features.history import build_history_inputs
from influence.features.plan import FeaturePlan

TOTAL = pl.col("total")
LAST = pl.col("last_seen")
LIFETIME = pl.col("lifetime")


@cache
def build_simulation(**simulation_options):
    return simulate(2000, 12_000, 60, seed=2, attributes=True, hindsight=True, **simulation_options)


def plan_features(simulation, users=None, items=None, actions=None, **options):
    """Return the feature settings, which list the attributes that were kept."""
    actions = simulation.actions if actions is None else actions
    return FeaturePlan.from_tables(read_tables(simulation.follows, actions, users, items, **options), DAY).settings


@pytest.mark.parametrize("simulation_options", [{}, {"variety": 3, "homophily": 3}, {"influence": 0, "variety": 2}])
def test_log_summaries_are_dropped_with_a_warning_and_strong_traits_are_kept(simulation_options, caplog):
    simulation = build_simulation(**simulation_options)
    rng = np.random.default_rng(0)
    is_high_activity = pl.col("activity") > pl.col("activity").median()
    users = simulation.users.with_columns(
        is_high_activity=is_high_activity, **{f"noise{index}": rng.random(2000) for index in range(10)}
    )
    settings = plan_features(simulation, users, simulation.items)
    assert set(users.columns) - set(settings.user_attributes) == {"user", "last_seen", "lifetime", "total"}
    assert set(settings.item_attributes) == {"topic", "appeal"}
    assert not any("after" in encoding for encoding in settings.user_attributes.values())
    assert "'lifetime' in the users frame is left out" in caplog.text
    assert "'total' in the items frame" in caplog.text


@pytest.mark.parametrize(
    "leaky_expression",
    [
        START + 30 * DAY - LAST,
        pl.from_epoch(LAST).dt.date(),
        LAST + pl.col("user") * 7919 % (2 * DAY),  # with visits that the log does not hold
        (LAST.median() > LAST).fill_null(True),
        pl.when(LAST.is_not_null(), LAST.lt(LAST.median())).then(pl.lit("cancelled")),
        (LIFETIME / DAY).round(),
        LIFETIME.quantile(0.7) < LIFETIME,
        TOTAL * (1 + pl.col("user") * 7919 % 50 / 100),  # spend, at prices that the log does not hold
        pl.format("tier {}", (TOTAL + 1).log(3).floor() * 7 % 5),
        TOTAL > 0,
    ],
    ids=str,
)
def test_transformed_or_categorical_summary_is_dropped(leaky_expression):
    users = build_simulation().users.select("user", "activity", segment=leaky_expression)
    assert set(plan_features(build_simulation(), users).user_attributes) == {"activity"}


def test_summaries_of_a_longer_log_are_dropped():
    earlier = build_simulation().actions.filter(pl.col("time") < START + 24 * DAY)
    assert set(plan_features(build_simulation(), build_simulation().users, actions=earlier).user_attributes) == {
        "activity",
        "community",
    }


def test_summaries_of_values_and_other_actions_are_dropped_but_a_price_is_kept():
    simulation = build_simulation(browsing=0.5, ratings=1)
    value = pl.col("value")
    views = (pl.col("action") == "view").sum()
    users = simulation.actions.group_by("user").agg(spend=value.sum(), views=views, mean_rating=value.mean())
    items = simulation.actions.group_by("item").agg(stars=value.mean())
    settings = plan_features(simulation, users, items, action="adopt")
    assert not settings.user_attributes
    assert not settings.item_attributes
    price = 0.99 + pl.col("item") * 37 % 101
    paid = build_simulation().actions.with_columns(value=price)
    items = build_simulation().items.select("item", price=price)
    assert set(plan_features(build_simulation(), items=items, actions=paid).item_attributes) == {"price"}


@pytest.mark.parametrize(
    ("items", "rates"), [(200, [0, 5, 27]), (200, [0.02, 0.1, 3]), (1, [0.2, 3, 20]), (8, [0, 1, 4])]
)
def test_trait_that_determines_the_action_rate_is_kept(items, rates):
    rng = np.random.default_rng(0)
    plan = rng.integers(3, size=2000)
    user = np.repeat(np.arange(2000), rng.poisson(np.take(rates, plan)))
    times = START + rng.integers(30 * DAY, size=len(user))
    actions = pl.DataFrame({"user": user, "item": rng.integers(items, size=len(user)), "time": times})
    users = pl.DataFrame({"user": range(2000), "plan": np.take(list("abc"), plan), "rate": np.take(rates, plan)})
    assert set(plan_features(build_simulation(), users, actions=actions).user_attributes) == {"plan", "rate"}


def test_dated_attribute_rows_are_kept():
    assert (
        "total"
        in plan_features(
            build_simulation(), build_simulation().users.with_columns(time=START + 30 * DAY)
        ).user_attributes
    )


def test_single_item_outcome_is_dropped_and_a_trait_is_kept():
    simulation = simulate(5000, 30_000, 1, attributes=True, hindsight=True, variety=2)
    users = simulation.users.select("user", "activity", churned=TOTAL > 0)
    assert set(plan_features(simulation, users, actions=simulation.actions.drop("item")).user_attributes) == {
        "activity"
    }


def test_table_of_only_active_users_is_read_from_their_first_action():
    simulation = build_simulation(influence=0, variety=2)
    tables = read_tables(simulation.follows, simulation.actions, simulation.users.filter(TOTAL > 0)["user", "activity"])
    plan = FeaturePlan.from_tables(tables, DAY)
    time = (START + 10 * DAY) * 10**6
    inputs = build_history_inputs(tables, Queries.from_arrays(np.arange(2000), 0, time), plan)
    names = [feature.name for feature in inputs.features]
    missing = inputs.x[:, names.index("attributes.'activity' missing")]
    adoptions = inputs.x[:, names.index("user.adoptions")]
    np.testing.assert_array_equal(missing == 1, adoptions == 0)
    assert 0.1 < missing.mean() < 0.9


def test_catalog_of_mostly_adopted_items_keeps_its_category():
    """Few items of the old category have no adopter yet, while many of the new category have none."""
    rng = np.random.default_rng(0)
    items = np.arange(6000)
    is_new = items % 2 == 1
    count = np.where(rng.random(6000) < np.where(is_new, 0.5, 0.02), 0, rng.geometric(0.7, 6000))
    item = np.repeat(items, count)
    columns = {
        "user": rng.choice(build_simulation().follows["follower"], len(item)),
        "time": rng.choice(build_simulation().actions["time"], len(item)),
    }
    catalog = pl.DataFrame(
        {"item": items, "category": np.where(is_new, "new", "old"), "sold": np.where(count > 0, "yes", "no")}
    )
    settings = plan_features(build_simulation(), items=catalog, actions=pl.DataFrame(columns | {"item": item}))
    assert set(settings.item_attributes) == {"category"}


def test_dates_tags_text_and_vectors_that_summarize_the_log_are_left_out():
    simulation = build_simulation()
    rng = np.random.default_rng(0)
    user_count = len(simulation.users)
    noise = {name: pl.Series(rng.integers(30, size=user_count)) for name in "abc"}
    churned = pl.when(TOTAL > 2).then(pl.lit("loyal")).otherwise(pl.lit("lapsed"))
    users = simulation.users.with_columns(**noise).select(
        "user",
        last_date=pl.from_epoch("last_seen").dt.to_string("%d %B %Y %H:%M:%S"),
        leaking_tags=pl.format("t{}|{}", "a", churned),
        leaking_text=pl.format("w{} and w{} is {}", "a", "b", churned),
        leaking_vector=pl.format("[{}.5, {}]", "a", TOTAL * 100),
        birthday=pl.format("19{}-01-{}", pl.col("a") + 50, pl.col("b") % 15 + 10),
        tags=pl.format("t{}|{}", "a", "community"),
        text=pl.format("w{} and w{} in {}", "a", "b", "community"),
        vector=pl.format("[{}.5, {}, {}]", "a", "c", pl.col("activity") * 100),
    )
    assert set(plan_features(simulation, users).user_attributes) == {"birthday", "tags", "text", "vector"}
