"""Render self-contained HTML pages from the Jinja templates in this package: the report on runs, and the backtest.

A report shows the runs' stored test metrics. Given tables, it adds forecasts at the end of the log: growing items and,
with a graph, influencers (if the shuffle test finds peer influence), explained scores and an embedding plot. A user is
exposed to an item if one of their followees has adopted it.
"""

import base64
import re
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import polars as pl

from influence.data.exposure import count_active_followees
from influence.data.tables import Tables
from influence.diffusion.seed_selection import SeedSelector
from influence.errors import InputError, OptionError, replace_keywords_with_flags
from influence.inference.adopters import forecast_adopter_counts
from influence.inference.explanation import Explanation, explain_query
from influence.inference.lists import rank_pairs
from influence.inference.predictor import Predictor
from influence.inference.predictor_factory import PredictorFactory
from influence.inference.shown_attributes import find_item_titles
from influence.io.atomic import write_file_atomically
from influence.io.time_encoding import TimeEncoding
from influence.options import ListOptions
from influence.persistence.run import Run
from influence.reporting import curves, descriptions, labels, text
from influence.reporting.activity_plot import plot_activity
from influence.reporting.drawing import get_color
from influence.reporting.ego_plot import plot_ego_network
from influence.retrieval.candidates import Candidates
from influence.retrieval.heuristics import compute_decayed_counts
from influence.tasks.base import Metrics
from influence.version import __version__

EXAMPLE_COUNT = 4  # explained scores
TRENDING_ITEM_COUNT = 50  # the items with the most recent adoptions, whose adopter counts are forecast
GROWING_ITEM_COUNT = 10  # those of them with the highest forecasts, which are shown
EXPLAINED_ITEM_COUNT = 10  # the trending items among which scores are explained
INFLUENCER_COUNT = 10
LISTED_ANOMALY_COUNT = 10  # the latest, whose messages are shown; the plot marks all
RIVAL_DESCRIPTIONS = {
    "similarity": "Item similarity is a tuned recommender.",
    "frequency": "Own frequency ranks each user's earlier items by their recent actions on them.",
    "rule": "The rule is active users times trending items.",
    "no-graph": "no-graph is the default model without the graph.",
}
METRIC_DESCRIPTIONS = {
    "auc": "how often an adopter outscores a non-adopter; chance is 0.5",
    "same_item_auc": "the same, among candidates for one item at one time",
    "average_precision": "the area under the precision-recall curve",
    "recall_at_1pct": "the fraction of {} in the best-scored 1%",
    "precision_at_1pct": "the fraction of that 1% who adopt",
    "precision": "at the threshold with the best F1 on validation",
    "recall": "at the same threshold",
    "f1": "the harmonic mean of those two",
    "calibration": "predicted over actual {}; 1 is right",
    "coverage": "the fraction of all {} that exposed users made",
}
COMPONENT_DESCRIPTIONS = {
    "user": "how active the user is",
    "item": "the item's size and momentum",
    "co-adoption": "how alike the user's items are to this one",
    "ratios": "the item against those that the user usually adopts",
    "attributes": "the users table",
    "item-attributes": "the items table",
    "affinity": "the user's taste for items with these attributes",
    "user-similarity": "how alike the user's attributes are to the adopters'",
    "item-similarity": "how alike the item's attributes are to those of the user's items",
    "activity": "actions that are not adoptions",
    "values": "the values that the user gives and the item gets",
    "followee-activity": "followees' other actions on the item",
    "followee-values": "the values that followees gave it",
    "followee-tastes": "how alike the followees' items are",
    "two-hop": "adopters two edges away",
    "circle": "the user's position in the network",
    "exposures": "followees who have adopted",
    "newcomers": "the item's adoptions by new users",
    "launches": "the user's adoptions of new items",
    "pair": "the user's earlier actions on this item",
    "user-events": "how often the user acts and returns",
    "item-events": "how often users act on the item and return to it",
}
SLICE_DESCRIPTIONS = {
    "new_users": "had adopted nothing by the end of training",
    "no_history": "had adopted nothing when scored",
    "with_history": "had adopted something when scored",
    "arrivals": "first acted within the horizon, given that they did",
    "new_items": "first acted on within the horizon, given that they were",
    "repeats": "the user had acted on the item before",
    "new_pairs": "the user had not acted on the item before",
    "unexposed": "no followee had adopted",
}


def validate_report_path(path: str | Path) -> None:
    """Raise `OptionError` unless `path` ends in .html or .htm."""
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise OptionError(f"{path} does not name a web page: end it in .html")


def write_report(runs: dict[str, Run], tables: Tables | None, path: str | Path) -> None:
    """Write the report on `runs`, which are keyed by display name. The headline is about the first run."""
    validate_report_path(path)
    render_page("report.html", _build_test_context(runs) | _build_forecast_context(runs, tables), path)


