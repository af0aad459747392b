"""Verdicts on random nests equal those of enumeration, and their witnesses are real."""

import random

import pytest
from support.nests import disagreements
from support.programs import LABELS


@pytest.mark.parametrize("labels", LABELS)
def test_verdicts_and_witnesses_match_enumeration(labels):
    verdicts = []
    for seed in (*range(20), 409, 542, 785, 1385):  # the last have mixed labels or dead scratch
        assert disagreements(random.Random(seed), labels, verdicts) == [], f"seed {seed}"
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8
