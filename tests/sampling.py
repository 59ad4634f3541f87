"""A pytest plugin that runs a seeded sample of each exhaustive crossing.

`@pytest.mark.crossing(quick, slow)` gives the number of a test's cases that `make test` and `make test-slow`
run. With one number, it holds for both.
"""

import collections
import hashlib
import math

import pytest


def pytest_addoption(parser):
    parser.addoption("--whole", action="store_true", help="run every test, and every case of each crossing")
    parser.addoption("--sample", type=int, default=0, help="which sample of each crossing to run")
    parser.addoption("--at-most", type=int, default=math.inf, help="run only so many cases of any test")
    parser.addoption("--one-in", type=int, default=1, help="run only one in so many of all the tests")


def _shuffled(items):
    """A hash gives the order, so a new case leaves that of the others as it was."""
    return sorted(items, key=lambda item: hashlib.sha256(item.nodeid.encode()).digest())


def sample_of(items, size, number):
    """Successive samples have no case in common, until every case has had its turn."""
    order = _shuffled(items)
    return [order[(number * size + i) % len(order)] for i in range(size)]


@pytest.hookimpl(trylast=True)  # After `-k` and `-m` have chosen.
def pytest_collection_modifyitems(config, items):
    if config.getoption("whole"):
        return
    tests = collections.defaultdict(list)
    for item in items:
        mark = item.get_closest_marker("crossing")
        size = mark.args[-1 if item.get_closest_marker("slow") else 0] if mark else math.inf
        tests[item.nodeid.partition("[")[0], min(size, config.getoption("at_most"))].append(item)
    left_out = set()
    for (_, size), cases in tests.items():
        left_out |= {*cases} - {*sample_of(cases, min(size, len(cases)), config.getoption("sample"))}
    kept = [item for item in items if item not in left_out]
    share = math.ceil(len(kept) / config.getoption("one_in"))
    left_out |= {*kept} - {*sample_of(kept, share, config.getoption("sample"))}
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]
