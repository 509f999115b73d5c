"""Which rows form one method, and the units of their scores, through the REST API."""

import pytest


def build_file(heading, values, seeds=None):
    """Return one `tent` row for each value; the first half scores 0.71 and the rest 0.21."""
    rows = [
        f"tent,{value},{seed},fog,3,{0.71 if index < len(values) / 2 else 0.21}\n"
        for index, (value, seed) in enumerate(zip(values, seeds or range(len(values)), strict=True))
    ]
    return f"method,{heading},seed,corruption,severity,accuracy\n{''.join(rows)}"


@pytest.mark.parametrize(
    ("heading", "values", "seeds", "labels"),
    [
        ("norm", ["bn", "gn"], None, ["tent(norm=bn)", "tent(norm=gn)"]),
        ("norm", ["bn", "gn"], [0, 0], ["tent(norm=bn)", "tent(norm=gn)"]),
        ("norm", ["bn", "BN", "", ""], None, ["tent(norm=bn)", "tent(norm=none)"]),
        (
            "lr",
            ["1e-3", "0.001", "0.00025", "2.5e-4"],
            None,
            ["tent(lr=0.001)", "tent(lr=0.00025)"],
        ),
        ("backbone", ["r50", "vit"], None, ["tent(backbone=r50)", "tent(backbone=vit)"]),
        ("params.rho", [1, 2], None, ["tent(rho=1)", "tent(rho=2)"]),
        ("flavor", ["a", "a", "b", "b"], None, ["tent(flavor=a)", "tent(flavor=b)"]),
        ("flavor", ["a", "b"], [0, 0], ["tent(flavor=a)", "tent(flavor=b)"]),
        ("loss", ["ce", "ce", "focal", "focal"], None, ["tent(loss=ce)", "tent(loss=focal)"]),
    ],
)
def test_import_splits_method_by_describing_column(importer, heading, values, seeds, labels):
    job = importer.import_file(build_file(heading, values, seeds))
    means = {method["method"]: method["mean"] for method in importer.compare(job)["methods"]}
    assert means == pytest.approx(dict(zip(labels, [0.71, 0.21], strict=True)))


@pytest.mark.parametrize(
    ("heading", "values"),
    [
        ("run_id", ["a", "b", "c", "d"]),
        ("host", ["x", "x", "y", "y"]),
        ("Notes", ["", "", "rerun", "rerun"]),
        ("loss", [0.5, 0.5, 0.7, 0.7]),
        ("params.output_dir", ["out/0", "out/1", "out/2", "out/3"]),
        ("metrics.sharpness", [1, 1, 2, 2]),
        ("sharpness", [0.4182, 0.3377, 0.5121, 0.4713]),
    ],
)
def test_import_ignores_run_annotations(importer, heading, values):
    job = importer.import_file(build_file(heading, values))
    assert (job["methods"], job["notes"]) == (["tent"], [f"Columns ignored: {heading!r}."])


def test_import_ignores_column_that_describes_cell(importer):
    rows = "".join(
        f"a,{seed},fog,3,weather,.5\na,{seed},pixelate,3,digital,.6\n" for seed in (0, 1)
    )
    job = importer.import_file(f"method,seed,corruption,severity,family,accuracy\n{rows}")
    assert job["methods"] == ["a"]


def test_import_merges_spellings_of_one_method(importer):
    labels = ["tent", "Tent.", "\uff54ent"]
    rows = "".join(f"{label},{seed},fog,3,0\uff0e5\n" for seed, label in enumerate(labels))
    text = f"```csv\nmethod,seed,corruption,severity,accuracy\n{rows}```\n"
    assert importer.import_accuracies(text) == {("tent", seed, "fog", 3): 0.5 for seed in range(3)}


def test_import_rejects_ambiguous_column(importer):
    message = importer.get_rejection(build_file("flavor", ["a", "b", "c"]))
    assert "different methods, or annotate runs" in message
    assert "'params.flavor'" in message


