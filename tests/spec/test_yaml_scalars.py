"""Scalars that YAML 1.1 reads differently from how people write them."""

import pytest

from jsnorm.core.errors import InvalidInputError
from jsnorm.spec import parse_spec
from jsnorm.spec.documents import load_spec, parse_assignment


@pytest.fixture
def load_yaml(tmp_path):
    def load(text, norms="[batch]"):
        path = tmp_path / "spec.yaml"
        path.write_text(f"dataset: digits\nmodel: simple_cnn\nnorms: {norms}\n{text}\n")
        return parse_spec(load_spec(path))

    return load


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[007, 010, 042]", [7, 10, 42]),
        ("[08, 09, 00, +011]", [8, 9, 0, 11]),
        ("[0x10, 0o10, 1_000]", [16, 8, 1000]),
        ("010", list(range(10))),
    ],
)
def test_load_spec_reads_zero_padded_integers_as_decimal(load_yaml, text, expected):
    assert load_yaml(f"seeds: {text}").seeds == expected


def test_load_spec_reads_exponents_as_numbers(load_yaml):
    spec = load_yaml("sweep: {train.lr: [1e-3, 1.5E2, .5]}", "[{kind: plugin/a, eps: 1e-5}]")
    assert spec.sweep == {"train.lr": [0.001, 150, 0.5]}
    assert spec.norms[0].options == {"eps": 0.00001}


@pytest.mark.parametrize("text", ["007", "1.10", "1e5", "no", "12:30", "2027-01-02", "="])
def test_load_spec_preserves_names_and_tags(load_yaml, text):
    spec = load_yaml(f"name: {text}\ntags: [{text}]")
    assert (spec.name, spec.tags) == (text, [text])


def test_load_spec_reads_yes_and_no_as_boolean_values_but_not_as_keys(load_yaml):
    spec = load_yaml("train: {augment: yes, warmup: off}", "[{kind: plugin/a, on: no}]")
    assert (spec.train.augment, spec.train.warmup) == (["crop", "flip"], 0)
    assert spec.norms[0].options == {"on": False}


@pytest.mark.parametrize(
    ("text", "field"),
    [
        ("seeds: 1:5", "seeds"),
        ("time_limit: 1:30", "time_limit"),
        ("train: {warmup: yes}", "train.warmup"),
        ("confirms: true", "confirms"),
    ],
)
def test_load_spec_rejects_base_60_and_true_as_numbers(load_yaml, text, field):
    with pytest.raises(InvalidInputError, match=f"^{field}: "):
        load_yaml(text)


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("seeds=[007, 010]", [7, 10]),
        ("train.lr=1e-3", 0.001),
        ("tags=[007, no]", ["007", "no"]),
        ("dataset=2024", "2024"),
        ("name=run #2: final", "run #2: final"),
    ],
)
def test_parse_assignment_matches_spec_files(assignment, expected):
    assert parse_assignment(assignment)[1] == expected


def test_load_spec_accepts_no_break_spaces_in_syntax(load_yaml):
    spec = load_yaml("name:\xa0a\xa0b\ntrain:\n\xa0\xa0epochs:\xa03")
    assert (spec.name, spec.train.epochs) == ("a\xa0b", 3)
