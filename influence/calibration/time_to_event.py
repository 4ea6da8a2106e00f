"""The distribution of the adoption delay within the horizon, which lets one run forecast any window.

The main model gives the probability of adoption within the run's horizon. `TimeToEventModel` distributes it over a few
log-spaced delay bins, with a softmax regression on the same features that is fitted to the adopters only. So a longer
window never has a lower probability, and the run's own horizon has exactly the main model's. Times are in ticks, the
log's integer unit.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import minimize
from scipy.special import boxcox, softmax

from influence.models.base import fit_standardization
from influence.models.inputs import ModelInputs, get_history_inputs
from influence.runtime import run_in_parallel

BIN_EDGES = (1 / 64, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)  # in horizons
L2_PENALTY = 300.0
MAX_ITERATIONS = 40
QUANTILE_COUNT = 1024
BLOCK_ROWS = 4096  # Sums use blocks of a fixed size, so that the result does not depend on the thread count.
MIN_HAZARD_EXPONENT = -1.5  # Beyond the horizon, the hazard rate is a power of time with an exponent from this to 0.


@dataclass(frozen=True)
class TimeToEventModel:
    """P(delay is in a bin | adoption within the horizon) = softmax(standardized features @ weight + bias)."""

    bin_edges: np.ndarray  # int64 [bins + 1], in ticks from 0 to the horizon
    delay_quantiles: np.ndarray  # int64: quantiles of all adopters' delays, which distribute the hazard within a bin
    time_step: np.ndarray  # int64 [1]: the log's time resolution, such as a day
    mean: np.ndarray  # float32 [features]; empty for a model that reads no history
    scale: np.ndarray  # float32 [features]
    weight: np.ndarray  # float32 [features, bins]
    bias: np.ndarray  # float32 [bins]
    # The result of `seasonality.fit_weekly_profile`. Unless it is empty, delays and windows are in activity time.
    weekly_profile: np.ndarray = field(default_factory=lambda: np.empty(0))

    @classmethod
    def fit(cls, inputs: ModelInputs, delay: np.ndarray, horizon: int) -> "TimeToEventModel":
        """Fit to the inputs of positive instances and each one's `delay`: the ticks from forecast time to adoption."""
        delay_quantiles = np.quantile(delay, np.linspace(0, 1, QUANTILE_COUNT + 1)[1:], method="inverted_cdf")
        bin_edges = _choose_bin_edges(delay_quantiles, horizon)
        features = _get_feature_matrix(inputs)
        mean, scale = fit_standardization(features)
        x = ((features - mean) * scale).clip(-6, 6)
        one_hot_bins = np.eye(len(bin_edges) - 1, dtype=np.float32)[np.searchsorted(bin_edges, delay) - 1]
        weight, bias = _fit_softmax_regression(x, one_hot_bins)
        return cls(bin_edges, delay_quantiles, np.gcd.reduce(delay, keepdims=True), mean, scale, weight, bias)

    def compute_window_probability(
        self, probability: np.ndarray, inputs: ModelInputs, start: np.ndarray, end: np.ndarray
    ) -> np.ndarray:
        """Return each query's probability of adoption between `start` and `end` ticks after the forecast time.

        Args:
            probability: Each query's probability of adoption within the run's horizon.
            inputs: The queries' model inputs.
            start: int64 [queries].
            end: int64 [queries]. It may exceed the horizon.
        """
        features = _get_feature_matrix(inputs)

        def compute_chunk(first_row: int, stop_row: int) -> np.ndarray:
            rows = slice(first_row, stop_row)
            return self._compute_window_chunk(probability[rows], features[rows], start[rows], end[rows])

        chunks = run_in_parallel(compute_chunk, len(probability), min_chunk_size=BLOCK_ROWS, chunks_per_thread=32)
        return np.concatenate(chunks)

    def _compute_window_chunk(
        self, probability: np.ndarray, features: np.ndarray, start: np.ndarray, end: np.ndarray
    ) -> np.ndarray:
        x = ((features - self.mean) * self.scale).clip(-6, 6)
        bin_fractions = softmax((x @ self.weight + self.bias).astype(np.float64), 1)
        cumulative_probability = probability[:, None] * bin_fractions.cumsum(1)
        bin_hazard = np.diff(-np.log1p(-cumulative_probability.clip(max=1 - 1e-12)), prepend=0)  # [queries, bins]
        # In a log with a resolution of days, only the whole days in the window count.
        start_hazard = self._compute_cumulative_hazard(bin_hazard, start - start % self.time_step)
        end_hazard = self._compute_cumulative_hazard(bin_hazard, end - end % self.time_step)
        window_probability = np.exp(-start_hazard) * -np.expm1(start_hazard - end_hazard)
        upper_bound = np.where(end <= self.bin_edges[-1], probability, 1)  # Only rounding could exceed it.
        return np.minimum(window_probability, upper_bound)

    def _compute_cumulative_hazard(self, bin_hazard: np.ndarray, ticks: np.ndarray) -> np.ndarray:
        """Return each query's hazard integrated from the forecast time to `ticks` after it."""
        # Within the horizon, a bin's hazard accrues in proportion to the observed delays that fall in the bin.
        distinct_delays = np.unique([0, *self.delay_quantiles])
        delay_ranks = np.searchsorted(self.delay_quantiles, distinct_delays, "right")
        query_ranks = np.interp(ticks, distinct_delays, delay_ranks)
        edge_ranks = np.interp(self.bin_edges, distinct_delays, delay_ranks)
        elapsed_fraction = ((query_ranks[:, None] - edge_ranks[:-1]) / np.diff(edge_ranks)).clip(0, 1)
        hazard_within_horizon = (bin_hazard * elapsed_fraction).sum(1)

        # Beyond it, the rate follows the power law through the last two bins. Times here are in horizons.
        horizon = self.bin_edges[-1]
        edges = self.bin_edges / horizon
        midpoints = (edges[1:] + edges[:-1]) / 2
        rates = bin_hazard / np.diff(edges) + 1e-300
        exponent = np.zeros(len(bin_hazard))
        if len(midpoints) > 1:
            slope = np.log(rates[:, -1] / rates[:, -2]) / np.log(midpoints[-1] / midpoints[-2])
            exponent = slope.clip(MIN_HAZARD_EXPONENT, 0)
        rate_at_horizon = rates[:, -1] * midpoints[-1] ** -exponent
        # boxcox(t, exponent + 1) is the integral of s ** exponent from 1 to t.
        return hazard_within_horizon + rate_at_horizon * boxcox(np.maximum(ticks / horizon, 1), exponent + 1)


