"""Log ratios that compare the item and its adopters with the user and the items that the user typically adopts.

Each is the difference between two log-transformed features of the `item` and `user` groups.
"""

import numpy as np

from influence.features.base import FeatureColumn, FeatureGroup, FeatureRequest

# The numerator and the denominator of each column, as "group.column".
RATIOS = {
    "age": ("item.since_first", "user.usual_item_age"),
    "size": ("item.adopters", "user.usual_item_size"),
    "pace": ("item.within_1", "user.usual_item_pace"),
    "experience": ("user.adoptions", "item.adopters_experience"),
}
COLUMNS = {
    name: FeatureColumn(None, f"log ratio of `{numerator}` to `{denominator}`")
    for name, (numerator, denominator) in RATIOS.items()
}


def fill_features(request: FeatureRequest, out: np.ndarray) -> None:
    """Write the group's values into `out`, one record per query."""
    for name, (numerator, denominator) in RATIOS.items():
        out[name] = request.get_feature(numerator) - request.get_feature(denominator)


GROUP = FeatureGroup("ratios", 1, COLUMNS, fill_features, sort_key="item")
