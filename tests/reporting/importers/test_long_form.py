"""Files as people and spreadsheets save them."""

import math
import random
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jsnorm.core.errors import InvalidInputError, JsnormError, TooLargeError
from jsnorm.reporting.importers.long_form import read_results
from jsnorm.schemas.results import ImportOptions

HEADER = "method,seed,corruption,severity,accuracy\n"
CLEAN_FILE = f"""{HEADER}batch,1,gaussian_noise,3,0.368
batch,1,clean,0,0.9
r_layer,1,gaussian_noise,3,0.007
r_layer,1,jpeg_compression,5,1
"""
EXPECTED_ACCURACIES = {
    ("batch", 1, "gaussian_noise", 3): 0.368,
    ("batch", 1, "clean", 0): 0.9,
    ("r_layer", 1, "gaussian_noise", 3): 0.007,
    ("r_layer", 1, "jpeg_compression", 5): 1,
}


def read_file(text, **options):
    return read_results(text.encode() if isinstance(text, str) else text, ImportOptions(**options))


def get_accuracies(parsed):
    return {
        (parsed.methods[run.method].label, run.seed, *cell[:2]): accuracy
        for run in parsed.runs
        for cell, accuracy in zip(run.layout, run.scores["accuracy"], strict=True)
    }


def edit_file(*replacements):
    text = CLEAN_FILE
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


def replace_scores(*values):
    old_texts = ("0.368\n", "0.9\n", "0.007\n", ",1\n")
    new_texts = (f"{values[0]}\n", f"{values[1]}\n", f"{values[2]}\n", f",{values[3]}\n")
    return edit_file(*(part for pair in zip(old_texts, new_texts, strict=True) for part in pair))


FILE_VARIANTS = {
    "clean": CLEAN_FILE,
    "semicolons and decimal commas": edit_file(",", ";", ".", ","),
    "quoted decimal commas": replace_scores('"0,368"', '"0,9"', '"0,007"', '"1,000"'),
    "tabs": edit_file(",", "\t"),
    "a BOM and CRLF": "\ufeff" + edit_file("\n", "\r\n"),
    "old Mac line ends": edit_file("\n", "\r"),
    "UTF-16": edit_file(",", "\t").encode("utf-16"),
    "upper case": CLEAN_FILE.upper(),
    "names as in papers": edit_file("gaussian_noise", "Gaussian Noise", "jpeg_compression", "JPEG"),
    "percent signs": replace_scores("36.8%", "90 %", "0.7%", "100.00%"),
    "percent in the heading": replace_scores(36.8, 90, 0.7, 100).replace(
        "accuracy", "Top-1 Acc. (%)"
    ),
    "errors": replace_scores(0.632, 0.1, 0.993, 0).replace("accuracy", "error"),
    "exponents": replace_scores("3.68E-01", ".9", "7e-3", "1."),
    "a title and empty rows": "Results, final; v2,,,,\n,,,,\n\n"
    + edit_file("0.9\n", "0.9\n,,,,\n\n"),
    "a separator hint": "sep=;\n" + edit_file(",", ";"),
    "spaces": edit_file(",", " , "),
    "trailing commas": edit_file("0.9\n", "0.9,,\n"),
    "an index and other columns": "".join(
        f"{i or ''},{line},{'x' if i else 'correct'}\n"
        for i, line in enumerate(CLEAN_FILE.splitlines())
    ),
    "integers as decimals": edit_file(",1,", ",1.0,", ",3,", ",3.000,", "clean,0", "Clean,"),
    "two files joined": edit_file("0.9\n", f"0.9\n{HEADER}"),
    "two files with BOMs joined": "\ufeff" + edit_file("0.9\n", f"0.9\n\ufeff{HEADER}"),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_read_results_gives_same_scores_for_every_file_variant(variant):
    assert get_accuracies(read_file(FILE_VARIANTS[variant])) == EXPECTED_ACCURACIES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (edit_file("0.9", "1.5"), "row 3: the accuracy '1.5' is not between 0 and 1"),
        (edit_file("0.9", "-0.1"), "row 3: .* not between"),
        (edit_file("0.9", "nan"), "row 3: .* not a number"),
        (edit_file("0.9", "1e999"), "row 3: .* not between"),
        (edit_file("0.9", ""), "row 3: the accuracy is missing"),
        (edit_file("0.9", "0.9 ± 0.1"), "row 3: .* not a number"),
        (edit_file("0.9", "0,9"), "row 3: 6 values under 5 columns"),
        (edit_file("0.9", "90%"), "row 3: .* ambiguous"),
        (
            replace_scores(36.8, 90, 0.7, 100),
            r"row 2: .*name it 'accuracy \(%\)' or set unit=percent",
        ),
        (replace_scores("36.8%", "101%", "0.7%", "1%"), "row 3: .* between 0% and 100%"),
        (edit_file("accuracy", "accuracy (%)"), "says percent, but no accuracy is above 1"),
        (CLEAN_FILE + "Batch,1,Gaussian Noise,3,0.368\n", "row 6: a duplicate of row 2"),
        (edit_file(",5,", ",6,"), "row 5: the severity '6'"),
        (edit_file(",5,", ",0,"), "row 5: the severity '0'"),
        (edit_file(",5,", ",2.5,"), "row 5: the severity '2.5'"),
        (edit_file("clean,0", "clean,2"), "row 3: clean data has severity 0"),
        (edit_file("batch,1,clean", "batch,99999999999,clean"), "row 3: the seed"),
        (edit_file("batch,1,clean", ",1,clean"), "row 3: the method is missing"),
        (edit_file("batch,1,clean", "a\0b,1,clean"), "row 3: .* control character"),
        (edit_file("jpeg_compression", "gausian_noise"), "row 5: .* 'gaussian_noise'"),
        (edit_file("jpeg_compression", "Gaussian"), "row 5: .* gaussian_noise or gaussian_blur"),
        (edit_file("jpeg_compression", "Mean"), "row 5: .* a summary"),
        (edit_file("severity", "strength"), "row 1: the header lacks severity"),
        (edit_file("method", "who"), "row 1: the header lacks method"),
        (edit_file("seed", "acc"), "row 1: both 'acc' and 'accuracy'"),
        (edit_file("r_layer", "réseau").encode("cp1252"), "row 4: this is not UTF-8"),
        (b"PK\x03\x04 and so on", "save the sheet as CSV"),
        (HEADER, "no results"),
        ("\n\n", "empty"),
        ('{"results": []}', "no header"),
        ("method,corruption,severity,accuracy\na,fog,1,.5\na,fog,1,.6", "add a seed column"),
        (f"dataset,{HEADER}cifar10,a,1,fog,1,.5\ndigits,b,1,fog,1,.5", "row 3: the dataset"),
    ],
)
def test_read_results_error_names_row_and_cause(text, message):
    with pytest.raises(InvalidInputError, match=message):
        read_file(text)