def _choose_bin_edges(delay_quantiles: np.ndarray, horizon: int) -> np.ndarray:
    """Round `BIN_EDGES` down to observed delays, so that no bin is empty in a log with a coarse resolution."""
    delays = np.append(0, delay_quantiles)
    nominal_edges = [int(edge * horizon) for edge in BIN_EDGES]
    rounded_edges = delays[np.searchsorted(delays, nominal_edges, "right") - 1]
    return np.append(np.unique([0, *rounded_edges])[:-1], horizon)


def _fit_softmax_regression(x: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights [features, bins] and biases [bins] of an L2-regularized fit to one-hot `targets`."""
    bin_count = targets.shape[1]
    block_count = math.ceil(len(x) / BLOCK_ROWS)
    log_prior = np.log(targets.sum(0) + 0.5)

    def unpack_parameters(parameters: np.ndarray) -> list[np.ndarray]:
        return np.split(parameters.reshape(-1, bin_count).astype(np.float32), [-1])

    def sum_blocks(start: int, stop: int, weight: np.ndarray, bias: np.ndarray) -> list[np.ndarray]:
        """Return one vector per block: the gradient of its loss, followed by the loss."""
        block_sums = []
        for block in range(start, stop):
            rows = slice(block * BLOCK_ROWS, (block + 1) * BLOCK_ROWS)
            predicted = softmax(weight.T @ x[rows].T + (bias + log_prior).T, 0)  # [bins, rows]
            error = predicted - targets[rows].T
            loss = -np.log((predicted * targets[rows].T).sum(0), dtype=np.float64).sum()
            gradient = np.vstack([(error @ x[rows]).T, error.sum(1)])
            block_sums.append(np.append(gradient, loss))
        return block_sums

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weight, bias = unpack_parameters(parameters)
        chunks = run_in_parallel(sum_blocks, block_count, weight, bias, min_chunk_size=1, chunks_per_thread=1)
        totals = np.concatenate(chunks).sum(0)
        gradient = totals[:-1]
        gradient[: weight.size] += L2_PENALTY * weight.ravel()
        loss = totals[-1] + L2_PENALTY / 2 * np.square(weight).sum()
        return loss / len(x), gradient / len(x)

    initial = np.zeros((x.shape[1] + 1) * bin_count)
    result = minimize(
        compute_loss_and_gradient, initial, jac=True, method="L-BFGS-B", options={"maxiter": MAX_ITERATIONS}
    )
    weight, bias = unpack_parameters(result.x)
    return weight, bias[0] + log_prior


def _get_feature_matrix(inputs: ModelInputs) -> np.ndarray:
    history = get_history_inputs(inputs)
    return np.empty((len(inputs), 0), np.float32) if history is None else history.x
