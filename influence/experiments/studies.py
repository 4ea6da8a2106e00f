"""The studies of `reproduce`. A study is one of the paper's tables: runs that differ in the value of one option."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from influence.errors import OptionError
from influence.options import EMBEDDING_METHODS, Options
from influence.tasks.base import Task

MEMORY_BASELINE = "memory"  # scores each user by their positive rate in training, with no model
PAPER_MODELS = {"lr": "LR", "svm": "SVM", "pscn": "PSCN", "gcn": "GCN", "gat": "GAT"}
SEED_COUNT = 3
QUICK_SEED_COUNT = 2
QUICK_EPOCHS = 3


class StudyRow(NamedTuple):
    label: str
    options: Options
    skip_reason: str | None = None  # why it cannot be run


@dataclass(frozen=True)
class Study:
    """One table, whose rows differ in one option. All but `models` train GAT."""

    name: str
    title: str
    heading: str  # of the column that names the rows
    option: str
    values: tuple[Any, ...]
    quick_values: tuple[Any, ...] = ()  # the quick preset's values, where they are fewer
    is_sweep: bool = False  # whether the values are numbers, to plot along an axis
    note: str = ""

    def build_rows(self, task: Task, models: Sequence[str], quick: bool) -> list[StudyRow]:
        """Return a row for each value. The task's own value is always included, so all studies share that run.

        Args:
            task: The data set, whose options are the base of every row.
            models: Additional rows of the model study.
            quick: Use the quick preset's values.
        """
        base_options = task.options.apply_overrides({"model": "gat"})
        values = list(self.quick_values if quick and self.quick_values and self.is_sweep else self.values)
        values.append(getattr(base_options, self.option))
        if self.option == "model":
            values += models
        rows = []
        for value in sorted(set(values)) if self.is_sweep else dict.fromkeys(values):
            options = base_options.apply_overrides({self.option: value})
            rows.append(StudyRow(self._format_label(value), options, self._find_skip_reason(task, value, quick)))
        return rows

    def _format_label(self, value: Any) -> str:
        if isinstance(value, bool):
            return "with" if value else "without"
        return PAPER_MODELS.get(value, str(value))

    def _find_skip_reason(self, task: Task, value: Any, quick: bool) -> str | None:
        is_task_value = value == getattr(task.options, self.option)
        if task.tables is None and self.option in ("restart", "ego_size", "negative_ratio"):
            return "the authors' format holds ready-made instances, and no graph to draw others from"
        if self.option == "instance_norm" and task.options.embedding == "none":
            return "there is no embedding to normalize"
        if self.option == "embedding" and not is_task_value and value != "none":
            if task.tables is None:
                return "the authors' format holds one embedding, and no graph to make another from"
            if quick and value not in self.quick_values:
                return "the quick preset skips the slow embeddings"
        return None


MODEL_STUDY = Study(
    "models",
    "Prediction performance",
    "model",
    "model",
    (MEMORY_BASELINE, "count", *PAPER_MODELS),
    note="The memory row is no model: it scores each ego by its own label rate in the training part. The count row "
    "scores by the number of active neighbors, and can be under chance because negatives are drawn among neighbors, "
    "who tend to have many edges.",
)
STUDIES = (
    MODEL_STUDY,
    Study("vertex-features", "GAT with and without vertex features", "features", "vertex_features", (True, False)),
    Study("instance-norm", "GAT with and without instance normalization", "norm", "instance_norm", (True, False)),
    Study("embedding", "GAT with each embedding", "embedding", "embedding", (*EMBEDDING_METHODS, "none"), ("netsmf",)),
    Study("restart", "GAT by restart probability", "restart", "restart", (0.1, 0.2, 0.5, 0.8), (0.8,), True),
    Study("ego-size", "GAT by size of ego network", "ego size", "ego_size", (10, 25, 50, 100), (10,), True),
    Study(
        "negative-ratio",
        "GAT by negatives for each adopter",
        "negative ratio",
        "negative_ratio",
        (1, 2, 4, 8),
        (2,),
        True,
        "Each ratio has its own instances and split, so these rows are separate tests. Precision and F1 fall with the "
        "share of positives, whatever the model.",
    ),
    Study("heads", "GAT by attention heads", "heads", "heads", (1, 2, 4, 8, 16), (1,), True),
)


def select_studies(names: Sequence[str]) -> list[Study]:
    """Return the named studies in their standard order, or all if `names` is empty."""
    known_names = [study.name for study in STUDIES]
    requested_names = [name.replace("_", "-") for name in names]
    for name in requested_names:
        if name not in known_names:
            raise OptionError(f"there is no study {name!r}: give one of {', '.join(known_names)}")
    return [study for study in STUDIES if not requested_names or study.name in requested_names]
