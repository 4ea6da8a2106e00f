"""Instances sampled by the forecast and paper protocols, checked against an enumeration of every (user, item, time).

An instance is a labeled (user, item, time) triple; in the forecast protocol it is positive if the user adopts the item
within the horizon. Its weight is its inverse sampling rate, and its offset is the logit shift that sampling causes.
A user is exposed if a followee has adopted the item. Node features are computed from the graph at the snapshot time.
"""

import numpy as np
import polars as pl
import pytest

from influence import InputError
from influence.data.first_seen import compute_user_first_seen_times
from influence.data.log import MAX_TIME
from influence.data.queries import Queries
from influence.data.reading import read_tables
from influence.data.simulate import DAY, START
from influence.models.inputs import InputType
from influence.options import Options
from influence.persistence.serializers import serialize_node_features
from influence.preprocessing.node_features import NodeFeatures
from influence.tasks.forecast import ForecastTask
from influence.tasks.instances import ARRIVAL_STRATA, Instances, Split, Stratum
from influence.tasks.paper import sample_paper_instances
from influence.tasks.registry import build_task
from influence.tasks.sampling import InstanceSampler, SamplingBudget
from influence.tasks.target import FIRST_ADOPTION
from influence.training.fitting import Fitter
from tests.helpers.scenario import build_scenario
from tests.helpers.tables import to_dense_times

SMALL_TASK_ARGUMENTS = {"horizon": "2d", "max_instances": 5000}
TWO_DAYS = 2 * DAY * 10**6  # in microseconds, the time unit of the indexed tables
NO_POSITIVES = Queries.from_arrays(np.empty(0), 0, 0)


def read_scenario_tables(**options):
    follows, actions, _ = build_scenario().tables
    return read_tables(follows, actions, **options)


def read_growing_graph_tables():
    """Return the scenario with its edges' start times spread evenly over the first 20 days."""
    follows, actions, _ = build_scenario().tables
    start_times = START + pl.int_range(pl.len()).shuffle(0) * (20 * DAY) // pl.len()
    return read_tables(follows.with_columns(time=start_times), actions)


def build_forecast_task(tables, horizon, max_instances, seed=0):
    options = Options(horizon=horizon, max_instances=max_instances, seed=seed)
    return ForecastTask.from_tables(tables, options, horizon=tables.time_encoding.parse_duration(horizon))


def sample_with_paper_protocol(tables, **arguments):
    return sample_paper_instances(tables, Options.from_arguments({"protocol": "paper"} | arguments))


def get_candidate_mask(tables, adoption_times, time, horizon):
    """Return bool [users, items]: the user is known and has not adopted, and the item starts by `time + horizon`."""
    is_known_user = compute_user_first_seen_times(tables) <= time
    is_available_item = adoption_times.min(0) <= time + horizon
    return (adoption_times > time) & is_known_user[:, None] & is_available_item


@pytest.fixture(scope="module")
def forecast_task():
    return build_forecast_task(read_scenario_tables(), "2d", 60_000)


def test_labels_strata_and_weights_match_a_full_enumeration(forecast_task):
    tables = forecast_task.tables
    horizon = forecast_task.windows.horizon
    edge_times, adoption_times = to_dense_times(tables)
    true_counts = np.zeros((3, 2))  # [stratum, label]
    weighted_counts = np.zeros((3, 2))
    for time in forecast_task.windows.time:
        is_exposed = (edge_times <= time).astype(np.float32) @ (adoption_times <= time) > 0
        strata = np.where(adoption_times.min(0) > time, Stratum.LAUNCH, is_exposed)
        labels = adoption_times <= time + horizon
        is_candidate = get_candidate_mask(tables, adoption_times, time, horizon)
        np.add.at(true_counts, (strata[is_candidate], labels[is_candidate].astype(int)), 1)

        instances = forecast_task.instances.take(forecast_task.instances.time == time)
        instances = instances.take(~instances.is_in_strata(*ARRIVAL_STRATA))
        pairs = (instances.user, instances.item)
        assert is_candidate[pairs].all()
        assert (instances.label == labels[pairs]).all()
        assert (instances.stratum == strata[pairs]).all()
        instances = instances.take(instances.split < Split.SAME_ITEM)
        np.add.at(weighted_counts, (instances.stratum, instances.label.astype(int)), instances.weight)
    np.testing.assert_allclose(weighted_counts, true_counts, rtol=0.05)
    assert weighted_counts[Stratum.EXPOSED, 1] == true_counts[Stratum.EXPOSED, 1]  # every exposed positive is kept


