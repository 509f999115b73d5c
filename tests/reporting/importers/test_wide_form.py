"""Tables with a column for each corruption, imported through the REST API."""

import pandas as pd
import pytest

EXPECTED = {
    ("batch", 0, "fog", 5): 0.65,
    ("batch", 0, "snow", 5): 0.6,
    ("mine", 0, "fog", 5): 0.85,
    ("mine", 0, "snow", 5): 0.8,
}
ERROR_ROWS = "batch,35,40\nmine,15,20\n"
ACCURACY_ROWS = "batch,0.65,0.6\nmine,0.85,0.8\n"


@pytest.mark.parametrize(
    "text",
    [
        f"Error (%),fog,snow\n,5,5\n{ERROR_ROWS}",
        f",fog,snow\nTop-1 error (%),5,5\n{ERROR_ROWS}",
        f"Table 2: Error rates (%) on CIFAR-10-C\n,fog,snow\n,5,5\n{ERROR_ROWS}",
        f"# test error in percent\n,fog,snow\n,5,5\n{ERROR_ROWS}",
        f",fog,snow\n,5,5\n{ERROR_ROWS}\nTable 2: classification error (%)\n",
        f",Fog error (%),Snow error (%)\n,5,5\n{ERROR_ROWS}",
        f"method,fog_5_err_pct,snow_5_err_pct\n{ERROR_ROWS}",
        f"Error (%) at severity 5\nMethod,Fog,Snow\n{ERROR_ROWS}",
        f"Error (%),fog,snow\n,5E+00,5\n{ERROR_ROWS}Mean,25,30\n",
        "fog,snow,Error (%)\n5,5,\n35,40,batch\n15,20,mine\n",
        f"Top-1 (%) ↓,fog,snow\n,5,5\n{ERROR_ROWS}",
        "Network,Error (%),fog 5,snow 5\nbatch,8,35,40\nmine,7,15,20\n",
        f"Accuracy with the focal loss\n,fog,snow\n,5,5\n{ACCURACY_ROWS}",
        "Error,fog,snow\n,5,5\nbatch,0.35,0.4\nmine,0.15,0.2\n",
        "Method,Severity,Fog,Snow,Mean error\nbatch,5,35%,40%,37.5%\nmine,5,15%,20%,17.5%\n",
        "method,metric,fog 5,snow 5\nbatch,error,.35,.4\nmine,error,.15,.2\n",
        "Accuracy (%) ± standard error,fog,snow\n,5,5\nbatch,65 ± 1,60 ± 2\nmine,85 ± 1,80 ± 1\n",
        f"Trained on 10% of the labels\n,fog,snow\n,5,5\n{ACCURACY_ROWS}",
        ",Clean error,fog,snow\n,,5,5\nbatch,,.35,.4\nmine,,.15,.2\n",
    ],
)
def test_import_takes_metric_and_unit_that_table_states(importer, text):
    assert importer.import_accuracies(text) == pytest.approx(EXPECTED)


def test_compare_finds_lower_error_better(importer):
    rows = "batch,0,35\nbatch,1,36\nbatch,2,34\nmine,0,15\nmine,1,15\nmine,2,16\n"
    job = importer.import_file(f"Error (%),seed,fog\n,,3\n{rows}", unit="percent")
    assert importer.compare(job)["comparisons"][0]["verdict"] == "better"
    assert job["notes"] == ["Read as the error, since the table says 'Error (%)'."]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (f"method,fog,snow\n{ACCURACY_ROWS}", {}),
        (f",Fog,Snow\n{ACCURACY_ROWS}".replace(",", ";").replace(".", ","), {}),
        (f"Method,Fog,Snow\n{ERROR_ROWS}", {"metric": "error", "unit": "percent"}),
        (f"Method,Weather,\n,Fog,Snow\n{ACCURACY_ROWS}", {}),
        ("Rank,Model,Params (M),Fog,Snow,Avg.\n2,batch,11,.65,.6,.6\n1,mine,12,.85,.8,.8\n", {}),
        ("Model,CIFAR-10,Fog,Snow,Val loss\nbatch,.9,.65,.6,.3\nmine,.9,.85,.8,.2\n", {}),
        ("| Method | Fog | Snow |\n|---|--:|--:|\n| batch | .65 | .6 |\n| mine | .85 | .8 |\n", {}),
        ("Fog,Snow,Method\n.65,.6,batch\n.85,.8,mine\n", {}),
        (f"Error analysis\nmethod,fog,snow\n{ACCURACY_ROWS}", {}),
        (
            "method,corruption,accuracy\nbatch,fog,.65\nbatch,snow,.6\nmine,fog,.85\nmine,snow,.8",
            {},
        ),
    ],
)
def test_import_takes_severity_from_option(importer, text, options):
    assert importer.import_accuracies(text, severity=5, **options) == pytest.approx(EXPECTED)
    assert "set the option severity" in importer.get_rejection(text, **options)


