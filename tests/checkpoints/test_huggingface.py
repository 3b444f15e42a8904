import hashlib
import json
import pickle
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoints.writers import (
    ADAPTIVE,
    HUGGING_FACE,
    SHAPES,
    WORDS,
    assert_same,
    write_hugging_face,
)
from tests.tasks.oracles import finetuned
from tests.tiny import tiny_checkpoint
from txl_export.checkpoints import load_checkpoint
from txl_export.errors import InputError

HUB_ID = "transfo-xl/transfo-xl-wt103"


@pytest.fixture
def original():
    return tiny_checkpoint(**HUGGING_FACE, **ADAPTIVE, untied_biases=True, norm_eps=1e-3)


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("untied_biases", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape(tmp_path, shape, untied_biases, safe):
    original = tiny_checkpoint(**HUGGING_FACE, **SHAPES[shape], untied_biases=untied_biases)
    loaded = load_checkpoint(write_hugging_face(tmp_path, original, safe=safe))
    assert_same(loaded, original)
    assert (loaded.family, loaded.lengths, loaded.has_head) == ("huggingface", "evaluation", True)


@pytest.mark.parametrize("safe", [True, False])
def test_shards_by_way_of_any_of_their_files(tmp_path, original, safe):
    write_hugging_face(tmp_path, original, safe=safe, shards=3)
    for path in [tmp_path, *tmp_path.iterdir()]:
        assert_same(load_checkpoint(path), original)
    next(tmp_path.glob("*-00002-*")).unlink()
    with pytest.raises(InputError, match=r"00002-of-00003.* is missing"):
        load_checkpoint(tmp_path)


def test_a_shard_cannot_lie_outside_the_folder(tmp_path):
    index = {"weight_map": {"a": "../model.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="outside its folder"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize("untied_biases", [True, False])
def test_without_the_head_hidden_states_are_exact(tmp_path, untied_biases):
    original = tiny_checkpoint(**HUGGING_FACE, **ADAPTIVE, untied_biases=untied_biases)
    loaded = load_checkpoint(write_hugging_face(tmp_path, original, head=False))
    tokens = torch.arange(50)[None]
    assert torch.equal(loaded.model()(tokens)[0], original.model()(tokens)[0])
    assert not loaded.has_head
    assert loaded.task["kind"] == "embed"


@pytest.mark.parametrize("listed", [True, False], ids=["save_model", "accelerate"])
def test_tied_tensors_that_were_stored_under_the_heads_name(tmp_path, original, listed):
    state = torch.load(write_hugging_face(tmp_path, original, safe=False) / "pytorch_model.bin")
    first = {
        t.data_ptr(): name for name, t in sorted(state.items(), reverse=True) if "_bias" not in name
    }
    others = {name: first[t.data_ptr()] for name, t in state.items() if "_bias" not in name}
    dropped = {name: kept for name, kept in others.items() if name != kept}
    assert "transformer.word_emb.emb_layers.0.weight" in dropped
    kept = {name: t.clone() for name, t in state.items() if name not in dropped}
    save_file(kept, tmp_path / "model.safetensors", dropped if listed else None)
    assert_same(load_checkpoint(tmp_path), original)


def test_numbers_and_switches_saved_as_text(tmp_path, original):
    quoted = {"attn_type": "0", "layer_norm_epsilon": "1e-03", "pre_lnorm": "False", "n_head": 2.0}
    assert_same(load_checkpoint(write_hugging_face(tmp_path, original, **quoted)), original)


def test_legacy_keys_and_defaults(tmp_path, original):
    absent = dict.fromkeys(("tie_projs", "tie_word_embeddings", "mem_len", "d_inner"))
    write_hugging_face(tmp_path, original, **absent, tie_weight=False, task_specific_params={})
    config = original.config.with_lengths(mem_len=1600)
    assert_same(load_checkpoint(tmp_path), original.with_config(config))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"n_layer": 3}, "lacks the tensor 'transformer.layers.2"),
        ({"n_layer": 1}, "unexpected tensor 'transformer.layers.1"),
        ({"tie_projs": [True] * 3}, "ties 'crit.out_projs.0'"),
        ({"tie_word_embeddings": False}, "lacks the tensor 'crit.out_layers.0.weight'"),
        ({"mem_len": 0}, "same_length with mem_len 0"),
        ({"mem_len": 10**9}, "mem_len is 1000000000"),
        ({"d_model": {"a": 1}}, "d_model is not a number"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, original, changes, message):
    with pytest.raises(InputError, match=message):
        load_checkpoint(write_hugging_face(tmp_path, original, **changes))


def test_the_config_is_required(tmp_path, original):
    (write_hugging_face(tmp_path, original) / "config.json").rename(tmp_path / "other.json")
    with pytest.raises(InputError, match=r"without their config\.json"):
        load_checkpoint(tmp_path)
    assert_same(load_checkpoint(tmp_path, config=tmp_path / "other.json"), original)


@pytest.mark.parametrize("name", ["vocab.pkl", "vocab.bin", "vocab.txt"])
def test_each_form_of_vocabulary_takes_raw_text(tmp_path, original, name):
    path = write_hugging_face(tmp_path, original) / name
    saved = {"idx2sym": WORDS[:-1], "lower_case": False}
    if name == "vocab.bin":
        torch.save(saved, path)
    else:
        path.write_bytes(
            "\n".join(WORDS[:-1]).encode() if name == "vocab.txt" else pickle.dumps(saved)
        )
    (tmp_path / "added_tokens.json").write_text('{"<new>": 49, "<formula>": 50}')
    (tmp_path / "tokenizer_config.json").write_text('{"lower_case": true}')
    tokenizer = load_checkpoint(tmp_path).tokenizer
    assert tokenizer.encode("The cat.<new><formula>").tolist() == [2, 4, 5, 49, 1, 0]


class Hub(BaseHTTPRequestHandler):
    """As much of the hub as a download needs. A push is a new folder in `commits`."""

    def do_HEAD(self):
        commits = self.server.commits
        sha = next((sha for sha in commits if sha in self.path), [*commits][-1])
        files = {p.relative_to(commits[sha]).as_posix(): p for p in commits[sha].rglob("*.*")}
        listing = {"id": HUB_ID, "sha": sha, "siblings": [{"rfilename": name} for name in files]}
        data = json.dumps(listing).encode()
        if "/resolve/" in self.path:
            data = files[self.path.partition("/resolve/")[2].partition("/")[2]].read_bytes()
        self.send_response(200)
        self.send_header("X-Repo-Commit", sha)
        self.send_header("ETag", hashlib.sha1(data).hexdigest())
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def commits(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, address = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        settings = {"HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(tmp_path / "cache")}
        settings |= {
            "ENDPOINT": address,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(
            huggingface_hub, "model_info", huggingface_hub.HfApi(address).model_info
        )
        resolve = socket.getaddrinfo

        def only_this_server(host, port, *arguments, **options):
            if (host, port) != server.server_address:
                pytest.fail(f"a request went to {host}")
            return resolve(host, port, *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", only_this_server)
        monkeypatch.chdir(tmp_path)
        yield server.commits
        server.shutdown()


def test_a_hub_id_gives_the_latest_push(commits, tmp_path, original, monkeypatch):
    commits["a" * 40] = write_hugging_face(tmp_path / "first", original)
    first = load_checkpoint(HUB_ID)
    assert_same(first, original)
    assert (first.source, first.notes) == (HUB_ID, ())

    pushed = tiny_checkpoint(1, **HUGGING_FACE)
    commits["b" * 40] = write_hugging_face(tmp_path / "second", pushed, shards=2)
    write_hugging_face(tmp_path / "second", pushed, safe=False)
    assert_same(load_checkpoint(HUB_ID), pushed)
    assert not list((tmp_path / "cache").rglob("*.bin"))  # one form of the weights is enough
    assert_same(load_checkpoint(HUB_ID, **first.options), original)  # as a bundle's parity does

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_same(offline := load_checkpoint(HUB_ID), pushed)
    assert "cached commit bbbb" in offline.notes[0]
    with pytest.raises(InputError, match="not a path here, nor in the hub's cache"):
        load_checkpoint("someone/else")


def test_a_sentence_model_comes_with_its_modules(commits):
    commits["a" * 40] = finetuned("sentence")
    assert load_checkpoint(HUB_ID).task == load_checkpoint(finetuned("sentence")).task
