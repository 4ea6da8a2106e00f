"""Compare the default model with the simulator's true probabilities: `python -m benchmarks.truth`.

It trains on 20 days and scores every exposed pair on four later days. The last column is the AUC that the true
probabilities themselves reach.

A (user, item) pair is exposed if a followee of the user has adopted the item and the user has not. Network lift is
the AUC gained over a model that does not use the graph.
"""

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

import influence
from influence.data.simulate import DAY, START

SCENARIOS = {
    "influence and homophily": {},
    "influence only": {"homophily": 0},
    "homophily only": {"influence": 0},
    "neither": {"influence": 0, "homophily": 0},
}

if __name__ == "__main__":
    print(
        "| planted | network lift | forecast / truth | median factor off | AUC | best possible |\n" + "|---" * 6 + "|"
    )
    for name, parameters in SCENARIOS.items():
        simulation = influence.simulate(3000, 30_000, 100, **parameters)
        model = influence.fit(
            simulation.follows, simulation.actions.filter(pl.col("time") <= START + 20 * DAY), horizon="1d"
        )
        tables = model.read(simulation.follows, simulation.actions)
        predictions = pl.concat(
            model.predict(tables, at=START + day * DAY, among="exposed") for day in (21, 23, 25, 27)
        )
        predictions = predictions.join(simulation.actions, on=["user", "item"], how="left", maintain_order="left")
        label = (predictions["time_right"] <= predictions["time"] + DAY).fill_null(False).to_numpy()
        predicted = predictions["probability"].to_numpy()
        true_probability = simulation.probability(*predictions[:, :3], DAY)
        lift = "{auc:+.3f} ({low:+.3f} to {high:+.3f})".format(**model.evaluate()["network_lift"])
        median_error_factor = np.exp(np.median(np.abs(np.log(predicted / true_probability))))
        aucs = f"{roc_auc_score(label, predicted):.3f} | {roc_auc_score(label, true_probability):.3f}"
        print(
            f"| {name} | {lift} | {predicted.sum() / true_probability.sum():.2f} | {median_error_factor:.2f} | {aucs} |"
        )
