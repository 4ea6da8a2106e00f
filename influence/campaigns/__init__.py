"""A campaign: the constraints on a list, its control group, and the measurement of its results."""
