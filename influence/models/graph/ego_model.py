"""`EgoModel`: adapts a torch module that scores ego networks to the `Model` interface.

An ego network is a sampled subgraph around the user to be scored. Each node has an embedding, vertex features and,
under the forecast protocol, context columns that summarize its history.
"""

import inspect
import pkgutil
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from influence.errors import OptionError
from influence.models.base import (
    Examples,
    Model,
    State,
    Trainer,
    TrainingDefaults,
    extract_state,
    fit_standardization,
    flatten_states,
)
from influence.models.batch import EgoBatch, dgl_supports, import_dgl
from influence.models.cuda import is_opted_in
from influence.models.inputs import InputType
from influence.models.network import use_torch_seed
from influence.models.neural import compute_network_logits, get_weights, set_weights
from influence.models.tabular.temporal import NoGraphModel
from influence.options import EgoNetworkOptions, EgoOptions, EmbeddingOptions, Options, is_custom_model
from influence.preprocessing.ego import EgoInputs, InputTransform

# The authors' architectures, for `recipe="paper"`. Their GCN is the same as the default one.
PAPER_NETWORKS = {"gat": "graph.gat:PaperGAT", "pscn": "graph.pscn:PaperPSCN"}
DGL_MODELS = ("sage", "cheb", "mpnn")
# An embedding identifies users, and its many columns dominate the other inputs. So that the built-in networks do not
# memorize users, it is scaled down, and dropped from a fraction of the training instances.
EMBEDDING_SCALE = 0.25
EMBEDDING_DROPOUT = 0.3
STANDARDIZATION_SAMPLE_SIZE = 4000  # instances from which the context's mean and scale are estimated
MIN_CONTEXT_STD = 8  # in the context's stored units; it keeps rare flags from being scaled to large values


