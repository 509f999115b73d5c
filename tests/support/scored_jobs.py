"""Jobs that pass through the real submission and queue, with synthetic scores."""

import zlib

import numpy as np

from jsnorm.data.catalog import get_dataset_info
from jsnorm.schemas.records import CalibrationBins, CellResult, DataIdentity, RunOutcome, RunRecord
from jsnorm.services import submission
from jsnorm.spec import parse_spec
from jsnorm.spec.plan import RunPlan
from jsnorm.storage import queue

SPEC = {
    "dataset": "digits",
    "model": "simple_cnn",
    "norms": ["batch", "instance"],
    "seeds": 3,
    "tune": False,
    "evaluate": {"corruptions": ["fog", "contrast"], "severities": [1, 5], "images": [0, 50]},
}


def generate_results(plan, origin="generated"):
    """Yield results that depend only on `plan`. Accuracy is 0.9 for `instance`, and else 0.4."""
    first, end = plan.evaluate.images
    for adapt in plan.evaluate.adapt:
        for corruption, severity in plan.evaluate.cells:
            key = repr((plan.norm, plan.train, plan.seed, adapt, corruption, severity, first, end))
            generator = np.random.default_rng(zlib.crc32(key.encode()))
            correct = generator.random(end - first) < (0.9 if plan.norm.kind == "instance" else 0.4)
            bin_samples = np.array_split(correct, [10 + severity])
            data = {"origin": origin, "constants": "cifar"} if severity else {"origin": "clean"}
            if data["origin"] == "generated":
                data |= {"generator_version": 1, "seed": plan.data.seed}
            yield CellResult(
                adapt=adapt,
                corruption=corruption,
                severity=severity,
                data=DataIdentity(dataset=plan.dataset, source="0123abc", **data),
                first_image=first,
                images=end - first,
                metrics={"accuracy": correct.mean()}
                | dict(zip(["nll", "brier", "ece"], generator.random(3), strict=True)),
                bins=CalibrationBins(
                    counts=[0, *map(len, bin_samples)],
                    confidence=[0, 0.4, 0.7 + severity / 20],
                    accuracy=[0, *(samples.mean() for samples in bin_samples)],
                ),
                correct=np.packbits(correct).tobytes(),
                key=key,
            )


def create_scored_job(
    database, fail=(), runs=None, origin="generated", record=None, provenance=None, **changes
):
    """Submit a job and finish its first `runs` runs, failing the (norm, seed) pairs in `fail`."""
    changes["evaluate"] = SPEC["evaluate"] | changes.get("evaluate", {})
    spec = parse_spec(SPEC | changes)
    with database.write() as connection:
        job_plan = submission.plan_submission(connection, spec, get_dataset_info(spec.dataset))
        job_id = submission.store_job(connection, job_plan)
        for _ in range(job_plan.run_count if runs is None else runs):
            claim = queue.claim_run(connection, "any", "worker")
            plan = RunPlan.model_validate(claim.plan)
            queue.pin_provenance(connection, claim.run_id, claim.attempt, provenance or {})
            if (plan.norm.kind, plan.seed) in fail:
                queue.fail_run(connection, claim, "the loss became NaN", "", whole_job=False)
                continue
            outcome = RunOutcome(
                cells=list(generate_results(plan, origin)),
                record=RunRecord(**record or {}),
                training_key="key",
                weights=None,
            )
            queue.complete_run(connection, claim, outcome, "")
    return job_id