def write_backtest(results: Metrics, time_encoding: TimeEncoding, path: str | Path) -> None:
    """Write the page for the result of `run_backtest`."""
    models = results["models"]
    context = {
        "runs": [
            {"name": name, "color": get_color(index), "metrics": metrics}
            for index, (name, metrics) in enumerate(models.items())
        ],
        "backtest": results,
        "spans": [[time_encoding.format_readable_time(time) for time in span] for span in results["spans"]],
        "findings": descriptions.build_findings(results["model"], results),
        "has_graph": "network_lift" in results,
        "activity": _build_activity_context(results, [results["spans"][0][0], results["spans"][-1][1]], time_encoding),
    }
    render_page("backtest.html", context | _list_table_rows(list(models.values())), path)


def render_page(template_name: str, context: dict[str, Any], path: str | Path) -> None:
    loader = jinja2.PackageLoader("influence.reporting", "")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, extensions=["jinja2.ext.do"]
    )
    environment.filters.update(
        cell=text.format_cell,
        words=_split_name,
        percent=descriptions.format_percent,
        points=descriptions.format_percentage_points,
        inline=_encode_data_uri,
        span=text.format_interval,
        count="{:,.0f}".format,
    )
    constants = {
        "caveat": text.CAUSALITY_CAVEAT,
        "version": __version__,
        "rival_labels": labels.RIVAL_LABELS,
        "rival_descriptions": RIVAL_DESCRIPTIONS,
        "history_labels": labels.HISTORY_LABELS,
        "item_age_labels": labels.ITEM_AGE_LABELS,
        "get_best_baseline": labels.get_best_baseline,
        "describe_lead": descriptions.describe_lead,
    }
    html = environment.get_template(template_name).render(context | constants)
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(html, "utf-8", "backslashreplace")


def _list_table_rows(evaluations: list[Metrics]) -> dict[str, Any]:
    """Return the (key, label, description) of each metric and slice that any evaluation has, and what they cover."""
    noun = labels.get_event_noun(evaluations[0])
    populations = {" among exposed users" if _covers_only_exposed(metrics) else "" for metrics in evaluations}
    metric_keys = [key for key in text.METRIC_LABELS if any(metrics.get(key) is not None for metrics in evaluations)]
    slice_keys = [key for key in text.SLICE_LABELS if any(key in metrics.get("slices", {}) for metrics in evaluations)]
    return {
        "event_noun": noun,
        "population": populations.pop() if len(populations) == 1 else "",
        "metric_rows": [(key, text.METRIC_LABELS[key], METRIC_DESCRIPTIONS[key].format(noun)) for key in metric_keys],
        "slices": [(key, text.SLICE_LABELS[key], SLICE_DESCRIPTIONS[key]) for key in slice_keys],
    }


def _covers_only_exposed(metrics: Metrics) -> bool:
    """Return whether the AUC and the other headline metrics of an evaluation leave out unexposed pairs."""
    return "network_lift" in metrics and not metrics.get("repeats")


def _build_activity_context(
    metrics: Metrics, test_period: list[str], time_encoding: TimeEncoding | None
) -> dict[str, Any] | None:
    """Return the plot of the stored activity and the latest anomalies' messages, or None if none is stored."""
    if "activity" not in metrics or time_encoding is None:
        return None
    messages = [anomaly["message"] for anomaly in metrics["activity"]["anomalies"]]
    return {
        "image": plot_activity(metrics["activity"], test_period, time_encoding, labels.get_event_noun(metrics)),
        "messages": messages[-LISTED_ANOMALY_COUNT:],
        "omitted_count": max(len(messages) - LISTED_ANOMALY_COUNT, 0),
    }


def _build_test_context(runs: dict[str, Run]) -> dict[str, Any]:
    """Return the template variables that come from the runs' stored test metrics."""
    first_run = next(iter(runs.values()))
    evaluations = [run.evaluation for run in runs.values()]
    learning_curves = [run.manifest["learning_curve"] for run in runs.values()]
    test_period = []
    if first_run.time_encoding:
        test_period = list(map(first_run.time_encoding.format_readable_time, first_run.evaluation.get("period", ())))
    importances = first_run.evaluation.get("drivers", {})
    # The sampled instances of a forecast run would overstate precision, so it is not plotted.
    has_forecast_run = any(run.horizon for run in runs.values())
    return {
        "runs": [
            {
                "name": name,
                "color": get_color(index),
                "model": run.options.model,
                "options": run.options,
                "metrics": run.evaluation,
                "manifest": run.manifest,
            }
            for index, (name, run) in enumerate(runs.items())
        ],
        "period": test_period,
        "has_graph": any(run.has_graph for run in runs.values()),
        "activity": _build_activity_context(
            first_run.evaluation, first_run.evaluation.get("period", []), first_run.time_encoding
        ),
        "findings": descriptions.build_findings(first_run.options.model, first_run.evaluation),
        "difference": text.describe_test_differences(evaluations),
        "drivers": [(name, COMPONENT_DESCRIPTIONS.get(name, ""), auc_loss) for name, auc_loss in importances.items()],
        **_list_table_rows(evaluations),
        "roc": curves.plot_roc(evaluations),
        "precision_recall": None if has_forecast_run else curves.plot_precision_recall(evaluations),
        "calibration": curves.plot_calibration(evaluations),
        "learning": curves.plot_learning_curves(learning_curves) if any(learning_curves) else None,
        "without_epochs": [name for name, curve in zip(runs, learning_curves, strict=True) if not curve],
    }


