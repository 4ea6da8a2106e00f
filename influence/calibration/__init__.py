"""Conversion of model scores to probabilities: scaling, time to event, item launches and drift correction."""