def test_import_expands_abbreviated_corruptions(importer):
    text = "Method,Clean,Gauss.,Shot,Impul.,Defoc.,Brit.,JPEG,Rain\nbatch,.9,.1,.2,.3,.4,.5,-,.7\n"
    assert {key[2:]: v for key, v in importer.import_accuracies(text, severity=3).items()} == {
        ("clean", 0): 0.9,
        ("gaussian_noise", 3): 0.1,
        ("shot_noise", 3): 0.2,
        ("impulse_noise", 3): 0.3,
        ("defocus_blur", 3): 0.4,
        ("brightness", 3): 0.5,
        ("rain", 3): 0.7,
    }


@pytest.mark.parametrize(
    "text",
    [
        ",rain,rain,bit_error\n,1,2,1\nbatch,.9,.8,.7\n",
        "Model,Rain,,Bit error\nSeverity,1,2,1\nbatch,.9,.8,.7\n",
        "method,severity,rain,bit_error\nbatch,1,.9,.7\nbatch,2,.8,\n",
    ],
)
def test_import_accepts_only_corruptions_outside_catalog(importer, text):
    assert importer.import_accuracies(text) == {
        ("batch", 0, "rain", 1): 0.9,
        ("batch", 0, "rain", 2): 0.8,
        ("batch", 0, "bit_error", 1): 0.7,
    }


def test_import_reads_pandas_pivot_of_errors(importer):
    frame = pd.DataFrame(
        [(*key, 1 - accuracy) for key, accuracy in EXPECTED.items()],
        columns=["method", "seed", "corruption", "severity", "error"],
    ).assign(seed=7)
    pivot = frame.pivot(index=["method", "seed"], columns=["corruption", "severity"])
    expected = {(method, 7, *cell): value for (method, _, *cell), value in EXPECTED.items()}
    assert importer.import_accuracies(pivot.to_csv()) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (f"Accuracy\nError,fog,snow\n,5,5\n{ACCURACY_ROWS}", {}, "accuracy ('Accuracy') or the"),
        (f",fog acc,snow err\n,5,5\n{ACCURACY_ROWS}", {}, "accuracy ('fog acc') and the error"),
        (f"ECE,fog,snow\n,5,5\n{ACCURACY_ROWS}", {}, "could be the ECE"),
        (f"Top-5 error,fog,snow\n,5,5\n{ACCURACY_ROWS}", {}, "could be the top-5"),
        ("Network,mCE,Fog\nbatch,.7,.6\n", {"severity": 5}, "could be the mCE"),
        (f"Error,fog,snow\n,5,5\n{ACCURACY_ROWS}", {"metric": "accuracy"}, "says 'Error'"),
        (f"method,fog,snow\n{ACCURACY_ROWS}", {"severity": 5, "name": "errors"}, "or the error"),
        ("method,fog (%),snow\nbatch,65,0.6\n", {"severity": 5}, "the unit is not the same"),
        (f"Severity 5\nmethod,fog,snow\n{ACCURACY_ROWS}", {"severity": 3}, "5 here, but 3"),
        ("method,fog,snow\nbatch,3,5\nmine,2,4\n", {"unit": "percent"}, "severities or the scores"),
        ("Clean,Fog\n.9,.7\n", {"severity": 5}, "lacks method"),
        ("method,fog,fog\nbatch,.9,.7\n", {"severity": 5}, "repeats a corruption"),
        ("method,fog,gaussian\nbatch,.3,.5\n", {"severity": 5}, "gaussian_noise or gaussian_blur"),
    ],
)
def test_import_rejects_ambiguous_table(importer, text, options, cause):
    assert cause in importer.get_rejection(text, **options)
