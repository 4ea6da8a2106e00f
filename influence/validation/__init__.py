"""Checks of the input tables: timestamps, gaps, attribute leakage and compatibility with a trained run."""
