"""Workbooks, JSON and MLflow's exports, imported through the REST API."""

import io
import json
import zipfile

import pytest
from openpyxl import Workbook

LONG_ROWS = [
    ["method", "seed", "corruption", "severity", "accuracy"],
    ["batch", 0, "fog", 3, 0.712],
    ["mine", 0, "fog", 3, 0.741],
]
EXPECTED = {("batch", 0, "fog", 3): 0.712, ("mine", 0, "fog", 3): 0.741}


def build_workbook(worksheets, number_format="General"):
    workbook = Workbook()
    workbook.remove(workbook.active)
    for title, rows in worksheets.items():
        worksheet = workbook.create_sheet(title)
        for row in rows:
            worksheet.append(row)
        for cell in (*row for row in worksheet.iter_rows()):
            if isinstance(cell.value, float):
                cell.number_format = number_format
    file = io.BytesIO()
    workbook.save(file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("worksheets", "number_format", "options"),
    [
        ({"Sheet1": LONG_ROWS}, "General", {}),
        ({"Sheet1": LONG_ROWS}, "0%", {"unit": "percent"}),
        ({"Read me": [["Run in May"]], "Data": [["Title"], [], *LONG_ROWS]}, "0.0", {}),
        ({"Old": LONG_ROWS[:2], "New": LONG_ROWS}, "General", {"sheet": "new"}),
        ({"A": [[None, "fog"], [None, 3], ["batch", 71.2], ["mine", 74.1]]}, '0.0"%"', {}),
        ({"Error": [["Method", "Fog"], ["batch", 0.288], ["mine", 0.259]]}, "0%", {"severity": 3}),
    ],
)
def test_import_reads_workbook(importer, worksheets, number_format, options):
    body = build_workbook(worksheets, number_format)
    assert importer.import_accuracies(body, **options) == pytest.approx(EXPECTED)


def test_import_rejects_workbook_with_two_tables(importer):
    body = build_workbook({"Old": LONG_ROWS, "New": LONG_ROWS})
    assert "'Old' and 'New' each hold results" in importer.get_rejection(body)
    assert "no worksheet 'Other'" in importer.get_rejection(body, sheet="Other")


def test_import_names_worksheet_row_of_invalid_value(importer):
    body = build_workbook({"A": [[], *LONG_ROWS, ["other", 0, "fog", 3, "#DIV/0!"]]})
    assert "row 5: the accuracy '#DIV/0!'" in importer.get_rejection(body)


def test_import_rejects_truncated_workbook(importer):
    assert "no readable .xlsx" in importer.get_rejection(build_workbook({"A": LONG_ROWS})[:-100])


def test_import_rejects_workbook_past_decompressed_limit(importer, monkeypatch):
    monkeypatch.setattr("jsnorm.reporting.importers.readers.MAX_WORKBOOK_BYTES", 2**20)
    file = io.BytesIO(build_workbook({"A": LONG_ROWS}))
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("padding", bytes(2**20))
    assert "1 MiB after decompression" in importer.get_rejection(file.getvalue())


def test_import_reads_json_records(importer):
    records = [dict(zip(LONG_ROWS[0], row, strict=True)) for row in LONG_ROWS[1:]]
    assert importer.import_accuracies(json.dumps(records)) == EXPECTED
    assert "2 of 5 results" in importer.get_rejection(json.dumps({"results": records, "total": 5}))


@pytest.mark.parametrize(
    "text",
    [
        "run_id,status,metrics.accuracy,metrics.loss,params.severity,params.method,"
        "params.corruption,params.seed,params.lr,tags.mlflow.runName\n"
        "9f1,FINISHED,0.712,0.9,3,batch,fog,0,0.1,bold-owl-1\n"
        "c27,FINISHED,0.741,0.8,3,mine,fog,0,0.1,shy-cod-2\n"
        "e05,FAILED,,,3,mine,fog,1,0.1,sly-elk-3\n",
        "run_id,status,metrics.fog_3_acc,metrics.fog_3_loss,metrics.margin,params.norm,params.seed\n"
        "9f1,FINISHED,0.712,0.9,0.3,batch,0\n"
        "c27,FINISHED,0.741,0.8,0.2,mine,0\n"
        "e05,FAILED,,,,mine,1\n",
    ],
)
def test_import_reads_mlflow_runs(importer, text):
    assert importer.import_accuracies(text) == EXPECTED
    results = importer.list_results(importer.import_file(text))
    assert [result["missing_seeds"] for result in results] == [[], [1]]
