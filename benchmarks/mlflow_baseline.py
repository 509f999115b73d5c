"""MLflow's side of `benchmarks.compare`, run by the Python of MLflow's own environment.

It logs a CSV file's runs, and then answers each line of input with the methods' mean accuracies.
"""

import json
import sys

import mlflow
import pandas as pd
from mlflow.entities import Metric, Param


def log_runs(results: pd.DataFrame, experiment: str) -> None:
    client = mlflow.MlflowClient()
    for (method, seed), cells in results.groupby(["method", "seed"]):
        client.log_batch(
            client.create_run(experiment).info.run_id,
            [Metric(f"{c.corruption}_{c.severity}", c.accuracy, 0, 0) for c in cells.itertuples()],
            [Param("method", str(method)), Param("seed", str(seed))],
        )


def compute_means(experiment: str) -> dict[str, float]:
    runs = mlflow.search_runs([experiment])
    per_seed = runs.filter(like="metrics.").mean(axis=1)
    return dict(per_seed.groupby(runs["params.method"]).agg(["mean", "std", "count"])["mean"])


def main() -> None:
    database, path, artifacts = sys.argv[1:]
    mlflow.set_tracking_uri(database)
    experiment = mlflow.create_experiment("comparison", artifacts)
    log_runs(pd.read_csv(path), experiment)
    print(mlflow.__version__, flush=True)
    for _ in sys.stdin:
        print(json.dumps(compute_means(experiment)), flush=True)


if __name__ == "__main__":
    main()
