"""Find methods by name, and pair each with its baseline."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from jsnorm.analysis.pooling import PooledMethod
from jsnorm.core.errors import create_unknown_name_error
from jsnorm.core.registries.adapters import NO_ADAPTATION
from jsnorm.spec.adaptation_sweep import EVALUATION_KEYS

DEFAULT_BASELINE = "batch"
_BASELINE_PATTERNS = (
    DEFAULT_BASELINE,
    r"(?i)(.*\()?baseline\)?",
    r"(?i)source",
    r"(?i)(batch([\s_-]?norm(ali[sz]ation|[123]d)?)?|bn)( ?\(bn\))?",
)
"""The names of a conventional baseline, in order of priority."""
_SETTINGS = re.compile(r"\(\w+=[^()]*\)")
_PROPOSED_METHOD = re.compile(r"\b(ours|proposed)\b", re.IGNORECASE)
MethodPair = tuple[PooledMethod, PooledMethod]


def _get_norm(method: PooledMethod) -> str:
    # Imports of a label such as "BN (eps=1e-5)" were stored with a trailing space.
    return method.first.norm.strip()


def get_norm_name(method: PooledMethod) -> str:
    """Return the label without options and sweep point, such as `batch+tent`."""
    adapt = method.first.adapt
    return _get_norm(method) if adapt == NO_ADAPTATION else f"{_get_norm(method)}+{adapt}"


def _get_label_stem(method: PooledMethod) -> str:
    """Return the label without its sweep point: `Ours` for `Ours(batch_size=32)`."""
    label = method.first.label
    return _SETTINGS.sub("", label, count=1) if method.first.sweep else get_norm_name(method)


def _list_spellings(name: str) -> list[str]:
    # An unescaped + in a URL arrives as a space.
    name = name.strip()
    spellings = [name, "+".join(name.rsplit(" ", 1))]
    return [*spellings, *(s[1:-1] for s in spellings if len(s) > 2 and s[0] == s[-1] == '"')]


def find_methods(methods: Sequence[PooledMethod], name: str, field: str) -> list[PooledMethod]:
    """Return the methods that a label or a norm denotes. The most specific match wins."""
    for normalize_case in (str, str.casefold):
        for spelling in _list_spellings(normalize_case(name)):
            matches = (
                [m for m in methods if normalize_case(m.label) == spelling]
                or [
                    m
                    for m in methods
                    if spelling
                    in (normalize_case(stored_method.label) for stored_method in m.parts)
                ]
                or [m for m in methods if normalize_case(get_norm_name(m)) == spelling]
                or [m for m in methods if normalize_case(_get_label_stem(m)) == spelling]
                or [m for m in methods if normalize_case(_get_norm(m)) == spelling]
            )
            if matches:
                return matches
    raise create_unknown_name_error(field, name, list_baseline_names(methods))


def select_methods(methods: Sequence[PooledMethod], names: Sequence[str]) -> set[PooledMethod]:
    """As in a filter of results, a norm denotes all its adaptations, unless it is in quotes."""
    selected = set()
    for name in names:
        selected.update(find_methods(methods, name, "method"))
        selected.update(method for method in methods if _get_norm(method) == name)
    return selected


def list_baseline_names(methods: Sequence[PooledMethod]) -> list[str]:
    stems = [*map(get_norm_name, methods), *map(_get_label_stem, methods)]
    return list(dict.fromkeys([*stems, *(method.label for method in methods)]))


def get_default_baseline(methods: Sequence[PooledMethod]) -> str:
    """Return a conventional baseline, or else the first method that is not the proposed one."""
    others = [m for m in methods if not _PROPOSED_METHOD.search(_get_norm(m))] or methods
    norms = dict.fromkeys(map(_get_norm, others))
    matches = (n for pattern in _BASELINE_PATTERNS for n in norms if re.fullmatch(pattern, n))
    return next(matches, get_norm_name(others[0]))


def pair_with_baselines(methods: Sequence[PooledMethod], baseline: str) -> list[MethodPair]:
    """Pair each method with the instance of `baseline` that was trained most like it."""
    candidates = find_methods(methods, baseline, "baseline")
    # A norm's name denotes it in every job, also where a sweep or an option extends its label.
    spellings = _list_spellings(baseline.casefold())
    norms = {get_norm_name(c) for c in candidates if get_norm_name(c).casefold() in spellings}
    candidates = list(
        dict.fromkeys([*candidates, *(m for m in methods if get_norm_name(m) in norms)])
    )
    index, candidate_set = _CandidateIndex(candidates, _CRITERIA), set(candidates)
    pairs = [
        (m, match)
        for m in methods
        if (match := index.find_baseline(m, m in candidate_set)) is not m
    ]
    # If every method has the baseline's norm, compare the sweep points or jobs with the first.
    return pairs or [(method, candidates[0]) for method in methods if method is not candidates[0]]


def get_settings_key(method: PooledMethod) -> str:
    # A method appears only at the points under `evaluate` that affect it.
    sweep = {k: v for k, v in method.first.sweep.items() if not k.startswith("evaluate.")}
    return repr(method.training_settings or (sweep, method.first.model))


def _list_sweep_values(key: str, method: PooledMethod) -> list[Hashable]:
    return [repr(method.first.sweep.get(key))]


def _get_qualifier(method: PooledMethod) -> str:
    return method.first.label.removeprefix(_get_norm(method)).strip()


class _Criterion(NamedTuple):
    """A candidate satisfies it if one of its keys is among those requested for the method."""

    get_keys: Callable[[PooledMethod], Iterable[Hashable]]
    required_key: Hashable = None
    """Replaces the method's own keys."""
    applies_to_candidates: bool = True


