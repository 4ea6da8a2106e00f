"""Declaration, validation and normalization of every option of a job.

Options are fields of frozen dataclasses, with one group for each component that reads them. `Options` inherits all
groups of a training job. The command-line flags, their help text and the TOML keys are generated from these fields.
An instance is one training example: a user, an item, a time and a label.
"""

import difflib
import math
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, get_args
from urllib.parse import quote

from influence.errors import OptionError

EMBEDDING_METHODS = ("netsmf", "netmf", "deepwalk")
# The defaults under `recipe="paper"`: the settings of the DeepInf authors.
PAPER_RECIPE = {
    "protocol": "paper",
    "embedding": "deepwalk",
    "hops": 0,
    "balanced": True,
    "dropout": 0.2,
    "optimizer": "adagrad",
    "learning_rate": 0.1,
    "weight_decay": 5e-4,
    "batch_size": 1024,
    "epochs": 500,
    "patience": 0,
}
MAX_INT32 = 2**31 - 1
TYPE_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number"}


def define_option(
    default: Any, help_text: str, minimum: float = 0, maximum: float = math.inf, choices: tuple[str, ...] = ()
) -> Any:
    """Return a dataclass field with the option's help text, its inclusive numeric range and its allowed values."""
    return field(default=default, metadata={"help": help_text, "range": (minimum, maximum), "choices": choices})


@dataclass(frozen=True)
class OptionGroup:
    """The base of all groups. Construction raises `OptionError` if a value has a wrong type, range or choice."""

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            requirement = _find_unmet_requirement(option, value)
            if requirement:
                raise OptionError(f"`{option.name}` is {value!r}: give {requirement}")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Return the group for those of a function's `keywords` that are its options. None counts as omitted."""
        names = [option.name for option in fields(cls) if keywords.get(option.name) is not None]
        return cls(**{name: normalize_option_value(name, keywords[name]) for name in names})


def _find_unmet_requirement(option: Field, value: Any) -> str | None:
    """Return a description of the valid values if `value` is not one of them."""
    minimum, maximum = option.metadata["range"]
    choices = option.metadata["choices"]
    allowed_types = (tuple,) if option.default == () else get_args(option.type) or (option.type,)
    is_int_for_float = type(value) is int and float in allowed_types
    value_type = str if isinstance(value, str) else type(value)  # A model's name may be of a subclass.
    if value_type not in allowed_types and not is_int_for_float:
        return TYPE_DESCRIPTIONS.get(allowed_types[0], "text")
    if choices and value not in (*choices, None):
        return f"one of {', '.join(choices)}"
    if type(value) in (int, float) and not minimum <= value <= maximum:
        return f"{minimum} or more" if maximum == math.inf else f"a number from {minimum} to {maximum}"
    return None


@dataclass(frozen=True)
class FormatOptions(OptionGroup):
    column: tuple[str, ...] = define_option(
        (), "ROLE=COLUMN: which column to read, such as user=account_id or follows.time=since; may be repeated."
    )
    time_unit: str | None = define_option(None, "The unit of numeric times.", choices=("s", "ms", "us", "ns"))
    date_format: str | None = define_option(None, "A strftime pattern, such as %d/%m/%Y.")
    encoding: str | None = define_option(None, "The encoding of text tables, such as cp1252; UTF-8 if not given.")

    @property
    def column_mapping(self) -> dict[str, str]:
        """The user's column name for each role, such as {"user": "account_id"}."""
        for entry in self.column:
            if "=" not in entry:
                raise OptionError(
                    f"`column` is {entry!r}: give a role and a column name, as in `column={{'user': 'account_id'}}`"
                )
        return dict(pair.split("=", 1) for pair in self.column)


@dataclass(frozen=True)
class ReadingOptions(FormatOptions):
    undirected: bool = define_option(False, "Treat every edge as mutual.")
    action: tuple[str, ...] = define_option(
        (), "An action type that counts as adoption; may be repeated. Other types are only features."
    )

    @property
    def read_arguments(self) -> dict[str, Any]:
        """The keywords of `read_tables`."""
        names = ("undirected", "action", "time_unit", "date_format", "encoding")
        return {name: getattr(self, name) for name in names} | {"columns": self.column_mapping}


@dataclass(frozen=True)
class TaskOptions(OptionGroup):
    protocol: str = define_option(
        "forecast", "How training and test instances are sampled.", choices=("forecast", "paper")
    )
    seed: int = define_option(0, "The seed of every random choice.", maximum=MAX_INT32)


@dataclass(frozen=True)
class ForecastOptions(TaskOptions):
    horizon: str | None = define_option(None, "The longest forecast period: 90m, 1h, 30d, 1mo or a bare number.")
    repeats: bool = define_option(False, "Forecast every action, also on an item that the user has acted on before.")
    max_instances: int = define_option(450_000, "The approximate maximum number of sampled instances.", 1000, MAX_INT32)


