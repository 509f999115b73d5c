import pytest

from jsnorm.core.errors import InvalidInputError, TooLargeError
from jsnorm.spec import parse_spec
from jsnorm.spec.documents import apply_overrides, load_spec, read_document

YAML = "name: 2027-01-02\ndataset: digits\nmodel: simple_cnn\nnorms: [batch]\ntrain: {lr: 1e-3}\n"
JSON = '{\n\t"name": "2027-01-02", "dataset": "digits", "model": "simple_cnn",\n\t"norms": ["batch"], "train": {"lr": 0.001}\n}'  # noqa: E501


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", YAML.encode()),
        ("a.yaml", YAML.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.yaml", YAML.encode("utf-16")),
        ("a.json", JSON.encode("utf-8-sig")),
    ],
)
def test_load_spec_ignores_encoding_and_line_endings(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    spec = parse_spec(load_spec(tmp_path / name))
    assert (spec.name, spec.train.lr) == ("2027-01-02", 0.001)


def build_exponential_aliases(levels):
    lines = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, levels)]
    return "\n".join(["k0: &k0 [1]", *lines])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeds: 3\nseeds: 5", "line 2: the key 'seeds' is given twice"),
        ("a: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("[" * 5000, "nests at most"),
        ("a: &a [*a]", "nests at most"),
        (build_exponential_aliases(30), "at most 50,000 values"),
    ],
)
def test_read_document_rejects_unsafe_or_ambiguous_text(text, message):
    with pytest.raises(InvalidInputError, match=message):
        read_document(text)


def test_read_document_rejects_oversized_text():
    with pytest.raises(TooLargeError):
        read_document("#" * 300_000)


def test_apply_overrides_sets_nested_keys_in_copy():
    original = {"train": {"epochs": 30, "lr": 0.1}}
    changed = apply_overrides(original, {"train.epochs": 1, "sweep.train.batch_size": [8]})
    assert changed == {"train": {"epochs": 1, "lr": 0.1}, "sweep": {"train.batch_size": [8]}}
    assert original["train"]["epochs"] == 30