_CRITERIA = (
    _Criterion(lambda m: [get_settings_key(m)]),
    _Criterion(
        lambda m: [(repr(stored_method.sweep), stored_method.job_id) for stored_method in m.parts]
    ),
    _Criterion(lambda m: [repr(m.first.sweep)]),
    *(_Criterion(partial(_list_sweep_values, key)) for key in EVALUATION_KEYS),
    _Criterion(lambda m: [m.first.model]),
    _Criterion(lambda m: m.job_ids),
    _Criterion(lambda m: [v for k, v in m.provenance.items() if k.startswith("training_data")]),
    _Criterion(lambda m: [m.first.adapt]),
    _Criterion(lambda m: [m.first.label == get_norm_name(m)], required_key=True),
    _Criterion(lambda m: [not m.first.options], required_key=True),
    # In an import, only the labels may distinguish sweep points.
    _Criterion(lambda m: [_get_qualifier(m)], applies_to_candidates=False),
)
"""In order of priority."""


class _CandidateIndex:
    """A lazily built decision tree, so that matching takes time linear in the method count."""

    def __init__(self, candidates: list[PooledMethod], criteria: Sequence[_Criterion]) -> None:
        self._candidates, self._criteria = candidates, criteria
        self._groups: dict[Hashable, list[PooledMethod]] = defaultdict(list)
        self._children: dict[Hashable, _CandidateIndex] = {}
        if criteria and len(candidates) > 1:
            for candidate in candidates:
                for key in criteria[0].get_keys(candidate):
                    self._groups[key].append(candidate)

    def find_baseline(self, method: PooledMethod, is_candidate: bool) -> PooledMethod:
        if len(self._candidates) == 1 or not self._criteria:
            return self._candidates[0]
        get_keys, required_key, applies_to_candidates = self._criteria[0]
        keys = get_keys(method) if required_key is None else [required_key]
        if is_candidate and not applies_to_candidates:
            keys = []
        # A criterion that no candidate satisfies is skipped.
        key = next((key for key in keys if key in self._groups), self)
        if key not in self._children:
            group = self._groups.get(key, self._candidates)
            self._children[key] = _CandidateIndex(group, self._criteria[1:])
        return self._children[key].find_baseline(method, is_candidate)
