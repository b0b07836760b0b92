"""A service for each pair of features: `make pairs`."""

from itertools import combinations

import pytest

from feature_sets import FEATURES, check
from option_runs import one_thread  # noqa: F401


@pytest.mark.parametrize("pair", list(combinations(FEATURES, 2)), ids=" and ".join)
def test_pair(pair):
    check(*pair)
