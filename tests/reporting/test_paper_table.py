import csv
import io

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from scipy import stats
from statsmodels.stats.multitest import multipletests

CORRUPTIONS = ["gaussian_noise", "shot_noise", "fog", "my_own"]
EFFECTS = {
    "batch": [0, 0, 0, 0, 0],
    "ours": [0.03, 0.05, 0.001, -0.04, 0.06],
    "other": [0, -0.05, 0.03, 0.001, 0],
}


@pytest.fixture(scope="module")
def frame():
    generator = np.random.default_rng(0)
    rows = [
        (method, seed, name, severity, 0.8 - 0.05 * severity + effect + generator.normal(0, 0.003))
        for method, effects in EFFECTS.items()
        for seed in range(4)
        for name, effect in zip(["clean", *CORRUPTIONS], effects, strict=True)
        for severity in ([0] if name == "clean" else [1, 5])
    ]
    return pd.DataFrame(rows, columns=["method", "seed", "corruption", "severity", "accuracy"])


@pytest.fixture(scope="module")
def get_table(importer, frame):
    job = importer.import_file(frame.to_csv(index=False), dataset="cifar10")

    def get_table(format, **query):
        params = {"job": job["id"], "format": format, "layout": "paper"} | query
        return importer.http.get("/api/v1/compare", params=params)

    return get_table


def read_markdown_rows(text):
    """Return the cells as HTML."""
    renderer, rows = MarkdownIt("js-default"), []
    for token in renderer.parse(text):
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline" and token.level > 1:
            rows[-1].append(renderer.renderInline(token.content))
    return rows


def test_paper_markdown_matches_pandas_and_scipy(get_table, frame):
    seed_scores = frame.pivot_table("accuracy", ["method", "seed"], "corruption")
    seed_scores["mean"] = seed_scores[CORRUPTIONS].mean(axis=1)
    means, significant = seed_scores.groupby("method").mean(), set()
    for family in ["clean"], CORRUPTIONS, ["mean"]:
        keys = [(method, column) for method in ("ours", "other") for column in family]
        p_values = [
            stats.ttest_rel(seed_scores[column][method], seed_scores[column]["batch"]).pvalue
            for method, column in keys
        ]
        rejected = multipletests(p_values, method="holm")[0]
        significant |= {key for key, is_rejected in zip(keys, rejected, strict=True) if is_rejected}
    assert ("ours", "clean") in significant
    assert ("ours", "shot_noise") not in significant

    def format_cell(method, column):
        text = f"{100 * means[column][method]:.1f}"
        text = f"<strong>{text}</strong>" if text == f"{100 * means[column].max():.1f}" else text
        text += f" ± {100 * seed_scores['mean'][method].std():.1f}" * (column == "mean")
        return text + "*" * ((method, column) in significant)

    header, *rows = read_markdown_rows(get_table("markdown").text)
    assert header[1:] == ["Clean", "Noise: Gauss.", "Noise: Shot", "Weather: Fog", "My_own", "Mean"]
    columns = ["clean", *CORRUPTIONS, "mean"]
    assert rows == [[method, *(format_cell(method, c) for c in columns)] for method in EFFECTS]


def test_paper_csv_has_mce_and_clean_error(get_table, frame):
    errors = 1 - frame.pivot_table("accuracy", "method", "corruption")
    text = get_table("csv", metric="mce", baseline="batch").text
    ours = {row["method"]: row for row in csv.DictReader(io.StringIO(text))}["ours"]
    ratios = (errors.loc["ours"] / errors.loc["batch"])[CORRUPTIONS]
    assert [float(ours[name]) for name in CORRUPTIONS] == pytest.approx(list(ratios))
    assert float(ours["mean"]) == pytest.approx(ratios.mean())
    assert float(ours["clean"]) == pytest.approx(errors["clean"]["ours"])
    assert ours["best"] == '["clean", "gaussian_noise", "my_own", "mean"]'


def test_paper_latex_has_groups_protocol_and_label(get_table):
    latex = get_table("latex", metric="error").text
    assert r"\multicolumn{2}{c}{Noise}" in latex
    assert "Error (\\%): cifar10; scored elsewhere; 4 corruptions; severities 1 and 5" in latex
    assert "tuning not recorded. Lower is better" in latex
    assert "-error-paper-corruption}" in latex


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"by": "severity"}, ["Clean", "Severity: 1", "Severity: 5", "Mean"]),
        ({"by": "group"}, ["Clean", "Noise", "Weather", "Other", "Mean"]),
        ({"corruption": "clean"}, ["Clean"]),
        ({"corruption": "fog"}, ["Clean", "Weather: Fog"]),
    ],
)
def test_paper_columns_follow_the_query(get_table, query, expected):
    assert read_markdown_rows(get_table("markdown", **query).text)[0][1:] == expected


def test_each_table_has_its_own_filename(get_table):
    queries = {}, {"layout": "summary"}, {"layout": "summary", "by": "severity"}
    headers = [get_table("latex", **query).headers["content-disposition"] for query in queries]
    filenames = [header.split('"')[1] for header in headers]
    assert filenames == ["comparison-paper.tex", "comparison.tex", "comparison-by-severity.tex"]


def test_paper_layout_rejects_two_factors(get_table):
    assert "takes one factor" in get_table("csv", by="group,severity").json()["detail"]
