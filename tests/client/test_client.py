import pytest
from safetensors.numpy import load_file
from scipy import stats

import jsnorm
from jsnorm.core.errors import InvalidInputError, JobFailed, NotFoundError, UnavailableError
from tests.support.servers import find_free_port
from tests.support.service import create_tiny_spec


def test_job_comparison_matches_scipy(service, tmp_path):
    cells = {"corruptions": ["contrast", "gaussian_noise"], "severities": [1, 5]}
    spec = create_tiny_spec(
        norms=["batch", "js_batch", "r_layer", "instance"], seeds=3, evaluate=cells
    )
    job = jsnorm.Client(service.url).submit(spec).wait()
    results = job.results()
    assert len(results) == len(results.groupby(["method", "seed", "corruption", "severity"])) == 60

    corrupted = results[results.corruption != "clean"]
    means = corrupted.groupby(["method", "seed"]).accuracy.mean()
    expected = stats.ttest_rel(means["r_layer"], means["batch"])
    [difference] = [c for c in job.compare(baseline="batch").comparisons if c.method == "r_layer"]
    assert difference.p_value == pytest.approx(expected.pvalue)
    assert (difference.ci_low, difference.ci_high) == pytest.approx(
        tuple(expected.confidence_interval())
    )

    run_id = int(job.runs().id[2])
    assert service.client.run(run_id).record.layers[0].noise_lambda is not None
    assert load_file(service.client.download_weights(run_id, tmp_path / "w.safetensors"))
    assert job.id in set(service.client.jobs(search="js_batch").id)

    assert service.http.get(f"/jobs/{job.id}").is_success
    [api] = service.list_descendants("jsnorm_api")
    assert not any("libtorch" in mapped.path for mapped in api.memory_maps())


def test_delete_preserves_job_that_reused_runs(service, tmp_path):
    spec = create_tiny_spec(norms=["batch"], seeds=[901])
    first, second = (service.client.submit(spec).wait() for _ in range(2))
    [original], [reused] = first.detail().runs, second.detail().runs
    assert reused.reused_from == original.id
    before = second.results()
    first.delete()
    assert second.results().equals(before)
    assert load_file(service.client.download_weights(reused.id, tmp_path / "w.safetensors"))


def test_client_errors_name_cause(service, home):
    with pytest.raises(InvalidInputError) as raised:
        service.client.submit(create_tiny_spec(dataset="digit"))
    assert raised.value.problems[0]["nearest"] == "digits"
    with pytest.raises(NotFoundError, match="no job 999999"):
        service.client.job(999_999).wait()
    with pytest.raises(JobFailed, match="jsnorm retry"):
        service.client.submit(
            create_tiny_spec(device="gpu", train={"epochs": 10_000})
        ).cancel().wait()
    with pytest.raises(UnavailableError, match="jsnorm serve"):
        jsnorm.Client()
    with pytest.raises(UnavailableError, match="jsnorm serve"):
        jsnorm.Client(f"127.0.0.1:{find_free_port()}").workers()
