"""Keeps `make test` short. `make test-long` runs what it leaves out."""

import pytest


def mostly_long(cases, quick):
    """Parameters of which only the first `quick` are not marked `long`."""
    cases = list(cases)
    return [*cases[:quick], *(pytest.param(x, marks=pytest.mark.long) for x in cases[quick:])]
