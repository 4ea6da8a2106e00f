"""Metrics, baselines, and the evaluation of scores and lists on held-out data."""
