"""Models that read one row of history features per query."""
