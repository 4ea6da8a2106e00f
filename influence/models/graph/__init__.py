"""Models that read ego networks or the whole graph."""