def test_import_splits_rows_of_wide_table(importer):
    text = "method,norm,seed,fog\n,,,3\ntent,bn,0,.71\ntent,gn,1,.21\n"
    assert importer.import_accuracies(text) == {
        ("tent(norm=bn)", 0, "fog", 3): 0.71,
        ("tent(norm=gn)", 1, "fog", 3): 0.21,
    }


def test_compare_pairs_split_methods_with_matching_baseline(importer):
    means = {("source", "bn"): 0.3, ("source", "gn"): 0.6, ("tent", "bn"): 0.7, ("tent", "gn"): 0.2}
    rows = "".join(f"{method},{norm},fog,3,{mean}\n" for (method, norm), mean in means.items())
    job = importer.import_file(f"method,norm,corruption,severity,accuracy\n{rows}")
    comparisons = importer.compare(job, baseline="source")["comparisons"]
    assert {actual["method"]: actual["difference"] for actual in comparisons} == pytest.approx(
        {"tent(norm=bn)": 0.4, "tent(norm=gn)": -0.4}
    )


def test_compare_keeps_differently_described_imports_apart(importer):
    first = importer.import_file(build_file("norm", ["bn", "bn"], [0, 1]))
    second = importer.import_file(build_file("norm", ["gn", "gn"], [2, 3]))
    assert [method["n"] for method in importer.compare(first, second)["methods"]] == [2, 2]


@pytest.mark.parametrize(
    ("label", "norm"),
    [("BN (eps=1e-5)", "BN"), ("Batch (eps=1e-5)", "batch"), ("BN (eps=1) + Tent", "BN")],
)
def test_import_strips_options_and_spaces_from_norm(importer, label, norm):
    rows = "".join(
        f"{label},{seed},fog,3,{0.5 + seed / 100}\nOurs,{seed},fog,3,{0.7 + seed / 50}\n"
        for seed in range(3)
    )
    job = importer.import_file(f"method,seed,corruption,severity,accuracy\n{rows}")
    assert importer.list_results(job)[0]["norm"] == norm
    assert importer.compare(job)["comparisons"][0]["verdict"] == "better"


@pytest.mark.parametrize(
    ("headings", "scores", "options", "expected"),
    [
        ("accuracy,ece", ["71,0.8", "72,3.5"], {"unit": "percent"}, {"ece": 0.008}),
        ("accuracy (%),ece", ["71,0.8", "72,3.5"], {}, {"ece": 0.008}),
        ("accuracy,ece (%)", ["71,0.8"], {"unit": "percent"}, {"ece": 0.008}),
        ("accuracy,ece", ["71,0.8%"], {"unit": "percent"}, {"ece": 0.008}),
        ("accuracy,ece (fraction)", ["71,0.8"], {"unit": "percent"}, {"ece": 0.8}),
        ("accuracy,brier (%)", ["0.71,0.8"], {}, {"brier": 0.008}),
    ],
)
def test_import_scales_calibration_scores(importer, headings, scores, options, expected):
    rows = "".join(f"a,{seed},fog,3,{values}\n" for seed, values in enumerate(scores))
    job = importer.import_file(f"method,seed,corruption,severity,{headings}\n{rows}", **options)
    result = importer.list_results(job)[0]
    assert {name: result[name] for name in expected} == expected
    assert result["accuracy"] == 0.71


@pytest.mark.parametrize(
    ("heading", "accuracy", "options"),
    [("accuracy", "71", {"unit": "percent"}), ("accuracy (%)", "71", {}), ("accuracy", "71%", {})],
)
def test_import_rejects_ambiguous_ece(importer, heading, accuracy, options):
    text = f"method,corruption,severity,{heading},ece\na,fog,3,{accuracy},0.8\n"
    assert "could be 0.8% or the fraction 0.8" in importer.get_rejection(text, **options)
