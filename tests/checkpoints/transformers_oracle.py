"""Run with the Python that has transformers 4.37.2: saves tiny models, and what it computed."""

import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

TEXT = "The playing cat's café,  near [MASK] 山水 <new> rivers.\nA   dog 12,5 ran 😀 there"
CORPUS = [TEXT.replace("😀", ""), "the cat sat on the mat and the dogs ran near the river"] * 3
MODELS = {
    "adaptive": {"cutoffs": [20, 40], "div_val": 2, "same_length": True, "clamp_len": 6},
    "pre-norm": {
        "cutoffs": [20],
        "div_val": 1,
        "pre_lnorm": True,
        "untie_r": False,
        "same_length": False,
    },
}


def random_model(vocab_size, **settings):
    sizes = {"d_model": 16, "d_embed": 16, "n_head": 2, "d_head": 8, "d_inner": 24, "n_layer": 2}
    config = transformers.TransfoXLConfig(vocab_size=vocab_size, mem_len=10, **sizes, **settings)
    model = transformers.TransfoXLLMHeadModel(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(mean=float(name.endswith("norm.weight")), std=0.3)
    return model


def losses(model, ids):
    memory, found = None, []
    for segment, targets in zip(ids[:, :-1].split(8, 1), ids[:, 1:].split(8, 1), strict=True):
        output = model(segment, mems=memory)
        memory = output.mems
        found.append(-output.prediction_scores.gather(-1, targets[..., None])[..., 0])
    return torch.cat(found, 1).tolist()


def trained_tokenizers(folder):
    folder.mkdir()
    pieces, pairs = tokenizers.BertWordPieceTokenizer(), tokenizers.ByteLevelBPETokenizer()
    unigrams, spaced = (
        tokenizers.SentencePieceUnigramTokenizer(),
        tokenizers.SentencePieceBPETokenizer(),
    )
    pieces.train_from_iterator(CORPUS, 90, show_progress=False)
    pairs.train_from_iterator(CORPUS, 290, show_progress=False, special_tokens=["<|endoftext|>"])
    unknown = {"show_progress": False, "special_tokens": ["<unk>"]}
    unigrams.train_from_iterator(CORPUS, 70, unk_token="<unk>", **unknown)
    spaced.train_from_iterator(CORPUS, 80, **unknown)
    marks = tokenizers.normalizers
    spaced.normalizer = marks.Sequence([marks.Prepend("▁"), marks.Replace(" ", "▁")])  # as Llama's

    def fast(trained):
        return transformers.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer)

    word_list, pair_files = pieces.save_model(str(folder)), pairs.save_model(str(folder))
    return {
        "bert": transformers.BertTokenizer(*word_list),
        "bert-fast": transformers.BertTokenizerFast(*word_list),
        "gpt2": transformers.GPT2Tokenizer(*pair_files),
        "gpt2-fast": transformers.GPT2TokenizerFast(*pair_files, add_prefix_space=True),
        "unigrams": fast(unigrams),
        "prepending": fast(spaced),
    }


def main(folder):
    torch.manual_seed(0)
    ids, expected = torch.randint(60, (2, 33)), {}
    for name, settings in MODELS.items():
        model = random_model(60, **settings)
        model.save_pretrained(folder / name, safe_serialization=name == "adaptive")
        expected[name] = {"ids": ids.tolist(), "nll": losses(model, ids)}
    model.reset_memory_length(5)  # which its config doesn't record
    torch.save(torch.nn.DataParallel(model), folder / "pickled")
    expected["pickled"] = {"ids": ids.tolist(), "nll": losses(model, ids)}
    for name, tokenizer in trained_tokenizers(folder / "trained").items():
        tokenizer.add_tokens(["<new>"])
        random_model(len(tokenizer) + 1, cutoffs=[20], div_val=1).save_pretrained(folder / name)
        tokenizer.add_special_tokens({"additional_special_tokens": ["<spare>", "<has no row>"]})
        tokenizer.save_pretrained(folder / name)
        expected[name] = {"text": TEXT, "ids": tokenizer(TEXT, add_special_tokens=False).input_ids}
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
