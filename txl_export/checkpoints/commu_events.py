"""ComMU's 729 events, which its code fixes and its checkpoints don't list.

Notes, chords and positions have ComMU's own names. It has none for the tokens that describe a
piece before its first bar, so those are named here for what they encode.
"""

from collections.abc import Iterable
from pathlib import Path

from txl_export.checkpoints.vocabulary_files import Symbols, Vocabulary

_NOTES = ("c", "c#", "d", "d#", "e", "f", "f#", "g", "g#", "a", "a#", "b")
_CHORDS = ("", "7", "+", "dim", "m", "m7", "m7b5", "maj7", "sus4")
_RANGES = ("very_low", "low", "mid_low", "mid", "mid_high", "high", "very_high")
_ROLES = ("main_melody", "sub_melody", "accompaniment", "bass", "pad", "riff")
_UNKNOWN = "unknown"


def vocabulary() -> Vocabulary:
    return Vocabulary(Path("ComMU's code"), Symbols(events(), corpus="events"))


def events() -> list[str]:
    from_a = _NOTES[9:] + _NOTES[:9]
    values: dict[str, Iterable[object]] = {
        "Bar": [None],
        "Note On": range(128),
        "Note Velocity": range(64),
        "Chord": [*(root + kind for root in from_a for kind in _CHORDS), "NN"],
        "Note Duration": range(128),
        "Position": [f"{step}/128" for step in range(1, 129)],
        "BPM": [_UNKNOWN, *range(5, 201, 5)],
        "Key": [_UNKNOWN, *(root + mode for mode in ("major", "minor") for root in _NOTES)],
        # An unknown pitch range has the id of 12/8, and an unknown genre that of instrument 8.
        "Time Signature": [_UNKNOWN, "4/4", "3/4", "6/8", "12/8"],
        "Pitch Range": _RANGES,
        "Measures": [4, 8, 16],
        "Instrument": [_UNKNOWN, *range(9)],
        "Genre": ["newage", "cinematic"],
        "Velocity": [_UNKNOWN, *range(0, 129, 2)],
        "Track Role": [_UNKNOWN, *_ROLES],
        "Rhythm": [_UNKNOWN, "standard", "triplet"],
    }
    named = (f"{kind}_{value}" for kind, choices in values.items() for value in choices)
    return ["Start", "EOS", *named]