@dataclass(frozen=True)
class PaperOptions(TaskOptions):
    split: str = define_option("random", "paper: how to split.", choices=("random", "position", "item", "user"))
    negative_ratio: int = define_option(1, "paper: negative instances per adoption.", 1, 1000)
    min_active: int = define_option(3, "paper: the minimum number of active neighbors of an instance.")
    min_cascade: int = define_option(0, "paper: the minimum number of adopters of an item, among users with edges.")
    max_cascade: int | None = define_option(None, "paper: the maximum number of adopters of an item.")
    min_degree: int = define_option(0, "paper: the minimum degree of an instance's user.")
    max_degree: int | None = define_option(None, "paper: the maximum degree of an instance's user.")
    recipe: str | None = define_option(None, "paper: the authors' settings, as defaults.", choices=("paper",))


@dataclass(frozen=True)
class EmbeddingOptions(OptionGroup):
    embedding: str = define_option("netsmf", "netsmf, netmf, deepwalk, none, or a file of vectors, as embed writes.")
    dim: int = define_option(64, "The number of embedding dimensions.", 1, 1024)


@dataclass(frozen=True)
class EgoOptions(OptionGroup):
    ego_size: int = define_option(50, "Users in an ego network.", 2, 1024)
    restart: float = define_option(0.2, "The walk's restart probability.", 0, 1)
    hops: int = define_option(2, "The maximum radius of an ego network; 0 is no limit.", 0, 1000)
    vertex_features: bool = define_option(True, "Give ego-network models the seven vertex features.")


@dataclass(frozen=True)
class LossOptions(OptionGroup):
    balanced: bool = define_option(False, "Give both classes the same total weight.")


@dataclass(frozen=True)
class NetworkOptions(LossOptions):
    epochs: int = define_option(30, "The maximum number of passes over the training instances.", 1, 10**6)
    patience: int = define_option(2, "Stop after this many epochs without validation improvement; 0 never stops early.")
    batch_size: int | None = define_option(
        None, "Instances per step; chosen by model and device if not given.", 1, MAX_INT32
    )
    optimizer: str = define_option("adamw", "The networks' optimizer.", choices=("adamw", "adagrad"))
    learning_rate: float | None = define_option(None, "Chosen by model if not given.", 1e-9, 10)
    weight_decay: float | None = define_option(None, "Chosen by model if not given.", 0, 10)
    dropout: float | None = define_option(None, "Chosen by model if not given.", 0, 0.95)


@dataclass(frozen=True)
class EgoNetworkOptions(NetworkOptions):
    instance_norm: bool = define_option(True, "Normalize the embedding within each ego network.")
    paper_inputs: bool = define_option(False, "Under forecast, give ego-network models only the paper's inputs.")
    embedding_dropout: float | None = define_option(
        None, "The fraction of training instances that get no embedding.", 0, 0.95
    )
    heads: int = define_option(8, "gat: attention heads.", 1, 128)


@dataclass(frozen=True)
class TemporalOptions(NetworkOptions):
    omit: tuple[str, ...] = define_option(
        (), "temporal: a component to omit, for ablations (see the docs); may be repeated."
    )


@dataclass(frozen=True)
class PropagationOptions(OptionGroup):
    adsorption: bool = define_option(False, "propagation: use adsorption.")


@dataclass(frozen=True)
class ListOptions(OptionGroup):
    """The options of `predict`. They are not stored in a run."""

    top: int | None = define_option(None, "Only the best K rows of the whole list.", 1, MAX_INT32)
    per_user: int | None = define_option(None, "At most K rows per user.", 1, MAX_INT32)
    among: str = define_option(
        "everyone",
        "List any user, or only those with a followee who adopted the item.",
        choices=("everyone", "exposed"),
    )
    only: str | None = define_option(
        None, "With a run of repeats, list only new pairs or only repeated ones.", choices=("new", "repeats")
    )
    exhaustive: bool = define_option(False, "Score every pair, instead of retrieving the likely ones first.")
    per_item: int | None = define_option(None, "At most K rows per item.", 1, MAX_INT32)
    weight: str | None = define_option(None, "Rank by probability times this item attribute, such as a price.")


