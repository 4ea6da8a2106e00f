"""What is predicted: which events are positive labels, and which pairs of user and item are candidates."""

from abc import ABC, abstractmethod

import numpy as np

from influence.data.exposure import find_adoption_times
from influence.data.log import EventLog
from influence.data.pair_history import find_next_event_times
from influence.data.queries import Queries
from influence.data.tables import Tables
from influence.options import Options


class Target(ABC):
    """The definition of the label. Sampling, scoring, retrieval and evaluation all take it from here."""

    @abstractmethod
    def get_events(self, tables: Tables) -> EventLog:
        """Return the rows that make a label positive when they fall in its window."""

    @abstractmethod
    def filter_candidates(self, tables: Tables, queries: Queries) -> np.ndarray:
        """Return bool [queries]: whether each pair can still have an event after its time."""

    @abstractmethod
    def find_repeats(self, tables: Tables, queries: Queries) -> np.ndarray:
        """Return bool [queries]: whether each pair is a candidate that has had an event by its time."""

    def compute_delays(self, tables: Tables, queries: Queries) -> np.ndarray:
        """Return int64 [queries]: the ticks from each query's time to the pair's next event, which must exist."""
        return find_next_event_times(self.get_events(tables), queries) - queries.time

    def compute_labels(self, tables: Tables, queries: Queries, horizon: int) -> np.ndarray:
        """Return bool [queries]: whether each pair has an event in (time, time + horizon]."""
        return find_next_event_times(self.get_events(tables), queries) <= queries.time + horizon


class FirstAdoption(Target):
    """A user's first adoption of an item. A pair that has been adopted is no candidate."""

    def get_events(self, tables: Tables) -> EventLog:
        return tables.log

    def filter_candidates(self, tables: Tables, queries: Queries) -> np.ndarray:
        return find_adoption_times(tables, queries) > queries.time

    def find_repeats(self, tables: Tables, queries: Queries) -> np.ndarray:
        return np.zeros(len(queries.user), bool)


class AnyAction(Target):
    """Any action of an adoption type. A pair that has been adopted is a candidate like any other."""

    def get_events(self, tables: Tables) -> EventLog:
        return tables.events

    def filter_candidates(self, tables: Tables, queries: Queries) -> np.ndarray:
        return np.ones(len(queries.user), bool)

    def find_repeats(self, tables: Tables, queries: Queries) -> np.ndarray:
        return find_adoption_times(tables, queries) <= queries.time


FIRST_ADOPTION = FirstAdoption()
ANY_ACTION = AnyAction()


def get_target(options: Options) -> Target:
    """Return the target that `options` select."""
    return ANY_ACTION if options.repeats else FIRST_ADOPTION
