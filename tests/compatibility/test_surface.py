import json

import pytest

from tests.compatibility.surface import RECORD, broken_promises, surface


def test_every_released_name_argument_and_flag_still_works():
    assert list(broken_promises(json.loads(RECORD.read_text()), surface())) == []


def test_additions_are_recorded():
    assert surface() == json.loads(RECORD.read_text()), "run: python -m tests.compatibility.surface"


@pytest.mark.parametrize(
    "changed",
    [{}, {"f": []}, {"f": ["x, keyword, 2"]}, {"f": ["x, keyword, 1", "y, keyword, required"]}],
)
def test_the_guard_notices_a_break(changed):
    assert list(broken_promises({"f": ["x, keyword, 1"]}, changed))
