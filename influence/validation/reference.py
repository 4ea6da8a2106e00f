"""The description of a run's training data that validation needs.

A run is a trained model with its settings. Ticks are the log's integer time unit, and the horizon is the length of
the forecast window. The paper's protocol (`protocol='paper'`) classifies sampled instances and has no horizon.
"""

from dataclasses import dataclass

from influence.validation.required_inputs import RequiredInputs
from influence.validation.training_sample import TrainingSample


@dataclass(frozen=True)
class TrainingReference:
    """The training data of a run, against which later tables are compared.

    Attributes:
        sample: Hashed samples of the training tables.
        horizon: The run's horizon in ticks, or 0 under the paper's protocol.
        end: The last tick of the training log.
        undirected: Whether every edge was treated as mutual.
        ignores_edge_times: Whether an edge counts before its start too, as in the paper's recipe.
        required_inputs: The optional inputs that the model reads. None if it reads no history.
    """

    sample: TrainingSample
    horizon: int
    end: int
    undirected: bool
    ignores_edge_times: bool
    required_inputs: RequiredInputs | None
