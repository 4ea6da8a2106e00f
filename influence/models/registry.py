"""Create models by name. A model's module is imported only when the model is requested."""

import difflib
import os
import pkgutil
import sys
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from influence.errors import OptionError
from influence.models.base import Model
from influence.options import DatasetOptions, Options, ReadingOptions, get_option_names, is_custom_model
from influence.tasks.registry import TASK_CLASSES

# Each entry is a subclass of `Model`, or a torch module that reads an `EgoBatch` and is wrapped in `EgoModel`.
MODEL_CLASSES = {
    "temporal": "tabular.temporal:TemporalModel",
    "gat": "graph.gat:GAT",
    "gcn": "graph.gcn:GCN",
    "pscn": "graph.pscn:PSCN",
    "lr": "graph.linear:LogisticModel",
    "svm": "graph.linear:LinearSvmModel",
    "gbdt": "tabular.gbdt:BoostedTreesModel",
    "count": "graph.count:CountModel",
    "no-graph": "tabular.temporal:NoGraphModel",
    "sage": "graph.sage:SAGE",
    "cheb": "graph.cheb:ChebNet",
    "mpnn": "graph.mpnn:MPNN",
    "ica": "graph.ica:IterativeClassifier",
    "propagation": "graph.propagation:PropagationModel",
}


class EstimatorName(str):
    """The name of a classifier that was given as a Python object. It carries the object, since options are text."""

    source: Any  # the classifier, its class or a function that returns it


def list_models(models: Any) -> list[Any]:
    """Return one model or a collection of them as a list. A pipeline or an ensemble is iterable, but is one model."""
    is_collection = isinstance(models, Iterable) and not isinstance(models, str) and not hasattr(models, "fit")
    return list(models) if is_collection else [models]


def resolve_model_names(models: Any) -> list[str]:
    """Return the distinct names of one model or a collection of them, with an `EstimatorName` for each object."""
    names: list[str] = []
    for model in list_models(models):
        if isinstance(model, str):
            names.append(str(model))
            continue
        if not callable(model) and not hasattr(model, "fit"):
            raise OptionError(f"`model` is {model!r:.60}: give a name, module:Class or a scikit-learn classifier")
        steps = [step for _, step in model.steps] if isinstance(getattr(model, "steps", None), list) else [model]
        label = "+".join(getattr(step, "__name__", type(step).__name__) for step in steps)
        is_taken = label in names or label in MODEL_CLASSES
        name = EstimatorName(f"{label} ({len(names) + 1})" if is_taken else label)
        name.source = model
        names.append(name)
    return list(dict.fromkeys(names))


def resolve_model_name(model: Any) -> str | None:
    """Return the name of one model, as `resolve_model_names` does. None stays None."""
    if model is None:
        return None
    names = resolve_model_names(model)
    if len(names) != 1:
        raise OptionError(f"`model` has {len(names)} models: give one, or compare several with backtest")
    return names[0]


def create_model(options: Options, device: str = "cpu") -> Model:
    """Return the untrained model that `options.model` names.

    Raises:
        OptionError: If the model is unknown, cannot be imported, or would leak labels under `options.protocol`.
    """
    name = options.model
    allows_history = TASK_CLASSES[options.protocol].allows_history
    if is_sklearn_model(name):
        from influence.models.tabular.sklearn_classifier import SklearnModel

        source = name.source if isinstance(name, EstimatorName) else _import_custom_model(name)
        return SklearnModel(options, source, allows_history)
    if is_custom_model(name):
        model_class = _import_custom_model(name)
    elif name in MODEL_CLASSES:
        model_class = pkgutil.resolve_name(f"influence.models.{MODEL_CLASSES[name]}")
    else:
        raise OptionError(f"there is no model {name!r}: give one of {', '.join(MODEL_CLASSES)}, or module:Class")
    if is_custom_model(name) or not issubclass(model_class, Model):
        from influence.models.graph.ego_model import EgoModel

        return EgoModel(options, device, model_class, allows_history)
    if model_class.input_type.uses_history and not allows_history:
        raise OptionError(
            f"{name} reads times and history, and under `protocol={options.protocol!r}` an instance's time depends on "
            "its label, so they would leak it: use `protocol='forecast'`, or a model such as gat"
        )
    return model_class(options, device)


def is_sklearn_model(name: str) -> bool:
    """Return whether `name` stands for a user's model that is not a torch module. This imports a `module:Class`."""
    if isinstance(name, EstimatorName):
        return True
    if not is_custom_model(name):
        return False
    import torch

    source = _import_custom_model(name)
    return not (isinstance(source, type) and issubclass(source, torch.nn.Module))


def validate_savable(options: Options) -> None:
    """Raise `OptionError` if a run of `options.model` cannot be saved, or if that is an invalid classifier."""
    if is_sklearn_model(options.model):
        create_model(options)
        raise OptionError(
            f"the model {options.model} is a scikit-learn classifier, which cannot be saved without pickle: compare it "
            "with backtest or reproduce, keep it in memory with influence.fit, or train it on the output of features"
        )


def get_no_graph_options(options: Options) -> Options:
    """Return the options of the `no-graph` baseline that is trained along with `options.model`.

    For `temporal` they are that model's own. For other models they are the defaults, plus the dataset's options and
    `epochs`.
    """
    if options.model not in ("temporal", "no-graph"):
        options = Options.from_arguments(options.to_json(DatasetOptions) | {"epochs": options.epochs})
    return replace(options, model="no-graph", omit=())


def reject_unused_options(options: Options, given_names: Collection[str], models: Collection[str] = ()) -> None:
    """Raise `OptionError` if the user gave an option that neither the protocol nor a model reads.

    Args:
        options: The job's options.
        given_names: The names of the options that the user gave explicitly.
        models: The models that the job trains; `options.model` if empty.
    """
    task_class = TASK_CLASSES[options.protocol]
    models = models or [options.model]
    used_names = {"model", *get_option_names(ReadingOptions, task_class.option_group)}
    for model in models:
        used_names |= create_model(replace(options, model=model)).get_option_names()
    if task_class.allows_history:
        used_names.add("epochs")  # The `no-graph` baseline reads it.
    unused_names = set(given_names) - used_names
    if not unused_names:
        return
    name = min(unused_names)
    for protocol, other_class in TASK_CLASSES.items():
        if name in get_option_names(other_class.option_group):
            raise OptionError(f"`{name}` belongs to `protocol={protocol!r}`: give that too, or drop it")
    raise OptionError(f"the model {' or '.join(models)} does not read `{name}`: drop it, or choose another `model`")


def _import_custom_model(name: str) -> Any:
    """Import a user's `module:Class` from the Python path, or else from the working directory."""
    working_directory = os.getcwd()
    sys.path.append(working_directory)
    try:
        return pkgutil.resolve_name(name)
    except AttributeError as error:
        suggestions = difflib.get_close_matches(error.name or "", dir(error.obj), 1)
        remedy = f"try {suggestions[0]}" if suggestions else "check the name after the colon"
        raise OptionError(f"the model {name} cannot be imported ({error}): {remedy}") from None
    except (ImportError, ValueError, TypeError, SyntaxError) as error:
        raise OptionError(
            f"the model {name} cannot be imported ({error}): run from its directory or set PYTHONPATH"
        ) from None
    finally:
        sys.path.remove(working_directory)
