"""What `make test` sets up where the platform allows. CI must have all of it."""

import os

import pytest


def missing(reason):
    if os.environ.get("TXL_REQUIRE_PREREQUISITES"):
        pytest.fail(f"{reason} (TXL_REQUIRE_PREREQUISITES forbids skipping)", pytrace=False)
    pytest.skip(reason)
