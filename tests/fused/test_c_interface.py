"""The functions of txl.h that Python itself doesn't call, and their refusals."""

import ctypes
import shutil
from ctypes import byref, c_int64, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest
from safetensors.numpy import load as load_safetensors

from tests.fused.running import shaped
from txl_export import Sampler, load
from txl_export.backends.cpu.binding import Batch, Options, Sampling, library_path

OK, BAD_INPUT = 0, 2
LIBRARY = ctypes.CDLL(str(library_path()))
LIBRARY.txl_error.restype = ctypes.c_char_p
LIBRARY.txl_stream_saved_bytes.restype = c_size_t
IDS = np.random.default_rng(0).integers(2300, size=90)


def pointer(array):
    return c_void_p(array.ctypes.data)


def made_by(function, *arguments):
    handle = c_void_p()
    assert function(*arguments, byref(handle)) == OK, LIBRARY.txl_error()
    return handle


def opened(shape="odd", memory=None):
    return made_by(LIBRARY.txl_open, bytes(shaped(shape)[0].folder), byref(Options(2, memory)))


def scored(stream, ids):
    losses = np.empty(len(ids), np.float32)
    assert LIBRARY.txl_score(stream, pointer(ids), c_size_t(len(ids)), pointer(losses)) == OK
    return losses


def saved(stream):
    buffer = np.empty(LIBRARY.txl_stream_saved_bytes(stream) + 1, np.uint8)[1:]  # not aligned
    assert LIBRARY.txl_stream_save(stream, pointer(buffer), c_size_t(len(buffer))) == OK
    return buffer


def refusal(status):
    assert status == BAD_INPUT
    return LIBRARY.txl_error().decode()


@pytest.fixture
def stream():
    model = opened()
    stream = made_by(LIBRARY.txl_stream_new, model)
    stream.model = model
    yield stream
    LIBRARY.txl_stream_free(stream)
    LIBRARY.txl_close(model)


def test_scores_are_pythons(stream):
    theirs = load(shaped("odd")[0]).stream()
    np.testing.assert_allclose(scored(stream, IDS[:50]), [0, *theirs.score(IDS[:50])], atol=1e-5)
    np.testing.assert_allclose(scored(stream, IDS[50:]), theirs.score(IDS[50:]), atol=1e-5)


@pytest.mark.parametrize(("memory", "error"), [(b"fp32", 0), (b"fp16", 0.01)])
def test_a_saved_stream_opens_in_any_memory_precision(stream, memory, error):
    scored(stream, IDS[:50])
    buffer, other = saved(stream), opened(memory=memory)
    restored = made_by(LIBRARY.txl_stream_restore, other, pointer(buffer), c_size_t(len(buffer)))
    np.testing.assert_allclose(scored(restored, IDS), scored(stream, IDS), atol=error, rtol=0)


def test_a_damaged_or_foreign_saved_stream_is_refused(stream):
    scored(stream, IDS[:5])
    buffer, handle = saved(stream), c_void_p()

    def restoring(data, model=stream.model):
        size = c_size_t(len(data))
        return refusal(LIBRARY.txl_stream_restore(model, pointer(data), size, byref(handle)))

    assert "different model" in restoring(buffer, opened("paper"))
    assert "not a saved stream" in restoring(buffer[:10])
    assert "truncated" in restoring(buffer[:-4])
    for at in (768, 775, 780, 900, len(buffer) // 2, -1):
        altered = buffer.copy()
        altered[at] ^= 0x80
        assert "altered" in restoring(altered)
    assert "give it" in refusal(LIBRARY.txl_stream_save(stream, pointer(buffer), c_size_t(8)))


@pytest.mark.parametrize("rule", [(1, 0, 1), (0.7, 0, 1), (1.3, 20, 0.9), (1, 0, 0.8)], ids=str)
def test_a_seed_gives_pythons_tokens(stream, rule):
    theirs, sampler = load(shaped("odd")[0]).stream(), Sampler(*rule, seed=7)
    seed, token, ids = c_uint64(7), c_int64(), IDS
    for _ in range(40):
        theirs.feed(ids), scored(stream, ids)
        assert LIBRARY.txl_sample(stream, byref(Sampling(*rule)), byref(seed), byref(token)) == OK
        assert token.value == sampler.sample(theirs.next_token())
        ids = np.array([token.value])


@pytest.mark.parametrize("backend", ["fused", "onnxruntime"])
def test_c_and_python_open_each_others_saved_streams(stream, backend, tmp_path):
    model, path = load(shaped("odd")[0], backend), tmp_path / "state"
    scored(stream, IDS[:50])
    path.write_bytes(saved(stream).tobytes())
    assert load_safetensors(path.read_bytes())["recent"].tolist() == IDS[:50].tolist()
    in_python = model.restore(path)
    np.testing.assert_allclose(in_python.score(IDS[50:]), scored(stream, IDS[50:]), atol=1e-4)
    in_python.save(path)
    data = path.read_bytes()
    assert load_safetensors(data)["seen"] == len(IDS)
    in_c = made_by(LIBRARY.txl_stream_restore, stream.model, data, c_size_t(len(data)))
    np.testing.assert_allclose(scored(in_c, IDS), scored(stream, IDS), atol=1e-4)


@pytest.mark.parametrize("name", ["fused.bin", "manifest.json"])
def test_an_altered_bundle_is_refused(name, tmp_path):
    folder = shutil.copytree(shaped("odd")[0].folder, tmp_path / "bundle")
    data = (folder / name).read_bytes()
    altered = data[:-1] + bytes([data[-1] ^ 1]) if name == "fused.bin" else data[:300]
    (folder / name).write_bytes(altered)
    assert "checksum" in refusal(LIBRARY.txl_open(bytes(folder), None, byref(c_void_p())))


def test_bad_arguments_get_a_message_and_change_nothing(stream):
    seed, drawn, handle = byref(c_uint64()), byref(c_int64()), byref(c_void_p())
    assert "before its first" in refusal(
        LIBRARY.txl_sample(stream, byref(Sampling(1, 0, 1)), seed, drawn)
    )
    assert "top_p" in refusal(LIBRARY.txl_sample(stream, byref(Sampling(1, 0, 0)), seed, drawn))
    ids = np.array([*IDS, 2300])
    assert "id 2300" in refusal(LIBRARY.txl_feed(stream, pointer(ids), c_size_t(len(ids))))
    assert "NULL" in refusal(LIBRARY.txl_feed(None, pointer(ids), c_size_t(1)))
    assert "can't read" in refusal(LIBRARY.txl_open(b"nowhere", None, handle))
    assert "threads" in refusal(LIBRARY.txl_open(b"nowhere", byref(Options(-1)), handle))

    hidden, twice = np.empty((2, 99, 50), np.float32), (c_void_p * 2)(stream, stream)
    for rows, length, lengths, cause in [
        (2, 1, [1, 1], "once"),
        (1, 99, [99], "rows of 1 to 29"),
        (1, 2, [3], "lengths"),
        (1, 2, [-1], "lengths"),
    ]:
        counts = np.array(lengths)
        batch = Batch(
            rows,
            length,
            ctypes.addressof(twice),
            pointer(counts),
            pointer(ids),
            None,
            pointer(hidden),
        )
        assert cause in refusal(LIBRARY.txl_step(stream.model, byref(batch)))
    assert LIBRARY.txl_stream_seen(stream) == 0
