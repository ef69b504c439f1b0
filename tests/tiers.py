"""Choosing a test's cases, and which of them are in the quick tier."""

import itertools

import pytest

slow = pytest.mark.slow

# Of `table.EVERY`, a pool for each rule.
ONE_PER_RULE = ["max 3/2/1", "avg reflected", "lp", "global stats", "segment max", "fractional"]


def _slow_case(case):
    return pytest.param(*(case if isinstance(case, tuple) else [case]), marks=slow)


def quick_first(cases, count=1):
    """All but the first `count` cases are slow. A tuple holds the values of several arguments."""
    return [case if i < count else _slow_case(case) for i, case in enumerate(cases)]


def quick_only(names, quick=ONE_PER_RULE):
    return [name if name in quick else _slow_case(name) for name in names]


def pairwise(quick=None, **choices):
    """Parametrize so that every two values of different arguments meet, and no more.

    The first `quick` cases are in the quick tier; by default, enough for every value to be used.
    """
    values = list(map(list, choices.values()))
    candidates = list(itertools.product(*(range(len(each)) for each in values)))
    chosen, used, met = [], set(), set()

    def news(case):
        singles = set(enumerate(case))
        return singles - used, set(itertools.combinations(sorted(singles), 2)) - met

    while any(news(case := max(candidates, key=lambda case: tuple(map(len, news(case)))))):
        singles, pairs = news(case)
        is_quick = bool(singles) if quick is None else len(chosen) < quick
        arguments = [each[i] for each, i in zip(values, case, strict=True)]
        chosen.append(pytest.param(*arguments, marks=() if is_quick else slow))
        used |= singles
        met |= pairs
    return pytest.mark.parametrize(list(choices), chosen)