@dataclass(frozen=True)
class HoldoutOptions(OptionGroup):
    """The options of `predict` that assign users to a treatment group and a control group."""

    holdout: float | None = define_option(
        None, "Add the column group, with this fraction of the users as control.", -math.inf
    )
    holdout_salt: str | None = define_option(None, "Any text; another one draws another control group.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.holdout is None and self.holdout_salt is not None:
            raise OptionError("`holdout_salt` selects a control group: give `holdout` too")
        if self.holdout is not None and not 0 < self.holdout < 1:
            raise OptionError(f"`holdout` is {self.holdout}: give a fraction above 0 and below 1, such as 0.1 for 10%")


@dataclass(frozen=True)
class DatasetOptions(EmbeddingOptions, PaperOptions, ForecastOptions, ReadingOptions):
    """The options that a prepared dataset fixes. The others can differ between runs on it."""

    @property
    def read_arguments(self) -> dict[str, Any]:
        return super().read_arguments | {"repeats": self.repeats}


@dataclass(frozen=True)
class Options(PropagationOptions, TemporalOptions, EgoNetworkOptions, EgoOptions, DatasetOptions):
    """All options of a training job."""

    model: str = define_option("temporal", "A name or module:Class; under paper the default is gat.")

    def __repr__(self) -> str:
        """Show only the options that differ from their defaults."""
        names = [option.name for option in fields(self) if getattr(self, option.name) != option.default]
        return f"Options({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "Options":
        """Return the default options with a user's `arguments` applied, as in `apply_overrides`."""
        return cls().apply_overrides(arguments)

    def apply_overrides(self, arguments: Mapping[str, Any]) -> "Options":
        """Return a copy with `arguments` applied. An argument of None counts as omitted.

        `recipe="paper"` changes the defaults to `PAPER_RECIPE`. `protocol="paper"` makes gat the default model and
        makes the graph undirected.

        Raises:
            OptionError: If a name is unknown or a value is invalid.
        """
        known_names = get_option_names(Options)
        unknown_names = sorted(arguments.keys() - known_names)
        if unknown_names:
            suggestions = difflib.get_close_matches(unknown_names[0], known_names, 1)
            remedy = f"try {suggestions[0]}" if suggestions else "see the docs"
            raise OptionError(f"there is no option {unknown_names[0]!r}: {remedy}")
        values = {name: normalize_option_value(name, value) for name, value in arguments.items() if value is not None}
        if values.get("recipe") == "paper" and self.recipe is None:
            values = PAPER_RECIPE | values
        if values.get("protocol") == "paper":
            values["undirected"] = True
            if self.protocol != "paper":
                values.setdefault("model", "gat")
        return replace(self, **values)

    def to_json(self, *groups: type[OptionGroup]) -> dict[str, Any]:
        """Return the options in `groups`, or all options, as JSON values sorted by name."""
        values = {name: getattr(self, name) for name in sorted(get_option_names(*groups or [Options]))}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def is_custom_model(model: str) -> bool:
    """Return whether `model` names a user's own class, as `module:Class`."""
    return ":" in model


def is_embedding_file(embedding: Any) -> bool:
    """Return whether a value of the option `embedding` names a file of vectors."""
    return embedding not in (*EMBEDDING_METHODS, "none", None)


def get_option_names(*groups: type[OptionGroup]) -> set[str]:
    """Return the names of all options in `groups`."""
    return {option.name for group in groups for option in fields(group)}


def normalize_option_value(name: str, value: Any) -> Any:
    """Convert a Python or TOML value, such as a timedelta, path, dict or numpy number, to the option's field type."""
    if name == "holdout_salt":
        return str(value)
    if name == "horizon":
        return f"{value.total_seconds():f}s" if isinstance(value, timedelta) else str(value)
    if name in ("column", "omit", "action"):
        if isinstance(value, Mapping):
            return tuple(f"{role}={column_name}" for role, column_name in value.items())
        return tuple(map(str, value)) if isinstance(value, list | tuple | set) else (str(value),)
    if name == "embedding" and isinstance(value, str | Path):
        return os.path.expanduser(value)
    if isinstance(value, Path):
        return str(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def validate_column_mapping(column: Any) -> None:
    """Raise `OptionError` if a user's `column` argument maps one key, compared without case, to different columns."""
    mapped_names: dict[str, str] = {}
    for entry in () if column is None else normalize_option_value("column", column):
        key, _, name = (part.strip() for part in entry.partition("="))
        first_name = mapped_names.setdefault(key.casefold(), name)
        if first_name.casefold() != name.casefold():
            raise OptionError(
                f"`column` maps {key!r} to both {first_name!r} and {name!r}: give each key once, or prefix it with "
                "its table, as in actions.time"
            )


def read_config(path: str | Path) -> dict[str, Any]:
    """Read the keywords in a TOML file. Its paths are relative to the file, unless absolute or starting with `~`.

    Raises:
        OptionError: If the file is unreadable or is not valid TOML.
    """
    if ":/" in str(path) and not os.path.isfile(path):  # The message below would show a password.
        raise OptionError("`config` is a URL: give the path of a TOML file")
    path = Path(os.path.expanduser(path))
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise OptionError(f"{path} cannot be read as TOML ({error}): correct it or give another `config`") from None
    config = {key.replace("-", "_"): value for key, value in document.items()}
    validate_column_mapping(config.get("column"))
    path_keys = ["follows", "actions", "users", "items", "dataset", "out"]
    if is_embedding_file(config.get("embedding")):
        path_keys.append("embedding")
    return config | {key: _resolve_config_path(str(config[key]), path.parent) for key in path_keys if key in config}


def _resolve_config_path(value: str, directory: Path) -> str | Path:
    """Return a path, or a URL as text. A relative file in either is made relative to `directory`."""
    if "://" not in value:
        return directory / os.path.expanduser(value)
    return re.sub(r"^(sqlite|duckdb):///(?![/~])", lambda match: f"{match[0]}{quote(str(directory))}/", value)
