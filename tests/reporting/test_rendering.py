import csv
import io
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from jsnorm.reporting.escaping import (
    escape_formula,
    escape_markdown,
    unescape_formula,
)
from jsnorm.reporting.latex_text import escape_latex
from jsnorm.reporting.rendering import render_tables
from jsnorm.reporting.tables import build_breakdown_table, build_comparison_table
from tests.analysis.studies import compare_methods, create_method

BASE = np.array([0.70, 0.72, 0.69, 0.71, 0.73])
NEW = BASE + np.array([0.021, 0.019, 0.02, 0.022, 0.018])
MARKUP = r"=a|b*c*_d_ <i>&amp; [e](f) `g` $h$ \input{i} 5% #~^"


def create_comparison(label="new", **fields):
    return compare_methods(
        create_method("batch", BASE), create_method(label, NEW, **fields), by="corruption"
    )


def test_render_latex_has_booktabs_means_deviations_and_marks():
    latex = render_tables(build_comparison_table(create_comparison("js_batch")), "latex")
    assert r"js\_batch & 5 & $73.00 \pm 1.49$ & $+2.00^{***}$ & $+1.80$ to $+2.20$" in latex
    assert re.search(r"toprule.*midrule.*bottomrule", latex, re.DOTALL)
    assert latex.isascii()
    by_corruption = render_tables(build_breakdown_table(create_comparison(), "corruption"), "latex")
    assert r"fog & $71.00 \pm 1.58$ & $73.00 \pm 1.49^{***}$ \\" in by_corruption


def test_render_markdown_shows_failures_and_kept_layers_without_marks():
    markdown = render_tables(
        build_comparison_table(create_comparison(failed=[9], kept_layers=2)), "markdown"
    )
    assert "| new (unswapped norms: 2) | 5 of 6 | 73.00 ± 1.49 | +2.00 |" in markdown
    assert "new failed on seed 9" in markdown


def test_render_csv_has_fractions_and_escapes_formulas():
    base, new = csv.DictReader(
        io.StringIO(render_tables(build_comparison_table(create_comparison(MARKUP)), "csv"))
    )
    assert (base["verdict"], new["verdict"]) == ("", "better")
    assert float(new["difference"]) == pytest.approx(0.02)
    assert new["method"] == f"'{MARKUP}"
    assert new["sentence"].startswith("'=")


def test_render_markdown_escapes_markup():
    tokens = MarkdownIt("js-default", {"html": True}).parse(
        render_tables(build_comparison_table(create_comparison(MARKUP)), "markdown")
    )
    assert sum(token.type == "td_open" for token in tokens) == 14
    children = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in children} == {"text"}
    assert MARKUP in [child.content for child in children]


@given(st.text("ab_*`[]()<>&;!\\~|#1", min_size=1))
def test_escape_markdown_preserves_any_text(text):
    [inline] = MarkdownIt("js-default", {"html": True}).parseInline(escape_markdown(text))
    assert [(child.type, child.content) for child in inline.children] == [("text", text)]


def test_escape_latex_escapes_every_special_character():
    assert escape_latex(r"\x{a}_1 & 5% $#~^") == (
        r"\textbackslash{}x\{a\}\_1 \& 5\% \$\#\textasciitilde{}\textasciicircum{}"
    )
    assert escape_latex("[1cm]\n\n*") == "{[}1cm{]} {*}"


@given(st.text("'=+-@a", min_size=1))
def test_unescape_formula_inverts_escape_formula(text):
    assert escape_formula(text)[0] not in "=+-@"
    assert unescape_formula(escape_formula(text)) == text
