"""pdflatex compiles every table, and Poppler reads back where its text lies."""

import random
import re
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

from jsnorm.core.registries.corruptions import get_corruption_groups
from jsnorm.reporting.latex_text import escape_latex
from jsnorm.reporting.paper_table import build_paper_table
from jsnorm.reporting.rendering import render_tables
from jsnorm.reporting.tables import (
    ColumnGroup,
    FormattedNumber,
    build_breakdown_table,
    build_comparison_table,
)
from jsnorm.schemas.queries import CompareQuery
from tests.analysis.studies import compare_methods, create_cells, create_method
from tests.support.needs import require_program

NORMS = ["batch", "instance", "js_batch", "R-LayerNorm (λ=0.01)", "group", "layer"]
SWEEP = [f"r_layer(lambda_init=0.01, momentum={i / 20}, batch_size=128)" for i in range(11)]
UNUSUAL_LABELS = [
    r"$x^2$ \input{a} 50% #~|<>&_{",
    '[1cm] *"quoted" ?`!`',
    "Наш метод 方法 🚀 naïve e\u0301 ±≤ β₁² \uff57 ﷽",
    "W" * 70,
    "M" * 750,
    "many words " * 60,
    "\u202eright\u200bto\ue000left\U0010ffff\x7f",
]
BP_PER_POINT = 72 / 72.27


def generate_labels(count):
    generator = random.Random(0)
    code_points = [*range(0x20, 0x3000), *range(0x4E00, 0x4F00), *range(0x1F300, 0x1F400)]
    return [
        "".join(map(chr, generator.choices(code_points, k=generator.randint(1, 90))))
        for _ in range(count)
    ]


def build_tables(labels, group="benchmark", metric="accuracy", failed=()):
    """Return the paper, summary and breakdown tables of methods with these labels."""
    cells = create_cells(get_corruption_groups("image")[group], clean=True)
    generator = np.random.default_rng(0)
    methods = [
        create_method(
            label,
            generator.uniform(0.2, 0.9, len(cells)) + generator.normal(0, 0.003, (3, len(cells))),
            failed=failed,
            cost_samples=[[11_173_962, 1234.5, 67.89, "CPU"]],
        )
        for label in labels
    ]

    def compare(query):
        return compare_methods(*methods, layout=cells, **query.model_dump(exclude={"job"}))

    query = CompareQuery(job=[1], metric=metric, baseline=labels[0])
    comparison, paper = build_paper_table(query, compare)
    return (
        paper,
        build_comparison_table(comparison),
        build_breakdown_table(comparison, "corruption"),
    )


def compile_document(directory, body, preamble):
    """Return the log, and each page's words with their horizontal extent."""
    source = rf"{preamble}\usepackage{{booktabs}}\pagestyle{{empty}}\begin{{document}}"
    (directory / "paper.tex").write_text(f"{source}\n{body}\\end{{document}}\n")
    command = [require_program("pdflatex"), "-interaction=nonstopmode", "-no-shell-escape", "paper"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
    command = [require_program("pdftotext"), "-bbox", "paper.pdf", "-"]
    html = subprocess.run(command, cwd=directory, capture_output=True, check=True).stdout.decode()
    pages = ElementTree.fromstring(re.sub(r"[\x00-\x08\x0b-\x1f]", "", html)).iterfind(".//{*}page")
    words = [[(w.text, float(w.get("xMin")), float(w.get("xMax"))) for w in page] for page in pages]
    return (directory / "paper.log").read_text("latin-1"), words


@pytest.fixture(scope="module")
def tables():
    return [
        *build_tables(NORMS),
        *build_tables(["batch", *SWEEP], "all", "mce"),
        *build_tables(["batch", *UNUSUAL_LABELS], failed=[7]),
        *build_tables(UNUSUAL_LABELS[4:], metric="mce"),
        *build_tables(["batch", *generate_labels(11)]),
        *build_tables([f"method {index}" for index in range(70)], "noise"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preamble", "text_width"),
    [
        (r"\documentclass{article}", 345),
        (r"\documentclass[12pt]{article}", 390),
        (r"\documentclass[twocolumn]{article}", 469),
        (r"\documentclass{article}\setlength{\textwidth}{229pt}", 229),
    ],
    ids=["article", "12pt", "two-columns", "one-of-two-columns"],
)
def test_latex_tables_compile_and_fit(tmp_path, tables, preamble, text_width):
    body = render_tables(tables, "latex", text_width)
    assert body.isascii()
    log, pages = compile_document(tmp_path, body, preamble)
    assert re.findall(r"Overfull.*|.*too large.*|Missing character.*", log) == []
    for words in pages:
        extent = max(end for *_, end in words) - min(start for _, start, _ in words)
        assert extent <= text_width * BP_PER_POINT + 0.5
    text = " ".join(word or "" for words in pages for word, *_ in words)
    numbers = set(re.findall(r"\d+\.\d+", text))
    entries = [entry for table in tables for row in table.rows for entry in row]
    expected = {*re.findall(r"\d+\.\d+", str(e)) for e in entries if isinstance(e, FormattedNumber)}
    assert expected <= numbers
    assert "λ" in text


@pytest.mark.parametrize("labels", [[f"method {i}" for i in range(12)], ["batch", *SWEEP[:5]]])
def test_paper_table_is_one_float_with_legible_font(labels):
    latex = render_tables(build_tables(labels)[0], "latex")
    assert latex.count(r"\begin{table}") == 1
    assert int(re.search(r"\\fontsize\{(\d+)", latex)[1]) >= 8
    assert all(escape_latex(label) in latex.replace(r"\allowbreak{}", "") for label in labels)


def test_paper_table_is_one_tabular_across_two_columns():
    latex = render_tables(build_tables(NORMS)[0], "latex", text_width=496)
    assert (latex.count(r"\begin{table*}"), latex.count(r"\toprule")) == (1, 1)


def test_many_methods_continue_in_further_floats():
    latex = render_tables(build_tables([f"m{index}" for index in range(60)], "noise")[0], "latex")
    assert latex.count(r"\begin{table}") == latex.count("continued") + 1 > 1
    assert re.findall(r"^ +(m\d+) &", latex, re.M) == [f"m{index}" for index in range(60)]


def test_escape_latex_converts_symbols_accents_and_other_scripts():
    assert escape_latex("λ≤β² naïve Да") == r"$\lambda$$\leq$$\beta$$^2$ na\"{i}ve Da"


@pytest.mark.slow
def test_wide_group_title_in_last_column_fits(tmp_path):
    header = ["Method", "Clean", "Gauss.", "Contr.", "Mean", "shifted"]
    number, mean = FormattedNumber("22.9"), FormattedNumber("25.0", "16.2", is_best=True)
    row = ["Ours (new)+batch_stats", number, number, number, mean, number]
    titles = {2: "Noise", 3: "Digital", 5: "Other test sets"}
    groups = [ColumnGroup(title, range(index, index + 1)) for index, title in titles.items()]
    table = replace(build_tables(NORMS)[0], header=header, rows=[row], groups=groups)
    log, _ = compile_document(tmp_path, render_tables([table], "latex"), r"\documentclass{article}")
    assert "Overfull" not in log