class EgoModel(Model[EgoInputs]):
    """Wraps any `torch.nn.Module` built as `Class(input_width)` whose `forward` maps an `EgoBatch` to logits.

    If the protocol allows history, the logit is the sum of the `no-graph` model's logit and the network's, so the
    network learns only what the graph adds.
    """

    option_groups = EgoNetworkOptions, EmbeddingOptions, EgoOptions

    def __init__(self, options: Options, device: str, network_class: Any, allows_history: bool) -> None:
        super().__init__(options, device)
        if not (isinstance(network_class, type) and issubclass(network_class, torch.nn.Module)):
            raise OptionError(f"the model {options.model} is not a torch.nn.Module: give a subclass of it")
        if options.model in DGL_MODELS:
            import_dgl()
            self.device = device if dgl_supports(device) else "cpu"
        self.input_type = InputType.EGOS_AND_HISTORY if allows_history and not options.paper_inputs else InputType.EGOS
        # Instances with no active followee are the least informative, and a residual on history needs fewer of both.
        self.sampling_fractions = (0.6, 0.15) if self.input_type.uses_history else (1, 0.2)
        self.network_class = network_class
        self.allows_history = allows_history
        self.uses_paper_network = options.recipe == "paper" and options.model in PAPER_NETWORKS
        self.no_graph_model = NoGraphModel(Options())
        self.input_transform = InputTransform()
        self.input_width = 0
        self.embedding_dim = 0
        self.epochs = 0

    def get_option_names(self) -> set[str]:
        """Return the options read. `dropout` and `heads` count only if the network's constructor takes them."""
        unused_names = {"dropout", "heads"} - set(inspect.signature(self.network_class).parameters)
        if self.options.embedding == "none":
            unused_names.add("embedding_dropout")
        if not self.allows_history:
            unused_names.add("paper_inputs")
        return super().get_option_names() - unused_names

    def _build_network(self) -> Any:
        options = self.options
        network_class = self.network_class
        arguments = {name: getattr(options, name) for name in self.get_option_names() & {"dropout", "heads"}}
        arguments = {name: value for name, value in arguments.items() if value is not None}
        if self.uses_paper_network:
            network_class = pkgutil.resolve_name(f"influence.models.{PAPER_NETWORKS[options.model]}")
            if options.model == "pscn" and options.instance_norm:
                arguments["normalized_dim"] = self.embedding_dim
        return network_class(self.input_width, **arguments).to(self.device)

    def _build_batch(self, inputs: EgoInputs, rows: np.ndarray) -> EgoBatch:
        return EgoBatch(inputs, rows, self.options.instance_norm, self.device)

    def _predict_history_logits(self, inputs: EgoInputs) -> np.ndarray | float:
        return 0.0 if inputs.history is None else self.no_graph_model.predict_logits(inputs.history)

    def _prepare_examples(self, examples: Examples[EgoInputs], transform: InputTransform) -> Examples[EgoInputs]:
        """Attach `transform` to the inputs, and add the `no-graph` model's logits to the offsets."""
        offset = examples.offset + self._predict_history_logits(examples.inputs)
        return examples._replace(inputs=replace(examples.inputs, input_transform=transform), offset=offset)

    def set_no_graph_state(self, state: State) -> None:
        self.no_graph_model.load_state(state)

    def fit(self, train: Examples[EgoInputs], valid: Examples[EgoInputs] | None, trainer: Trainer) -> None:
        options = self.options
        self.input_width = train.inputs.input_width
        self.embedding_dim = train.inputs.embedding.shape[1]
        regularize_embedding = options.recipe != "paper" and not is_custom_model(options.model)
        embedding_scale = EMBEDDING_SCALE if regularize_embedding else 1.0
        embedding_dropout = options.embedding_dropout
        if embedding_dropout is None:
            embedding_dropout = EMBEDDING_DROPOUT if regularize_embedding else 0.0
        self.input_transform = InputTransform(*_fit_context_standardization(train.inputs), embedding_scale)
        train = self._prepare_examples(train, self.input_transform._replace(embedding_dropout=embedding_dropout))
        defaults = TrainingDefaults(
            choose_batch_size(len(train.label), self.device),
            learning_rate=5e-3,
            weight_decay=0.01,
            min_improvement=3e-3 if self.input_type.uses_history else 1e-3,
            capturable=is_opted_in() and options.model in ("gat", "gcn"),
        )
        stopping_rule = self._prepare_examples(valid, self.input_transform) if valid else self.epochs
        self.network, self.epochs = trainer.fit_network(
            self._build_network, self._build_batch, defaults, train, stopping_rule
        )

    def predict_logits(self, inputs: EgoInputs) -> np.ndarray:
        transformed_inputs = replace(inputs, input_transform=self.input_transform)
        network_logits = compute_network_logits(self.network, self._build_batch, transformed_inputs)
        return network_logits + self._predict_history_logits(inputs)

    def get_state(self) -> State:
        # The keys are part of the stored format: `reading` is the input transform, and `authors` the paper's network.
        history = self.no_graph_model.get_state() if self.input_type.uses_history else {}
        transform = {
            "context_mean": np.atleast_1d(self.input_transform.context_mean),
            "context_scale": np.atleast_1d(self.input_transform.context_scale),
            "embedding_scale": np.atleast_1d(self.input_transform.embedding_scale),
            "embedding_dropout": np.atleast_1d(self.input_transform.embedding_dropout),
        }
        return flatten_states(network=get_weights(self.network), history=history, reading=transform) | {
            "sizes": np.array([self.input_width, self.epochs]),
            "dim": np.array([self.embedding_dim]),
            "authors": np.array([self.uses_paper_network]),
        }

    def load_state(self, state: State) -> None:
        self.input_width, self.epochs = state["sizes"].tolist()
        self.embedding_dim = state["dim"].item()
        self.uses_paper_network = state["authors"].item()
        if self.input_type.uses_history:
            self.no_graph_model.load_state(extract_state(state, "history"))
        self.input_transform = InputTransform(
            context_mean=state["reading.context_mean"],
            context_scale=state["reading.context_scale"],
            embedding_scale=state["reading.embedding_scale"].item(),
        )
        with use_torch_seed():  # Initialization must not advance the caller's random state.
            self.network = set_weights(self._build_network(), extract_state(state, "network"))


def choose_batch_size(instance_count: int, device: str) -> int:
    """Return the default batch size. A GPU needs large batches, and an epoch needs about 100 steps."""
    if instance_count <= 8192:
        return 64
    return 256 if device == "cpu" else int(np.clip(instance_count // 100, 256, 4096))


def _fit_context_standardization(inputs: EgoInputs) -> tuple[np.ndarray, np.ndarray]:
    """Return each context column's mean and scale, over the real nodes of evenly spaced instances."""
    sample = slice(None, None, len(inputs) // STANDARDIZATION_SAMPLE_SIZE + 1)
    node_mask = inputs.egos.take(sample).get_node_mask()
    mean, scale = fit_standardization(inputs.context[sample][node_mask].astype(np.float32))
    return mean, np.minimum(scale, 1 / MIN_CONTEXT_STD)