def _build_forecast_context(runs: dict[str, Run], tables: Tables | None) -> dict[str, Any]:
    """Return the template variables that need tables, from the first run that can predict, preferring a graph model.

    If no run can predict, `prediction_error` says why.
    """
    errors = {name: _find_prediction_error(run) for name, run in runs.items()}
    uses_graph = {name: run.has_graph and run.options.model != "no-graph" for name, run in runs.items()}
    fits_tables = {name: tables is None or run.has_graph == tables.has_graph for name, run in runs.items()}
    name = min(runs, key=lambda name: (errors[name] is not None, not fits_tables[name], not uses_graph[name]))
    run = runs[name]
    context: dict[str, Any] = {
        "forecast_run_name": name,
        "prediction_error": errors[name],
        "has_tables": tables is not None,
        "uses_graph": uses_graph[name],
        "embedding_plot": None,
        "shuffle": None,
        "examples": [],
        "growing": [],
        "influencers": [],
        "forecast_time": None,
    }
    if tables is None or errors[name]:
        return context
    from influence.reporting.embedding_map import plot_embedding  # It imports scikit-learn.

    predictor = PredictorFactory(run).get_predictor(tables)
    tables = predictor.tables
    candidates = predictor.build_candidates(predictor.resolve_forecast_time())
    candidates.exclude_later_adoptions()
    time = candidates.time
    _, item_popularity = compute_decayed_counts(candidates, run.horizon)
    trending_items = candidates.items[np.argsort(-item_popularity[candidates.items])[:TRENDING_ITEM_COUNT]]
    trending_ids = tables.items.ids.gather(trending_items).to_list()
    context["titles"] = find_item_titles(tables, trending_ids, time)
    if run.horizon:
        adopter_counts = forecast_adopter_counts(
            predictor, Candidates(tables, time, items=trending_ids, target=run.target)
        )
        context["growing"] = adopter_counts.head(GROWING_ITEM_COUNT).to_dicts()
        context["forecast_time"] = tables.time_encoding.format_readable_time(tables.time_encoding.format_time(time))
    if run.horizon and run.has_graph:
        selector = SeedSelector(predictor, time)
        new_item = -1  # the index of an item that is not in the tables
        influencers = selector.rank_influencers(new_item, candidates.users, INFLUENCER_COUNT, together=False)
        context["influencers"] = influencers.to_dicts()
        context["shuffle"] = selector.shuffle_result
    if context["uses_graph"]:
        explained_candidates = Candidates(tables, time, items=trending_ids[:EXPLAINED_ITEM_COUNT], target=run.target)
        examples = _explain_top_scores(predictor, explained_candidates)
        context["examples"] = [(example, plot_ego_network(example, "svg", show_title=False)) for example in examples]
    context["embedding_plot"] = plot_embedding(tables, run.input_builder.node_features)
    return context


def _find_prediction_error(run: Run) -> str | None:
    """Return the reason why `run` cannot predict from tables, or None if it can."""
    try:
        run.validate_usable()
    except InputError as error:
        return replace_keywords_with_flags(str(error), ["model"])
    return None


def _explain_top_scores(predictor: Predictor, candidates: Candidates) -> list[Explanation]:
    """Explain a few high scores of exposed users, preferring distinct items and several active followees."""
    pairs = next(rank_pairs(predictor, candidates, ListOptions(top=200, per_user=1, among="exposed")))["pair"]
    queries = candidates.to_queries(pairs)
    has_one_active_followee = count_active_followees(predictor.tables, queries) < 2
    queries = queries.take(np.argsort(has_one_active_followee, kind="stable"))
    is_repeated_item = ~pl.Series(queries.item).is_first_distinct().to_numpy()
    selected = queries.take(np.argsort(is_repeated_item, kind="stable")[:EXAMPLE_COUNT])
    ids = zip(candidates.user_ids.gather(selected.user), candidates.item_ids.gather(selected.item), strict=True)
    return [explain_query(predictor, user, item, candidates.time) for user, item in ids]


def _split_name(name: str) -> list[str]:
    """Return the parts of a long name, such as module:Class, between which a line may break."""
    return re.split(r"(?<=[.:+_])|(?<=[a-z])(?=[A-Z])", name)


def _encode_data_uri(svg: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
