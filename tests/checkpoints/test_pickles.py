import argparse
import collections
import io
import pickle
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from txl_export.checkpoints.formats.pickles import fields_of, read_pickle
from txl_export.errors import InputError

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
plain_data = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(scalars, inner),
)


def read(data):
    return read_pickle(io.BytesIO(data), Path("file.pkl"))


@given(plain_data, st.integers(2, 5))
def test_plain_data_reads_as_pickle_reads_it(value, protocol):
    assert read(pickle.dumps(value, protocol)) == value


@pytest.mark.parametrize("protocol", range(6))
def test_objects_become_records(protocol):
    counts = collections.OrderedDict(a=collections.Counter("aab"))
    record = read(pickle.dumps(argparse.Namespace(counts=counts), protocol))
    assert record.name == "argparse.Namespace"
    assert fields_of(record) == {"counts": {"a": {"a": 2, "b": 1}}}


def test_python_2_strings_and_ordered_dicts():
    assert read(b"\x80\x02ccollections\nOrderedDict\n]](U\x05caf\xc3\xa9K\x07ea\x85R.") == {
        "café": 7
    }


def test_a_class_is_neither_imported_nor_called(tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    record = read(b"\x80\x02ctrap\nspring\nK\x01\x85R.")
    assert (record.name, record.args) == ("trap.spring", (1,))


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b"cposix\nsystem\n.", "os.system"),
        (b"c__builtin__\neval\n.", "builtins.eval"),
        (b"(isubprocess\nPopen\n.", "subprocess.Popen"),
        (b"\x80\x04\x8c\x08argparse\x8c\x0a_os.system\x93.", "argparse._os.system"),
    ],
)
def test_names_that_only_code_needs_are_refused(data, name):
    with pytest.raises(InputError, match=f"names '{name}'"):
        read(data)


@pytest.mark.parametrize(
    "data",
    [
        b"})" + b"\x85" * 200_000 + b"Ns.",  # a key whose hash would overflow the stack
        b"})" + b"q\x00h\x00\x86" * 100 + b"Ns.",  # a key whose hash would take 2**100 steps
    ],
    ids=["deep", "wide"],
)
def test_nested_keys_are_never_hashed(data):
    assert list(read(data).values()) == [None]


def test_a_string_longer_than_any_file_is_refused():
    with pytest.raises(InputError, match=r"damaged|truncated"):
        read(b"\x8e" + b"\xff" * 8 + b".")


@pytest.mark.parametrize("protocol", [2, 4])
def test_an_inline_corpus_is_skipped(protocol):
    data = pickle.dumps({"train": bytes(20_000_000), "words": ["a"]}, protocol)
    tracemalloc.start()
    words = read(data)["words"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert words == ["a"]
    assert peak < 1_000_000
