"""Peer influence: the shuffle test, cascade simulation and seed selection."""
