"""Compare corrupted CIFAR-10 with the published files; see also `benchmarks.fidelity`."""

import numpy as np
import pytest

import jsnorm
from benchmarks.fidelity import EXACT, MAX_Z, deviations, npy_md5, published_md5, read_reference
from jsnorm.core.registries.corruptions import SEVERITIES, list_corruption_names
from jsnorm.core.settings import Settings
from jsnorm.data.arrays import compute_file_digest
from jsnorm.data.export import export_suite
from tests.support.resnet26_gn import load_resnet26_gn

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def settings(shared, cifar10_folder, tmp_path_factory):
    settings = Settings(home=tmp_path_factory.mktemp("home"))
    jsnorm.import_data(cifar10_folder, settings=settings)
    jsnorm.import_data(shared / "data" / "frost", settings=settings)
    return settings


@pytest.fixture(scope="module")
def clean(settings):
    return np.array(jsnorm.Suite("cifar10", settings=settings).images("test", "clean", 0))


@pytest.mark.parametrize("name", EXACT)
def test_corrupt_matches_published_checksum(name, clean, shared):
    cells = [jsnorm.corrupt(clean, name, severity) for severity in SEVERITIES]
    assert npy_md5(np.concatenate(cells)) == published_md5(shared)[name]


@pytest.mark.parametrize(
    "name", [name for name in list_corruption_names("image") if name not in EXACT]
)
def test_corrupt_matches_published_statistics(name, clean, shared, settings):
    rows = read_reference(shared, "corruption_statistics.csv")
    references = [row for row in rows if row["corruption"] == name]
    assert len(references) == len(SEVERITIES)
    for row in references:
        corrupted = jsnorm.corrupt(clean[::4], name, int(row["severity"]), settings=settings)
        for z, std_ratio in deviations(clean[::4], corrupted, row):
            assert z < MAX_Z
            assert std_ratio == pytest.approx(1, abs=0.15)


def test_evaluate_matches_published_error(shared, settings, monkeypatch):
    monkeypatch.setenv("JSNORM_HOME", str(settings.home))
    model = load_resnet26_gn(shared / "data" / "checkpoints" / "resnet26_gn.pt")
    published = read_reference(shared, "resnet26_gn_published_error.csv")[-1]
    scores = jsnorm.evaluate(model, "cifar10", "benchmark", [5], images=(0, 600))
    differences = [
        100 * (1 - row.accuracy) - float(published[row.corruption])
        for row in scores.itertuples()
        if row.severity
    ]
    # On 600 images a cell's standard error is 2 points, and most of it is common to all cells.
    assert np.abs(differences).max() < 7
    assert abs(np.mean(differences)) < 3


def test_export_suite_reproduces_published_files(shared, settings, tmp_path):
    export_suite(jsnorm.Suite("cifar10", settings=settings), tmp_path, ["contrast", "shot_noise"])
    for name in ("contrast", "labels"):
        assert compute_file_digest(tmp_path / f"{name}.npy", "md5") == published_md5(shared)[name]
    (tmp_path / "labels.npy").unlink()

    [imported] = jsnorm.import_data(tmp_path, settings=settings)
    assert imported.name == "cifar10"
    assert imported.notes[0].endswith("marked external: shot_noise.")
    suite = jsnorm.Suite("cifar10", settings=settings)
    origins = [suite.get_identity(name).origin for name in ("contrast", "shot_noise", "fog")]
    assert origins == ["published", "external", "generated"]
    assert suite.get_identity("contrast").source == suite.get_identity("clean").source
    rows = np.load(tmp_path / "contrast.npy", mmap_mode="r")[20_005:20_010]
    assert np.array_equal(suite.images("test", "contrast", 3, 5, 10), rows)
    with pytest.raises(jsnorm.JsnormError, match="jsnorm data download cifar10-c"):
        jsnorm.Suite("cifar10", "published", settings=settings).ensure_corruptions(["shot_noise"])