def test_no_label_window_crosses_into_the_next_split_or_past_the_end_of_the_log(forecast_task):
    instances = forecast_task.instances
    horizon = forecast_task.windows.horizon
    train_times = instances.time[instances.split == Split.TRAIN]
    validation_times = instances.time[instances.split == Split.VALID]
    test_times = instances.time[instances.split == Split.TEST]
    assert train_times.max() + horizon <= validation_times.min()
    assert validation_times.max() + horizon <= test_times.min()
    assert test_times.max() + horizon <= forecast_task.tables.log.time[-1]
    assert min(len(set(times)) for times in (train_times, validation_times, test_times)) >= 3
    positive_counts = np.bincount(instances.split[instances.label & instances.exposed_mask])[: Split.GAP + 1]
    assert 0.14 < positive_counts[Split.TEST] / positive_counts.sum() < 0.2


def test_forecast_times_lie_on_the_logs_time_grid():
    follows, actions, _ = build_scenario().tables
    daily_tables = read_tables(follows.drop("time"), actions.with_columns(pl.col("time") // DAY * DAY))
    forecast_times = build_forecast_task(daily_tables, "1d", 5000).windows.time
    assert not (forecast_times % daily_tables.time_encoding.parse_duration("1d")).any()
    with pytest.raises(InputError, match=r"1d apart.*`horizon`"):
        build_forecast_task(daily_tables, "1h", 5000)


def test_the_phase_of_forecast_times_depends_on_the_seed():
    tables = read_scenario_tables()
    first_times = {build_forecast_task(tables, "2d", 5000, seed).windows.time[0] for seed in range(3)}
    assert len(first_times) == 3


def test_the_snapshot_is_at_the_first_forecast_time_unless_the_graph_is_still_growing():
    options = Options.from_arguments(SMALL_TASK_ARGUMENTS)
    stable_task = build_task(read_scenario_tables(), options)
    assert stable_task.snapshot_time == stable_task.windows.time[0]
    growing_task = build_task(read_growing_graph_tables(), options)
    train_times = growing_task.instances.time[growing_task.instances.split == Split.TRAIN]
    assert growing_task.windows.time[0] < growing_task.snapshot_time < train_times.max()


def test_paper_instances_satisfy_the_papers_filters():
    tables = read_scenario_tables(undirected=True)
    instances = sample_with_paper_protocol(tables, min_degree=5, max_degree=60, min_cascade=90)
    edge_times, adoption_times = to_dense_times(tables)
    event_times = instances.time + 1  # an instance immediately precedes the adoption that defines it
    own_adoption_times = adoption_times[instances.user, instances.item]
    assert (own_adoption_times == np.where(instances.label, event_times, MAX_TIME)).all()

    is_neighbor = edge_times[instances.user] < event_times[:, None]  # [instances, users]
    item_adoption_times = adoption_times[:, instances.item].T  # [instances, users]
    assert ((is_neighbor & (item_adoption_times < event_times[:, None])).sum(1) >= 3).all()
    neighbor_adopts_at_event = (is_neighbor & (item_adoption_times == event_times[:, None])).any(1)
    assert neighbor_adopts_at_event[~instances.label].all()

    degrees = (edge_times < MAX_TIME).sum(1)
    assert 5 <= degrees[instances.user].min() <= degrees[instances.user].max() <= 60

    log = tables.log
    cascade_sizes = (adoption_times < MAX_TIME).sum(0)
    active_counts = [
        ((edge_times[user] < time) & (adoption_times[:, item] < time)).sum()
        for user, item, time in zip(log.user, log.item, log.time, strict=True)
    ]
    has_min_active = np.array(active_counts) >= 3
    is_expected = has_min_active & (cascade_sizes[log.item] >= 90) & np.isin(degrees[log.user], range(5, 61))
    assert instances.label.sum() == is_expected.sum() < has_min_active.sum()


def test_paper_negatives_respect_max_degree_and_cascade_sizes_exclude_isolated_users():
    edges = [("ego", f"hub{hub}") for hub in range(5)]
    edges += [(f"hub{hub}", f"fan{fan}") for hub in range(5) for fan in range(9)]
    edges += [("ego", "small"), ("ego", "first"), ("small", "first")]
    adopters = ["first", "ego", "isolated"]
    actions = [(user, f"i{item}", time) for item in range(80) for time, user in enumerate(adopters, 1)]
    tables = read_tables(edges, actions, undirected=True)
    instances = sample_with_paper_protocol(tables, min_active=1, max_degree=8, max_cascade=2)
    assert tables.users.ids.gather(instances.user[~instances.label]).to_list() == ["small"] * 80


def test_the_paper_recipe_ignores_edge_start_times():
    def compute_fingerprint(tables, **arguments):
        return build_task(tables, Options.from_arguments(arguments)).fingerprint["instances"]

    follows, actions, _ = build_scenario().tables
    dated_tables = read_tables(follows, actions, undirected=True)
    undated_tables = read_tables(follows.drop("time"), actions, undirected=True)
    recipe_fingerprint = compute_fingerprint(dated_tables, recipe="paper")
    assert recipe_fingerprint == compute_fingerprint(undated_tables, protocol="paper")
    assert recipe_fingerprint != compute_fingerprint(dated_tables, protocol="paper")


def test_dropping_edge_start_times_gives_the_validity_intervals_of_an_undated_graph():
    follows, actions, _ = build_scenario().tables
    follows = follows.with_columns(end=pl.when(pl.int_range(pl.len()) == 7).then(pl.col("time") + 10**6))
    actual = read_tables(follows, actions).graph.drop_columns("time")
    expected = read_tables(follows.drop("time"), actions).graph
    np.testing.assert_array_equal(actual.followers.validity_interval, expected.followers.validity_interval)


def test_the_negative_ratio_scales_the_negative_count():
    tables = read_scenario_tables(undirected=True)

    def count_negatives(ratio):
        return (~sample_with_paper_protocol(tables, negative_ratio=ratio).label).sum()

    assert 2.4 < count_negatives(3) / count_negatives(1) < 3.2


@pytest.mark.parametrize("split", ["random", "position", "item", "user"])
def test_paper_splits_have_the_expected_sizes_order_and_grouping(split):
    instances = sample_with_paper_protocol(read_scenario_tables(undirected=True), split=split, min_active=1)
    np.testing.assert_allclose(np.bincount(instances.split) / len(instances.split), [0.75, 0.125, 0.125], atol=0.07)
    is_sorted = (np.diff(instances.split) >= 0).all()
    assert is_sorted == (split == "position")
    for column in ("item", "user"):
        ids = getattr(instances, column)
        has_one_split_per_id = len(set(zip(ids, instances.split, strict=True))) == len(set(ids))
        assert has_one_split_per_id == (split == column)


def test_training_computes_node_features_from_the_graph_at_the_snapshot_time():
    follows, actions, _ = build_scenario().tables
    options = Options.from_arguments(SMALL_TASK_ARGUMENTS | {"dim": 8})
    task = build_task(read_tables(follows, actions), options)
    snapshot_time = task.tables.time_encoding.decode_ticks(np.array([task.snapshot_time]))[0]
    snapshot_follows = follows.filter(pl.col("time") <= snapshot_time)
    assert len(snapshot_follows) < 0.9 * len(follows)

    actual = serialize_node_features(Fitter(task).create_input_builder(options, InputType.EGOS).node_features)
    expected = NodeFeatures.from_tables(read_tables(snapshot_follows, actions), MAX_TIME, options)
    for name, expected_array in serialize_node_features(expected).items():
        np.testing.assert_array_equal(actual[name], expected_array)
    assert task.instances.time[task.select_training_rows((1, 1), uses_node_features=True)].min() >= task.snapshot_time


def test_models_with_node_features_train_on_no_instance_before_the_snapshot():
    task = build_task(read_growing_graph_tables(), Options.from_arguments(SMALL_TASK_ARGUMENTS))
    times_without_features = task.instances.time[task.select_training_rows((1, 1), uses_node_features=False)]
    times_with_features = task.instances.time[task.select_training_rows((1, 1), uses_node_features=True)]
    assert times_without_features.min() < task.snapshot_time <= times_with_features.min()


@pytest.mark.parametrize("max_instances", [3000, 60_000])
def test_weights_and_offsets_correct_for_sampling(max_instances):
    """With `max_instances=3000` most positives are dropped too, which the offsets must account for."""
    tables = read_scenario_tables()
    task = build_forecast_task(tables, "2d", max_instances)
    horizon = task.windows.horizon
    _, adoption_times = to_dense_times(tables)
    labels = []
    for time in task.windows.time:
        is_candidate = get_candidate_mask(tables, adoption_times, time, horizon)
        labels.append(adoption_times[is_candidate] <= time + horizon)
    true_positive_fraction = np.concatenate(labels).mean()

    instances = task.instances.take((task.instances.split <= Split.GAP) & ~task.instances.is_in_strata(*ARRIVAL_STRATA))
    positive_weights = instances.weight[instances.label]
    assert positive_weights.sum() / instances.weight.sum() == pytest.approx(true_positive_fraction, rel=0.15)
    assert (positive_weights.max() > 2) == (max_instances == 3000)
    for is_in_stratum in instances.get_stratum_masks()[: Stratum.REPEAT]:
        positives = instances.take(is_in_stratum & instances.label)
        negatives = instances.take(is_in_stratum & ~instances.label)
        # Sampling multiplies the odds by (negative weight) / (positive weight).
        np.testing.assert_allclose(np.exp(negatives.offset), negatives.weight / positives.weight[0], rtol=1e-5)


def test_a_query_has_the_same_offset_as_a_positive_and_as_a_negative():
    """Otherwise the offset would leak the label, or bias the model where the sampling rate is low."""
    tables = read_scenario_tables()
    sampler = InstanceSampler(tables, TWO_DAYS, FIRST_ADOPTION)
    budget = SamplingBudget(tables.log.time[[500, 900]], exposure_draws=2000, activity_draws=3000)
    positive_rates = np.array([0.5, 0.25, 1])
    negatives = sampler.sample_instances(budget, NO_POSITIVES, positive_rates, np.random.default_rng(0))
    relabeled = sampler.sample_instances(budget, negatives.queries, positive_rates, np.random.default_rng(0))
    np.testing.assert_array_equal(relabeled.offset[relabeled.label], negatives.offset)


def test_negatives_are_sampled_at_the_inverse_of_their_weights():
    tables = read_scenario_tables()
    sampler = InstanceSampler(tables, TWO_DAYS, FIRST_ADOPTION)
    budget = SamplingBudget(tables.log.time[[900]], exposure_draws=800, activity_draws=2500)
    rng = np.random.default_rng(0)
    repeat_count = 100
    chunks = [sampler.sample_instances(budget, NO_POSITIVES, np.ones(3), rng) for _ in range(repeat_count)]
    negatives = Instances.from_chunks(chunks)
    pair_keys = negatives.user * 100 + negatives.item  # there are fewer than 100 items
    _, first_rows, counts = np.unique(pair_keys, return_index=True, return_counts=True)
    expected_counts = repeat_count / negatives.weight[first_rows]
    assert expected_counts.max() > 10 * expected_counts.min()
    for rows in np.array_split(np.argsort(expected_counts), 8):
        assert counts[rows].sum() == pytest.approx(expected_counts[rows].sum(), rel=0.04)
