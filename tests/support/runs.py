"""Write jobs and outcomes directly to the database, for tests that need no compute."""

from jsnorm.data.catalog import get_dataset_info
from jsnorm.schemas.records import CellResult, DataIdentity, RunOutcome, RunRecord
from jsnorm.services import submission
from jsnorm.spec import parse_spec
from tests.support.service import create_tiny_spec

DATA = DataIdentity(dataset="digits", source="synthetic", origin="clean")


def submit_job(database, key=None, **changes):
    with database.write() as connection:
        plan = submission.plan_submission(
            connection, parse_spec(create_tiny_spec(**changes)), get_dataset_info("digits")
        )
        return submission.store_job(connection, plan, key)


def create_outcome(accuracy=0.5, **record):
    cell = CellResult(
        corruption="clean", severity=0, data=DATA, images=40, metrics={"accuracy": accuracy}
    )
    return RunOutcome(cells=[cell], record=RunRecord(**record), training_key="key", weights=None)


def run_in_transaction(database, operation, *arguments):
    with database.write() as connection:
        return operation(connection, *arguments)
