"""The manual's batch script, as a plain process that receives SLURM's signals."""

import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest

from tests.cluster.harness import Cluster, get_result_rows, wait_for_job
from tests.support.service import Command, create_tiny_spec

pytestmark = pytest.mark.slow
PAGE = Path(__file__).parents[2] / "docs" / "slurm.md"
SPEC = create_tiny_spec(norms=["plugin/blocking"], seeds=1, reuse=False)


def start_batch_job(cluster, job_id):
    directory, settings = cluster.directory, cluster.api.settings
    values = {name: getattr(settings, f"{name}_url") for name in ("database", "broker", "artifact")}
    lines = [
        f"export JSNORM_{name.upper()}_URL={shlex.quote(url)}\n" for name, url in values.items()
    ]
    (directory / "jsnorm.env").write_text("".join(lines))
    script = re.search(r"```bash\n(.*?)```", PAGE.read_text(), re.S)[1]
    env = {key: value for key, value in cluster.api.env.items() if not key.endswith("_URL")} | {
        "HOME": str(directory),
        "TMPDIR": str(directory),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "SLURM_JOB_ID": str(job_id),
        "IDLE_TIMEOUT": "3",
    }
    batch_job = Command(directory / f"slurm-{job_id}.out", env, "-c", script, program="bash")
    cluster.callback(batch_job.stop)
    return batch_job


def test_batch_jobs_hand_runs_back_and_end_when_idle(tmp_path):
    with Cluster(tmp_path, "postgresql", lease_seconds=60) as cluster:
        cluster.block_file.touch()
        job = cluster.client.submit(SPEC)
        for job_id, signals_all in enumerate([False, True], 1):
            batch_job = start_batch_job(cluster, job_id)
            batch_job.wait_for_output("claimed")
            # At the time limit and on scancel, every process is signalled, children first.
            for process in batch_job.list_descendants() * signals_all:
                process.send_signal(signal.SIGTERM)
            batch_job.stop()
            assert (batch_job.process.returncode, "crashed" in batch_job.output) == (0, False)
            [run] = job.detail().runs
            assert (run.status, run.attempt) == ("queued", job_id)
        cluster.unblock_runs()
        reference = cluster.client.submit(SPEC)
        assert start_batch_job(cluster, 3).process.wait(240) == 0
        assert wait_for_job(job).status == "succeeded"
        assert get_result_rows(job) == get_result_rows(reference)
