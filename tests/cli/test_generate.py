from pathlib import Path

import pytest
import torch

from tests.cli.running import TEXT, TOKENIZER, document, refusal, run, word_bundle
from tests.tiny import tiny_checkpoint
from txl_export import load

GREEDY = ("--temperature", 0)


@pytest.fixture
def generate(bundle):
    return lambda *flags, **options: document(
        "generate", bundle, "--max-tokens", 30, *flags, **options
    )


def test_greedy_follows_the_reference(bundle, generate):
    model, ids = tiny_checkpoint().model(), TOKENIZER.encode("The cat", end_line=False).tolist()
    with torch.no_grad():
        for _ in range(30):
            hidden, _ = model(torch.tensor([ids]), None)
            ids.append(int(model.softmax.log_probs(hidden[0, -1:]).argmax()))
    prompt = ("--prompt-ids", f"{ids[0]}, {ids[1]}")
    counts = {"tokens": 30, "prompt_tokens": 2, "finish_reason": "length"}
    assert generate(*prompt, *GREEDY) == {
        "ids": ids[2:],
        **counts,
        "backend": load(bundle).backend.name,
    }
    assert generate(*prompt, "--top-k", 1)["ids"] == ids[2:]
    assert generate(*prompt, "--top-p", 1e-6)["ids"] == ids[2:]
    assert "The cat" + generate("--prompt", "The cat", *GREEDY)["text"] == TOKENIZER.decode(ids)
    printed = run("generate", bundle, *prompt, *GREEDY, "--max-tokens", 3).stdout
    assert printed == "{},{},{}\n".format(*ids[2:])


def test_a_seed_repeats_and_no_seed_varies(bundle, generate):
    first, again, other = (generate("--prompt", "The", "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other
    assert generate("--prompt", "The") != generate("--prompt", "The")
    printed = run("generate", bundle, "--prompt", "The", "--seed", 1, "--max-tokens", 30).stdout
    assert printed == first["text"] + "\n"


def test_it_ends_before_the_earliest_stop_string(generate):
    flags = "--prompt", "The", "--seed", 1
    whole = generate(*flags)["text"]
    early, late = whole[20:29], whole[50:55]  # each spans words
    stopped = generate(*flags, "--stop", late, "--stop", early)
    assert stopped["text"] == whole[: min(whole.index(early), whole.index(late))]
    assert stopped["tokens"] < 30


def test_a_prompt_from_a_file_or_a_pipe(generate):
    Path("prompt").write_text(TEXT * 20, encoding="utf-16", newline="\r\n")
    given = generate("--prompt", TEXT * 20, "--seed", 0)
    assert given["prompt_tokens"] == 20 * len(TOKENIZER.encode(TEXT))
    assert generate("--prompt-file", "prompt", "--seed", 0) == given
    assert generate("--prompt-file", "-", "--seed", 0, stdin=TEXT * 20) == given


def test_unknown_words_in_a_prompt_are_reported(bundle):
    flags = "generate", bundle, "--max-tokens", 1, "--prompt"
    assert "1 word is not in the vocabulary" in run(*flags, "the zebra").stderr
    assert "vocabulary" not in run(*flags, "the cat.", "--raw").stderr


def test_a_saved_stream_carries_on(generate):
    whole = generate("--prompt", TEXT, *GREEDY)["text"]
    start = generate("--prompt", TEXT, *GREEDY, "--max-tokens", 11, "--save-state", "s")["text"]
    rest = generate("--load-state", "s", *GREEDY, "--max-tokens", 19, "--save-state", "s")["text"]
    assert start + rest == whole
    seen = len(TOKENIZER.encode(TEXT)) + 30 + 2
    assert generate("--load-state", "s", "--prompt", "the cat")["prompt_tokens"] == seen
    assert "a different model" in refusal("generate", word_bundle(1), "--load-state", "s")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "Give one of"),
        ("--prompt The --prompt-ids 1", "Give one of"),
        ("--prompt=", "give a prompt"),
        ("--prompt-file nowhere", "can't read nowhere"),
        ("--prompt-ids 1,50", "id 50 is outside"),
        ("--prompt-ids=-1", "id -1 is outside"),
        ("--prompt-ids 1.5", "not a valid integer"),
        ("--prompt-ids 1,99999999999999999999", "whole numbers in range"),
        ("--prompt-ids 1 --stop a", "--stop works on text"),
        ("--prompt The --stop=", "stop string is empty"),
        ("--prompt The --max-tokens -1", "--max-tokens"),
        ("--prompt The --temperature -1", "temperature"),
        ("--prompt The --temperature nan", "temperature"),
        ("--prompt The --top-p 0", "top-p"),
        ("--prompt The --top-k -1", "top-k"),
        ("--prompt The --seed -1", "seed"),
        ("--prompt The --save-state .", "is a folder"),
        ("--prompt The --save-state text.txt/s", "can't write text.txt/s"),
        ("--prompt-file text.txt --save-state text.txt", "which is an input"),
        ("--load-state nowhere", "can't read nowhere"),
        ("--load-state text.txt", "not a saved state"),
        ("--load-state text.txt --raw", "keeps its own"),
    ],
)
def test_bad_requests_are_refused_before_any_output(bundle, text, flags, words):
    assert words in refusal("generate", bundle, *flags.split())