def test_read_results_reports_invalid_rows_up_to_limit():
    with pytest.raises(InvalidInputError) as rejection:
        read_file(HEADER + "a,1,fog,9,0.5\n" * 1000)
    assert [p["field"] for p in rejection.value.problems] == [f"row {n}" for n in range(2, 22)]


def test_read_results_takes_missing_values_from_options():
    options = {"dataset": "CIFAR-10-C", "origin": "published", "images": 10_000}
    parsed = read_file(replace_scores(36.8, 90, 0.7, 100), unit="percent", **options)
    assert get_accuracies(parsed) == EXPECTED_ACCURACIES
    assert [(c.dataset, c.origin, c.images) for c in parsed.runs[0].layout] == [
        ("cifar10", "published", 10_000),
        ("cifar10", "clean", 10_000),
    ]
    with pytest.raises(InvalidInputError, match="500 here, but 10000 in the options"):
        read_file(f"images,{HEADER}500,a,1,fog,1,.5", **options)
    with pytest.raises(InvalidInputError, match="need their dataset"):
        read_file(CLEAN_FILE, origin="published")


@pytest.mark.parametrize("row", ["10.000;0,5", "10,000;0.5", "10 000;0,5", "10000.000;0.5"])
def test_read_results_distinguishes_thousands_from_decimals(row):
    parsed = read_file(f"method;corruption;severity;images;accuracy\na;fog;1;{row}")
    assert parsed.runs[0].layout[0].images == 10_000


def test_read_results_splits_methods_by_model_and_adapter():
    rows = ["small,batch,", "small,batch,tent", "large,batch,none"]
    parsed = read_file(
        "model,norm,adapt,corruption,severity,acc\n" + ",own,1,.5\n".join([*rows, ""])
    )
    assert [(m.label, m.norm, m.adapt) for m in parsed.methods] == [
        ("batch(model=small)", "batch", "none"),
        ("batch(model=small)+tent", "batch", "tent"),
        ("batch(model=large)", "batch", "none"),
    ]


WIDE = ",fog,fog,snow\n,1,2,1\nStandard,0.9,0.8,0.7\nMine,0.6,0.5,0.4\n"


@pytest.mark.parametrize(
    "text",
    [
        WIDE,
        "Table 1\n\n" + WIDE.replace(",", ";").replace(".", ","),
        WIDE.replace(",fog,fog,snow\n,", "Model,Fog,,Snow\nSeverity,"),
        WIDE.replace("\nStandard", "\nmodel,,,\nStandard"),
        ",,Mean,fog,fog,snow\n,,,1,2,1\n0,Standard,0.8,0.9,0.8,0.7\n1,Mine,0.5,0.6,0.5,0.4\n",
        "".join(f",{line}\n" for line in WIDE.splitlines()),
    ],
)
def test_read_results_parses_robustbench_table(text):
    cells = [("fog", 1), ("fog", 2), ("snow", 1)]
    keys = [(name, 0, *cell) for name in ("Standard", "Mine") for cell in cells]
    assert get_accuracies(read_file(text)) == dict(
        zip(keys, [0.9, 0.8, 0.7, 0.6, 0.5, 0.4], strict=True)
    )


