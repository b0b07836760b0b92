"""Features together. `every_pair.py` runs each pair by itself, which takes too long for every change."""

from feature_sets import FEATURES, check
from option_runs import one_thread  # noqa: F401


def test_all_features_at_once():
    check(*FEATURES)


def test_speculation_lora_and_split():
    check("speculation", "lora", "split")
