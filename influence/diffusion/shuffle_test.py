"""Do followers adopt soon after their own followees? A variant of the shuffle test (Anagnostopoulos et al., KDD 2008).

It counts the adoptions that come within a horizon after a followee's, and compares that with swapping followees among
similar adopters of the same item (`matched_edges`). No timestamp moves, so the null hypothesis needs no model of a
user's delay. Early users may also follow early users for a reason that no table shows, so the same comparison on a
placebo log, in which users keep only their usual earliness (`adoption_ranks`), is subtracted.

An adoption is a user's first action on an item. The horizon is the longest lag that counts, in ticks (the log's
integer time unit).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from influence.data.tables import Tables
from influence.data.time_grid import TimeGrid
from influence.diffusion.adoption_ranks import build_placebo_times, predict_ranks
from influence.diffusion.coadoption_pairs import CoadoptionPairs
from influence.diffusion.matched_edges import compute_contrasts
from influence.errors import OptionError
from influence.kernels import bare_kernel, mix_bits
from influence.runtime import run_in_parallel
from influence.validation.horizons import parse_horizon
from influence.validation.timeline import find_log_span
from influence.validation.validate import validate_tables

RESAMPLE_COUNT = 999
# The placebo log is used if more than this fraction of the edges between adopters have a user with another adoption.
MIN_PLACEBO_SHARE = 0.5
SIGNIFICANCE_LEVEL = 0.05
ONE_SIDED_Z = 1.645  # the standard normal quantiles for that level
TWO_SIDED_Z = 1.96
MAX_SINGLE_ADOPTION_FRACTION = 0.2  # Above this, too many users have no history on which to be matched.
MIN_SHRINKAGE_FACTOR = 0.1  # for a significant effect
CAUSALITY_CAVEAT = "no log can prove cause, as connected users may also meet the same news at the same time"


@dataclass(frozen=True)
class ShuffleTestResult:
    """The counts and the significance of one shuffle test."""

    adoption_count: int
    observed_count: int  # the adoptions within a horizon after a followee's
    null_mean: float  # the expected `observed_count` without influence
    p_value: float
    standard_error: float  # the standard error of `effect`
    single_adoption_fraction: float = 0.0  # of the adoptions, those whose user has no other

    @property
    def effect(self) -> float:
        """The excess of `observed_count` over `null_mean`, as a fraction of the largest possible excess."""
        return (self.observed_count - self.null_mean) / max(self.adoption_count - self.null_mean, 1)

    @property
    def is_significant(self) -> bool:
        return self.p_value <= SIGNIFICANCE_LEVEL

    @property
    def shrinkage_factor(self) -> float:
        """The multiplier for estimates of influence: 0 if the effect is not significant, and near 1 if it is clear."""
        if not self.is_significant:
            return 0.0
        return max(1 - (ONE_SIDED_Z * self.standard_error / self.effect) ** 2, MIN_SHRINKAGE_FACTOR)

    @property
    def confidence_interval(self) -> list[float]:
        """The 95% confidence interval of `effect`."""
        return [self.effect - TWO_SIDED_Z * self.standard_error, self.effect + TWO_SIDED_Z * self.standard_error]

    @property
    def summary_text(self) -> str:
        """The conclusion in one sentence, for the command line and the report."""
        low, high = self.confidence_interval
        statistics = f"95% interval {low:.1%} to {high:.1%}, p = {self.p_value:.3g}"
        if self.is_significant and self.single_adoption_fraction > MAX_SINGLE_ADOPTION_FRACTION:
            return (
                f"{self.effect:.1%} of adoptions come soon after a followee's beyond what activity and trends explain "
                f"({statistics}), but {self.single_adoption_fraction:.0%} are their user's only adoption, so the log "
                "cannot tell influence from connected users who joined at about the same time."
            )
        if self.is_significant:
            return (
                f"The order of adoptions points to influence: {self.effect:.1%} of them come soon after a followee's "
                f"beyond what homophily, activity and trends explain ({statistics}), but {CAUSALITY_CAVEAT}."
            )
        if not self.standard_error:
            return (
                "Too few connected users adopted within a few horizons of each other to look for influence (a longer "
                f"horizon may help), and {CAUSALITY_CAVEAT}."
            )
        return (
            "No influence was found: adoptions come soon after a followee's no more than homophily, activity and "
            f"trends explain (an effect of {self.effect:.1%}, {statistics}), "
            "though no log can prove that there is none."
        )

    def to_json(self) -> dict[str, Any]:
        """Return the result with the keys of the public API."""
        return {
            "p_value": self.p_value,
            "effect": self.effect,
            "interval": self.confidence_interval,
            "adoptions": self.adoption_count,
            "followed": self.observed_count,
            "by_chance": self.null_mean,
            "found": self.is_significant,
            "sentence": self.summary_text,
        }


def run_shuffle_test_on_tables(tables: Tables, horizon: str, seed: int) -> ShuffleTestResult:
    """Validate the tables as training does, and run the test on the whole log.

    Args:
        tables: The follower graph and the action log.
        horizon: The longest lag that counts, as a duration such as "1d".
        seed: Seeds the matching, the placebo log and the resampling.

    Raises:
        OptionError: If `horizon` is invalid or shorter than the resolution of the log's timestamps.
        ValidationError: If the tables fail validation.
    """
    horizon_ticks = parse_horizon(tables, horizon)
    tables = validate_tables(tables, horizon_ticks).require_valid()
    time_grid = TimeGrid.from_times(tables.log.time, tables.time_encoding)
    if time_grid and time_grid.step > horizon_ticks:
        step = tables.time_encoding.format_duration(time_grid.step)
        raise OptionError(f"the log's times are {step} apart, and `horizon` is shorter: give at least that")
    end_time = find_log_span(tables, horizon_ticks)[1]
    return run_shuffle_test(CoadoptionPairs.from_tables(tables, end_time), horizon_ticks, seed)


def run_shuffle_test(pairs: CoadoptionPairs, horizon: int, seed: int = 0) -> ShuffleTestResult:
    """Test the null hypothesis that a follower's timestamp is independent of a followee's, given both users' traits.

    Args:
        pairs: The adoptions, and the edges between adopters of the same item.
        horizon: The longest lag that counts, in ticks.
        seed: Seeds the matching, the placebo log and the resampling.

    Returns:
        The counts, and a one-sided p-value from random sign flips of the blocks' excess counts.
    """
    rng = np.random.default_rng(seed)
    followed_count, excess = compute_contrasts(pairs, pairs.time, predict_ranks(pairs, pairs.time), horizon, rng)
    # Between two users with one adoption each, the placebo log equals the real log, and would cancel any influence.
    has_history = np.bincount(pairs.user)[pairs.user] > 1
    edge_has_history = has_history[pairs.follower_row] | has_history[pairs.followee_row]
    if edge_has_history.sum() > MIN_PLACEBO_SHARE * len(edge_has_history):
        placebo_time = build_placebo_times(pairs, rng)
        placebo = compute_contrasts(pairs, placebo_time, predict_ranks(pairs, placebo_time), horizon, rng)
        excess = np.append(excess, -placebo.excess)

    flipped_sums = np.zeros(RESAMPLE_COUNT)
    run_in_parallel(
        _sum_random_subsets, RESAMPLE_COUNT, excess[excess != 0], np.uint64(seed), flipped_sums, min_chunk_size=32
    )
    # Flipping the signs of a subset gives at least the observed total if that subset's sum is at most 0.
    p_value = (1 + (flipped_sums <= 1e-9).sum()) / (1 + RESAMPLE_COUNT)
    adoption_count = len(pairs.time)
    null_mean = np.clip(followed_count - excess.sum(), 0, adoption_count)
    standard_error = np.sqrt(np.square(excess).sum()) / max(adoption_count - null_mean, 1)
    return ShuffleTestResult(
        adoption_count,
        followed_count,
        float(null_mean),
        float(p_value),
        float(standard_error),
        single_adoption_fraction=float(np.mean(~has_history)) if adoption_count else 0.0,
    )


@bare_kernel
def _sum_random_subsets(start: int, stop: int, values: np.ndarray, seed: np.uint64, sums: np.ndarray) -> None:
    """Fill `sums[start:stop]`, each with the sum of a subset that holds every value with probability 1/2."""
    for resample in range(start, stop):
        stream = mix_bits(seed, resample)
        total = 0.0
        for word_start in range(0, len(values), 64):
            bits = mix_bits(stream, word_start)
            for index in range(word_start, min(word_start + 64, len(values))):
                total += values[index] * np.int64(bits & np.uint64(1))
                bits >>= np.uint64(1)
        sums[resample] = total
