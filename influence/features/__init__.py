"""History features, computed from the events up to each query's time.

Each module defines a `base.FeatureGroup`, `plan.FEATURE_GROUPS` lists the groups, and `history` computes them.
"""
