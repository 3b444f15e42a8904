import click
import pytest

from tests.compatibility.json_keys import (
    NEED_A_BUILDER,
    RUNS,
    broken_keys,
    keys_of,
    printed_keys,
    recorded_keys,
    unrecorded_keys,
)
from txl_export.cli import cli
from txl_export.engine import builder_installed


def test_every_released_key_is_still_printed_and_additions_are_recorded():
    """One test, so that parallel workers don't each run every command."""
    printed = printed_keys()
    assert printed.keys() == RUNS.keys() - (set() if builder_installed() else NEED_A_BUILDER)

    def found_by(check):
        return [f"{r}: {key}" for r in printed for key in check(recorded_keys(r), printed[r])]

    assert found_by(broken_keys) == []
    assert found_by(unrecorded_keys) == [], "run: python -m tests.compatibility.json_keys"


def test_every_command_that_prints_json_is_run():
    context = click.Context(cli)
    commands = [cli.get_command(context, name) for name in cli.list_commands(context)]
    with_json = {c.name for c in commands if any("--json" in p.opts for p in c.params)}
    assert with_json | {"run"} == {line.split()[0] for _, line in RUNS.values()}


RELEASED = {"tokens": 3, "rows": [{"ms": 0.5}], "notes": ["slow"], "gpu": None}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"rows": [{"millis": 0.5}]}, "rows[].ms is gone"),
        ({"rows": []}, "rows[].ms is gone"),
        ({"rows": [{"ms": 0.5}, {"ms": None}]}, "rows[].ms may now be null"),
        ({"tokens": 3.0}, "tokens may now be number"),
        ({"notes": [{"text": "slow"}]}, "notes[] may now be object"),
        ({"rows": [{"ms": 1}], "notes": [], "gpu": "found", "more": 1}, None),
    ],
)
def test_the_guard_notices_a_break(change, complaint):
    broken = broken_keys(keys_of(RELEASED), keys_of(RELEASED | change))
    assert next(broken, None) == complaint


def test_the_guard_notices_an_addition():
    grown = RELEASED | {"rows": [{"ms": 0.5, "p99": 1.0}]}
    assert unrecorded_keys(keys_of(RELEASED), keys_of(grown)) == ["rows[].p99"]
