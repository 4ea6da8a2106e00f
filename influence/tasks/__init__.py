"""What is asked under each protocol: instances, splits, candidates and metrics."""
