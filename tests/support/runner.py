"""Execute run plans in this process, with dictionaries in place of the database."""

from jsnorm.core.progress import ignore_progress
from jsnorm.core.settings import Settings
from jsnorm.data.catalog import get_dataset_info
from jsnorm.runs.execution import RunContext
from jsnorm.runs.group_size import GroupSizer
from jsnorm.runs.identity import compute_variant_key, is_reusable
from jsnorm.runs.scheduler import RunScheduler
from jsnorm.schemas.records import StoredTraining
from jsnorm.spec import parse_spec
from jsnorm.spec.documents import apply_overrides
from jsnorm.spec.plan import plan_job
from jsnorm.training.cuda_graphs import use_device

TINY_SPEC = {
    "dataset": "digits",
    "model": "simple_cnn",
    "norms": ["batch"],
    "tune": False,
    "train": {"epochs": 2, "batch_size": 16, "images": [0, 32]},
    "evaluate": {"corruptions": ["gaussian_noise"], "severities": [3], "images": [0, 24]},
}


def build_plans(spec, checkpoints=None):
    job = plan_job(parse_spec(spec), get_dataset_info(spec["dataset"]), checkpoints or {})
    return [v.plan.model_copy(update={"seed": s}) for v in job.variants for s in job.seeds]


def build_tiny_plan(changes=None, seed=0):
    return build_plans(apply_overrides(TINY_SPEC, {"seeds": [seed], **(changes or {})}))[0]


def execute_group(runs, sizer):
    """Advance all (plan, context) pairs together, and return each outcome or exception."""
    scheduler, results = RunScheduler(runs[0][1].device), {}
    for index, (plan, context) in enumerate(runs):
        scheduler.add_run(index, plan, context)
    with use_device(runs[0][1].device):
        while len(scheduler):
            results.update(scheduler.advance_runs(sizer))
    return [results[index] for index in range(len(runs))]


class Runner:
    def __init__(self, directory, device="cpu"):
        self.settings, self.device = Settings(artifact_url=str(directory)), device
        self.directory, self.trainings, self.results, self.run_count = directory, [], {}, 0

    def create_context(self, progress_callback=ignore_progress, earlier_key_prefixes=()):
        self.run_count += 1
        return RunContext(
            self.settings,
            self.device,
            f"runs/{self.run_count}",
            list(earlier_key_prefixes),
            progress_callback,
            self.pin_provenance,
            self.find_training,
            lambda keys: {key: self.results[key] for key in keys if key in self.results},
        )

    def __call__(self, plan, progress_callback=ignore_progress, earlier_key_prefixes=()):
        context = self.create_context(progress_callback, earlier_key_prefixes)
        [outcome] = execute_group([(plan, context)], GroupSizer(1, 1))
        if isinstance(outcome, Exception):
            raise outcome
        self.results |= {cell.key: cell for cell in outcome.cells}
        if outcome.weights:
            training = StoredTraining(
                run_id=self.run_count,
                **outcome.model_dump(include={"weights", "training_key", "record"}),
            )
            variant_key = compute_variant_key(plan.model_dump(mode="json"))
            self.trainings.append((variant_key, plan.seed, self.provenance, training))
        return outcome

    def pin_provenance(self, provenance):
        self.provenance = provenance

    def find_training(self, variant_key, seed, provenance):
        for *identity, stored_provenance, training in reversed(self.trainings):
            if identity == [variant_key, seed] and is_reusable(stored_provenance, provenance):
                return training
        return None

    def read_weights(self, outcome):
        return (self.directory / outcome.weights).read_bytes()
