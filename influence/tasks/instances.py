"""Instances: labeled queries of (user, item, time), with their sampling weights and their split."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from influence.data.queries import Queries
from influence.errors import ValidationError

MIN_INSTANCES_PER_LABEL = 5  # distinct positive pairs, and distinct negative ones, in each split


class Split(IntEnum):
    """What an instance is used for. The values are stored in prepared datasets."""

    TRAIN = 0
    VALID = 1
    TEST = 2
    GAP = 3  # its label window reaches into the next split, so only the final refit on all data uses it
    SAME_ITEM = 4  # a negative with the item and time of a test positive, for the same-item AUC only
    CALIBRATION = 5  # the test's positives with new negatives that no model learns from, to calibrate the refit


class Stratum(IntEnum):
    """The kinds of query. Each is sampled and calibrated separately."""

    UNEXPOSED = 0
    EXPOSED = 1  # the user follows someone who has adopted the item
    LAUNCH = 2  # nobody has acted on the item. The label is conditional on someone doing so within the horizon.
    REPEAT = 3  # the user has adopted the item, and may act on it again
    # The user has no action yet, and the label is conditional on their first one falling within the horizon.
    ANONYMOUS_ARRIVAL = 4  # nothing is known about the user
    LISTED_ARRIVAL = 5  # only an undated row of the users table is

    @classmethod
    def from_masks(cls, is_exposed: np.ndarray, is_unlaunched: np.ndarray, is_repeat: np.ndarray) -> np.ndarray:
        """Return the stratum of each known user's query as int8."""
        masks = [is_unlaunched, is_repeat, is_exposed]
        return np.select(masks, [cls.LAUNCH, cls.REPEAT, cls.EXPOSED], cls.UNEXPOSED).astype(np.int8)


UNCONDITIONAL_STRATA = (Stratum.UNEXPOSED, Stratum.EXPOSED, Stratum.REPEAT)
ARRIVAL_STRATA = (Stratum.ANONYMOUS_ARRIVAL, Stratum.LISTED_ARRIVAL)
SPLIT_NAMES = {Split.TRAIN: "training", Split.VALID: "validation", Split.TEST: "test"}


class Instances(NamedTuple):
    """Columns of equal length, with one entry per instance."""

    user: np.ndarray  # int32
    item: np.ndarray  # int32
    time: np.ndarray  # int64: the last tick that the model may read
    label: np.ndarray  # bool
    stratum: np.ndarray  # int8, a `Stratum`
    weight: np.ndarray  # float64: how many instances of the whole population this one stands for
    offset: np.ndarray  # float32: the log odds that sampling added. Training adds it to the model's logit.
    split: np.ndarray  # int8, a `Split`

    @classmethod
    def from_queries(cls, queries: Queries, label: np.ndarray, split: np.ndarray | Split) -> "Instances":
        """Return exposed instances with weight 1 and offset 0."""
        count = len(label)
        return cls(
            user=queries.user,
            item=queries.item,
            time=queries.time,
            label=label.astype(bool),
            stratum=np.full(count, Stratum.EXPOSED, np.int8),
            weight=np.ones(count),
            offset=np.zeros(count, np.float32),
            split=np.full(count, split, np.int8),
        )

    @classmethod
    def from_sample(
        cls,
        queries: Queries,
        label: np.ndarray,
        stratum: np.ndarray,
        positive_rate: np.ndarray,
        expected_draws: np.ndarray,
    ) -> "Instances":
        """Return sampled instances with their weights and offsets, and the split 0.

        Args:
            queries: The distinct sampled queries.
            label: Their labels.
            stratum: Their strata.
            positive_rate: The probability that each is in the sample if it is positive.
            expected_draws: How often each is expected to be drawn as a negative.
        """
        negative_weight = -1 / np.expm1(-expected_draws)
        return cls(
            user=queries.user,
            item=queries.item,
            time=queries.time,
            label=label,
            stratum=stratum,
            weight=np.where(label, 1 / positive_rate, negative_weight),
            offset=np.log(positive_rate * negative_weight).astype(np.float32),
            split=np.zeros(len(label), np.int8),
        )

    @classmethod
    def from_chunks(cls, chunks: list["Instances"]) -> "Instances":
        return cls(*(np.concatenate(column) for column in zip(*chunks, strict=True)))

    @property
    def queries(self) -> Queries:
        """What a model is asked. The user of an anonymous arrival is hidden."""
        users = np.where(self.stratum == Stratum.ANONYMOUS_ARRIVAL, -1, self.user)
        return Queries.from_arrays(users, self.item, self.time)

    @property
    def exposed_mask(self) -> np.ndarray:
        return self.stratum == Stratum.EXPOSED

    def is_in_strata(self, *strata: Stratum) -> np.ndarray:
        return np.isin(self.stratum, strata)

    def take(self, rows: np.ndarray | slice) -> "Instances":
        """Return the instances that `rows` selects, as an index into each column."""
        return Instances(*(column[rows] for column in self))

    def get_split_rows(self, *splits: Split) -> np.ndarray:
        """Return the indices of the instances in any of these splits."""
        return np.flatnonzero(np.isin(self.split, splits))

    def get_stratum_masks(self) -> list[np.ndarray]:
        """Return a mask for each `Stratum`. One that lacks positives or negatives gets the unconditional strata."""
        fallback = self.is_in_strata(*UNCONDITIONAL_STRATA)
        return [self.stratum == stratum if self.has_both_labels(stratum) else fallback for stratum in Stratum]

    def has_both_labels(self, stratum: Stratum) -> bool:
        labels = self.label[self.stratum == stratum]
        return bool(labels.any() and not labels.all())

    def estimate_intercepts(self, score: np.ndarray | float = 0.0) -> list[float]:
        """Return each stratum's log odds in the sample, less its mean of `offset + score`: roughly its intercept."""
        logits = self.offset + score
        intercepts = []
        for mask in self.get_stratum_masks():
            positive_count = self.label[mask].sum()
            negative_count = mask.sum() - positive_count
            intercepts.append(np.log((positive_count + 1) / (negative_count + 1)) - logits[mask].mean())
        return intercepts

    def validate_label_counts(self, source: str, hint: str, only_test: bool = False) -> None:
        """Raise `ValidationError`, with `source` and `hint`, if a split has too few pairs with a label."""
        for split in [Split.TEST] if only_test else SPLIT_NAMES:
            for label, label_name in ((True, "positives"), (False, "negatives")):
                mask = (self.split == split) & (self.label == label)
                pair_count = len(np.unique(self.user[mask].astype(np.int64) << 32 | self.item[mask]))
                if pair_count < MIN_INSTANCES_PER_LABEL:
                    raise ValidationError(
                        f"{source} leaves too few {label_name}: {pair_count} in the {SPLIT_NAMES[split]} split, "
                        f"which needs {MIN_INSTANCES_PER_LABEL}. {hint}"
                    )
