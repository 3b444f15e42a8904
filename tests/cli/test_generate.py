from pathlib import Path

import pytest
import torch

from tests.cli.running import TEXT, TOKENIZER, document, refusal, run, word_bundle
from tests.tiny import tiny_checkpoint
from txl_export import Controls, Sampler, load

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
    text = generate("--prompt", "The cat", "--tokenized", *GREEDY)["text"]
    assert f"The cat{text}" == TOKENIZER.decode(ids, raw=False)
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


def test_a_prompt_from_a_file_or_a_pipe_loses_its_last_line_break(generate):
    Path("prompt").write_text(TEXT * 20 + "\n", encoding="utf-16", newline="\r\n")
    given = generate("--prompt", TEXT * 20, "--seed", 0)
    assert given["prompt_tokens"] == 20 * len(TOKENIZER.encode(TEXT))
    assert generate("--prompt-file", "prompt", "--seed", 0) == given
    assert generate("--prompt-file", "-", "--seed", 0, stdin=TEXT * 20 + "\n") == given


@pytest.mark.parametrize(
    "command", [["score"], ["suggest", "--prompt-file", "-"], ["generate", "--prompt-file", "-"]]
)
def test_prose_needs_no_flag_and_unknown_words_are_counted(bundle, command):
    assert "vocabulary" not in run(*command, bundle, stdin="the cat.\n").stderr
    assert "1 word is not in the vocabulary" in run(*command, bundle, stdin="zebra.\n").stderr
    assert document(*command, bundle, stdin="the zebra okapi.")["unknown"] == 2
    assert document(*command, bundle, "--tokenized", stdin="the cat.")["unknown"] == 1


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
        ("--prompt-file nowhere", "can't read nowhere"),
        ("--prompt-ids 1,50", "id 50 is outside"),
        ("--prompt-ids=-1", "id -1 is outside"),
        ("--prompt-ids 1.5", "not a valid integer"),
        ("--prompt-ids 1,99999999999999999999", "whole numbers in range"),
        ("--prompt-ids 1 --stop a", "--stop works on text"),
        ("--prompt The --stop=", "stop string is empty"),
        ("--prompt The --max-tokens -1", "max_tokens is -1"),
        ("--prompt The --temperature -1", "temperature"),
        ("--prompt The --temperature nan", "temperature"),
        ("--prompt The --top-p 2", "top-p"),
        ("--prompt The --top-k -1", "top-k"),
        ("--prompt The --seed -1", "seed"),
        ("--prompt The --save-state .", "is a folder"),
        ("--prompt The --save-state text.txt/s", "can't write text.txt/s"),
        ("--prompt-file text.txt --save-state text.txt", "which is an input"),
        ("--prompt The --ban zebra", "'zebra' is not one token"),
        ("--prompt-ids 1 --ban cat", "not a valid integer"),
        ("--prompt The --bias cat", "TOKEN=X"),
        ("--prompt The --repetition-penalty 0", "repetition penalty"),
        ("--prompt The --logprobs 1", "needs --json"),
        ("--prompt The --beams 2 --seed 1", "doesn't sample"),
        ("--prompt The --prompt cat --save-state s", "take one prompt"),
        ("--prompt-file text.txt --bytes", "only a byte model"),
        ("--load-state nowhere", "can't read nowhere"),
        ("--load-state text.txt", "or of another kind"),
        ("--load-state text.txt --raw", "keeps its own"),
    ],
)
def test_bad_requests_are_refused_before_any_output(bundle, text, flags, words):
    assert words in refusal("generate", bundle, *flags.split())


def test_several_prompts_are_a_batch(bundle, generate, text):
    alone = [generate("--prompt", prompt, "--seed", 1) for prompt in ("The", TEXT[:-1])]
    both = generate("--prompt", "The", "--prompt", TEXT[:-1], "--seed", 1)
    assert [each | {"backend": both["backend"]} for each in both["completions"]] == alone
    files = generate("--prompt-file", "-", "--prompt-file", text, "--seed", 1, stdin="The")
    assert files == both
    ids = run("generate", bundle, *("--prompt-ids", 1) * 2, "--max-tokens", 2, *GREEDY).stdout
    first, second = ids.splitlines()
    assert first == second


def test_controls_reach_the_model(bundle, generate):
    flags = "--repetition-penalty 1.2 --presence-penalty 0.3 --frequency-penalty 0.2 --ban w1 --bias w2=2"
    controls = Controls(
        repetition_penalty=1.2,
        presence_penalty=0.3,
        frequency_penalty=0.2,
        banned=["w1"],
        bias={"w2": 2},
    )
    expected = "".join(load(bundle).generate("The", 30, Sampler(seed=1), controls=controls))
    assert generate("--prompt", "The", "--seed", 1, *flags.split())["text"] == expected


@pytest.mark.parametrize("flag", ["--stop=<eos>", "--stop-token=<eos>", r"--stop=\n"])
def test_it_stops_at_the_end_of_a_line(generate, flag):
    found = generate("--prompt", "The", "--bias", "<eos>=99", flag)
    assert (found["text"], found["tokens"], found["finish_reason"]) == ("", 1, "stop")


def test_beams_and_log_probabilities(bundle, generate):
    found = generate("--prompt", "The", "--beams", 3, "--logprobs", 2, "--save-state", "s")
    totals = [beam["log_prob"] for beam in found["beams"]]
    assert totals == sorted(totals, reverse=True)
    stream = load(bundle).stream()
    stream.feed("The")
    losses = stream.score([token["id"] for token in found["logprobs"]])
    assert [-token["log_prob"] for token in found["logprobs"]] == pytest.approx(losses, abs=1e-4)
    assert [len(token["top"]) for token in found["logprobs"]] == [2] * 30
    assert load(bundle).restore("s").tokens_seen == 31


def test_suggest(bundle):
    stream = load(bundle).stream()
    stream.feed("The cat w1")
    found = document("suggest", bundle, "--prompt", "The cat w1", "-k", 3)["suggestions"]
    assert [each["text"] for each in found] == [each.text for each in stream.suggest(3)]
    shown = run("suggest", bundle, "--prompt-file", "-", "--complete", stdin="The ca\r\n")
    assert '"cat"' in shown.stdout
    assert "not in the vocabulary" not in shown.stderr
    assert "Give one" in refusal("suggest", bundle, "--prompt", "a", "--prompt", "b")
    assert "k is 0" in refusal("suggest", bundle, "--prompt", "The", "-k", 0)


def test_a_prompt_without_its_flag_gets_whole_sentences(bundle):
    assert "(the cat). See: " in refusal("generate", bundle, "the cat")