def test_read_results_parses_wide_table_with_seeds_and_clean_column():
    parsed = read_file("Method,Seed,Clean,Fog,Mean\n,,,3,\na,1,.9,.5,.7\na,2,.8,.4,.6\n")
    assert list(get_accuracies(parsed).items())[2:] == [
        (("a", 2, "clean", 0), 0.8),
        (("a", 2, "fog", 3), 0.4),
    ]
    assert parsed.notes == ["Columns ignored: 'Mean'."]


def test_read_results_collects_missing_seeds():
    parsed = read_file(f"Missing seeds,{HEADER}3 4,a,1,fog,1,.5\n5,a,2,fog,1,.5\n,b,1,fog,1,.5")
    assert [method.missing_seeds for method in parsed.methods] == [{3, 4, 5}, set()]


def test_read_results_reports_gaps_and_errors_in_wide_table():
    assert read_file(WIDE.replace("0.5", "")).notes == ["1 empty cell taken as not measured."]
    with pytest.raises(InvalidInputError, match="row 4, fog 2: the accuracy '5'"):
        read_file(WIDE.replace("0.5", "5"))
    with pytest.raises(InvalidInputError, match="row 4: only 3 values"):
        read_file(WIDE.replace("0.5,", ""))
    with pytest.raises(InvalidInputError, match="row 1, column 3: the severity '7'"):
        read_file(WIDE.replace(",2,", ",7,"))
    with pytest.raises(InvalidInputError, match="duplicate"):
        read_file(WIDE.replace("Mine", "Standard"))


@pytest.mark.parametrize(
    ("row", "count", "message"),
    [
        ("a,1,fog,1,.5", 1_000_100, "1,000,000 results"),
        ("m{},1,fog,1,.5", 3001, "3,000 methods"),
        ("a,{},fog,1,.5", 30_001, "30,000 runs"),
        ("a,1,c{},1,.5", 501, "500 different cells"),
    ],
)
def test_read_results_rejects_file_past_limit(row, count, message):
    with pytest.raises(TooLargeError, match=message):
        read_file(HEADER + "\n".join(map(row.format, range(count))))


@given(
    st.lists(st.integers(0, 1000), min_size=1, max_size=5),
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("\t", ",")]),
    st.booleans(),
)
def test_read_results_accepts_every_valid_table(per_mille, separators, in_percent):
    delimiter, decimal_mark = separators
    texts = [f"{value / 10}%" if in_percent else f"{value / 1000}" for value in per_mille]
    text = HEADER + "".join(f"a,{seed},fog,3,{score}\n" for seed, score in enumerate(texts))
    actual = get_accuracies(read_file(text.replace(",", delimiter).replace(".", decimal_mark)))
    assert actual == {("a", seed, "fog", 3): value / 1000 for seed, value in enumerate(per_mille)}


@pytest.mark.parametrize(
    ("text", "score", "key"),
    [
        (CLEAN_FILE, "0.007", ("r_layer", 1, "gaussian_noise", 3)),
        (WIDE, "0.6", ("Mine", 0, "fog", 1)),
    ],
)
def test_read_results_accepts_edited_score_only_if_float_parses_it(text, score, key):
    expected, accepted_count = get_accuracies(read_file(text)), 0
    edits = {
        score[:start] + patch + score[start + length :]
        for start, length, patch in product(range(len(score)), (0, 1), "019.-+e \0x")
    }
    for edit in sorted(edits):
        try:
            value = float(edit)
        except ValueError:
            value = math.nan
        if 0 <= value <= 1:
            assert get_accuracies(read_file(text.replace(score, edit))) == expected | {
                key: value
            }, edit
            accepted_count += 1
        else:
            with pytest.raises(InvalidInputError, match="row 4"):
                read_file(text.replace(score, edit))
    assert 10 < accepted_count < len(edits) - 10


@pytest.mark.parametrize("text", [CLEAN_FILE, WIDE])
def test_read_results_rejects_damaged_file_or_keeps_scores_in_range(text):
    generator, accepted_count = random.Random(0), 0
    for _ in range(200):
        start = generator.randrange(len(text))
        patch = "".join(generator.choices(',;"\n\0%.-+e19 ', k=generator.randrange(4)))
        try:
            scores = get_accuracies(read_file(text[:start] + patch + text[start + 2 :]))
        except JsnormError:
            continue
        assert scores
        assert all(0 <= value <= 1 for value in scores.values())
        accepted_count += 1
    assert 10 < accepted_count < 190
