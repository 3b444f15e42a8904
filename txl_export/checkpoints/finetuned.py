"""What a fine-tuned model's head is for, and how its documents were prepared, from what was saved.

The result is the manifest's "task", whose keys `tasks.task.Task` explains.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from txl_export.checkpoints import locate
from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.claims import Claims
from txl_export.checkpoints.contents import open_contents
from txl_export.checkpoints.formats import damaged, json_in
from txl_export.checkpoints.formats.pickles import fields_of
from txl_export.checkpoints.name_map import NameMap
from txl_export.checkpoints.recorded import FUSE
from txl_export.checkpoints.vocabulary import hugging_face_vocabulary
from txl_export.errors import InputError
from txl_export.model.config import pools_exactly
from txl_export.text import HuggingFaceTokenizer, tokenizer_from_dict

Json = dict[str, Any]
Weights = dict[str, Tensor]

LONGEST_DOCUMENT = 512  # tokens, where nothing is recorded; XLNet was pretrained on as many

_LENGTH_KEYS = ("max_seq_length", "max_length", "max_len", "max_seq_len", "max_token_len")
_CLUES = ["architectures", "problem_type"]
_CLUES += ("sentence_transformers", "sbert_ce_default_activation_function")
# By sentence-transformers' name: its key in older releases, and our name. The order is theirs.
_POOLINGS = {
    "cls": ("cls_token", "first"),
    "max": ("max_tokens", "max"),
    "mean": ("mean_tokens", "mean"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", "mean_sqrt"),
    "weightedmean": ("weightedmean_tokens", "weighted_mean"),
    "lasttoken": ("lasttoken", "last"),
}
_SENTENCE_STEPS = ("Dense", "LayerNorm", "Normalize")
_ACTIVATIONS = ("identity", "tanh", "relu", "gelu", "silu", "sigmoid")
_TRUNCATIONS = {"OnlyFirst": "only_first", "OnlySecond": "only_second"}


def without_config(claims: Claims) -> InputError:
    return InputError(
        f"{claims.path} holds Hugging Face weights without their config.json; "
        "put it beside them, or give --config"
    )


def with_task(checkpoint: Checkpoint, claims: Claims, recorded: Mapping[str, Any]) -> Checkpoint:
    """Completes a family's task from the model's config, the user's map and the files beside them."""
    folder, config, given = claims.contents.folder, checkpoint.config, claims.name_map.task
    task = checkpoint.task | ({"pooling": given["pooling"]} if "pooling" in given else {})
    if not pools_exactly(task.get("pooling"), config.output_activations):
        raise InputError(f"only XLNet's head can follow {task['pooling']} pooling; {FUSE}")
    biases = [t for name, t in checkpoint.host_weights.items() if name.endswith("bias")]
    width = len(biases[-1]) if "steps" in task else config.hidden_width
    try:
        arguments = json_in(folder, "model_args.json")  # simpletransformers'
        task |= _preparation(claims, task, recorded, arguments)
        task["kind"] = _kind(claims, task, width, recorded, arguments)
        if task["kind"] in ("classify", "classify_many", "tag"):
            task["labels"] = _labels(given, width, recorded, arguments)
            task |= {"threshold": arguments["threshold"]} if "threshold" in arguments else {}
        if not config.same_length and (config.token_types or config.output_widths):
            task.setdefault("max_length", LONGEST_DOCUMENT)
        checkpoint = replace(checkpoint, task=task)
        for root in (folder, folder.parent):
            modules = locate.sentence_modules(root)
            if modules and modules[0][1] == folder and task["kind"] == "embed":
                return _with_sentence_modules(checkpoint, claims, root, modules)
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(folder, f"a file of settings gave {error!r:.80}") from error
    return checkpoint


def _preparation(claims: Claims, task: Json, recorded: Mapping[str, Any], arguments: Json) -> Json:
    """Reads what the saved tokenizer and the trainer did to each document."""
    settings, definition = Json(), Json()
    if claims.options.with_tokenizer:
        path = claims.options.vocab or hugging_face_vocabulary(claims) or claims.contents.folder
        folder = path if path.is_dir() else path.parent
        settings = json_in(folder, "tokenizer_config.json")
        definition = json_in(folder, "tokenizer.json")
    cut, padding = definition.get("truncation") or {}, definition.get("padding") or {}
    side = (settings.get("padding_side") or padding.get("direction", "left")).lower()
    is_always_padded = arguments or isinstance(padding.get("strategy"), dict)
    padded = ("mean", {"left": "first", "right": "last"}[side])
    if is_always_padded and "logits_proj.weight" in claims and task.get("pooling") in padded:
        raise InputError(
            f"this model's tokenizer pads every text on the {side}, so its {task['pooling']!r} "
            f"summary was trained on padding, which a bundle never reads; {FUSE}"
        )
    # transformers 5 gives token types only if the tokenizer's settings ask for them.
    version = str(recorded.get("transformers_version") or "4").partition(".")[0]
    is_recent = "backend" in settings or (version.isdecimal() and int(version) >= 5)
    inputs = settings.get("model_input_names", [] if is_recent else ["token_type_ids"])
    cut_side = settings.get("truncation_side") or cut.get("direction", "right")
    found = {
        "token_types": "token_type_ids" in inputs,
        "padding_side": side,
        "truncation_side": cut_side.lower(),
        "truncation": _TRUNCATIONS.get(cut.get("strategy", ""), "longest_first"),
    }
    trainer = arguments | fields_of(claims.contents.extras.get("hyper_parameters"))
    lengths = [*map(trainer.get, _LENGTH_KEYS), cut.get("max_length"), settings.get("max_length")]
    for length in (*lengths, settings.get("model_max_length")):
        if type(length) is int and 0 < length < 10**6:  # transformers writes 1e30 for no limit
            found.setdefault("max_length", length)
    pad_id = recorded.get("pad_token_id")
    return found | {"pad_id": pad_id} if type(pad_id) is int else found


def _kind(
    claims: Claims, task: Json, width: int, recorded: Mapping[str, Any], arguments: Json
) -> str:
    """Tells apart the heads whose tensors are alike."""
    kind, given = task["kind"], claims.name_map.task
    if kind == "other" and given.keys() & {"labels", "multi_label"}:
        if "pooling" not in given:
            raise InputError('the map has labels; give its "pooling" too, such as "last"')
        kind = "tag" if given["pooling"] == "none" else "classify"
    if kind != "classify":
        return kind
    # A cross-encoder of sentence-transformers records the function that makes scores of its logits.
    scorer = json_in(claims.contents.folder, "config_sentence_transformers.json")
    clues = [*map(recorded.get, _CLUES), arguments.get("model_class"), scorer.get("activation_fn")]
    said = str(clues).lower().replace("_", "")
    if given.get("multi_label", "multilabel" in said or "sigmoid" in said):
        return "classify_many"
    if "multiplechoice" in said:
        return "choose"
    return "regress" if width == 1 or "regression" in said or arguments.get("regression") else kind


def _labels(given: Json, width: int, recorded: Mapping[str, Any], arguments: Json) -> list[str]:
    by_id = {str(i): name for i, name in fields_of(recorded.get("id2label")).items()}
    by_id = by_id if len(by_id) == width else {}  # it may be the base model's
    labels = [by_id.get(str(i), f"LABEL_{i}") for i in range(width)]
    numbers = arguments.get("labels_map") or {}
    listed = sorted(numbers, key=numbers.__getitem__) or arguments.get("labels_list") or []
    # simpletransformers numbers the classes itself if it is given no names.
    if len(listed) == width and (numbers or listed != list(range(width))):
        labels = listed
    labels = given.get("labels", labels)
    if not isinstance(labels, list) or not len(labels) == len(set(map(str, labels))) == width:
        raise InputError(
            f'the labels are {labels!r:.80}; give a --map with {width} distinct "labels"'
        )
    return list(map(str, labels))


def _with_sentence_modules(
    checkpoint: Checkpoint, claims: Claims, root: Path, modules: Sequence[tuple[str, Path]]
) -> Checkpoint:
    (_, body), *later = [module for module in modules if module[0] != "Dropout"]
    for index, (kind, _) in enumerate(later):
        if kind not in (_SENTENCE_STEPS if index else ["Pooling"]):
            raise InputError(
                f"{root} has a {kind[:40]} module in a place that is not supported; give a model "
                "with Pooling, and then Dense, LayerNorm, Dropout or Normalize"
            )
    pooling = json_in(later[0][1], "config.json") if later else {}
    switched_on = [m for m, (key, _) in _POOLINGS.items() if pooling.get(f"pooling_mode_{key}")]
    modes = pooling.get("pooling_mode") or switched_on or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    common = json_in(root, "config_sentence_transformers.json")
    own = json_in(body, "sentence_xlnet_config.json") | json_in(body, "sentence_bert_config.json")
    width, steps = checkpoint.config.d_model * len(modes), list[tuple[str, Weights]]()
    for kind, folder in later[1:]:
        steps.append(_sentence_step(claims, kind, folder, width))
        width = len(steps[-1][1].get("weight", range(width)))
    if kept := common.get("truncate_dim"):
        steps.append(("none", {"weight": torch.eye(min(kept, width), width)}))
    task = checkpoint.task | {
        "pooling": "+".join(_POOLINGS[mode][1] for mode in modes),
        "steps": [step for step, _ in steps],
        "prompt": str(common.get("prompts", {}).get(common.get("default_prompt_name")) or ""),
        "pools_prompt": bool(pooling.get("include_prompt", True)),
        **({"max_length": int(own["max_seq_length"])} if own.get("max_seq_length") else {}),
    }
    weights = {f"{i}.{k}": t for i, (_, found) in enumerate(steps) for k, t in found.items()}
    if isinstance(tokenizer := checkpoint.tokenizer, HuggingFaceTokenizer):
        first: list[Json] = [{"type": "Strip", "strip_left": True, "strip_right": True}]
        first += [{"type": "Lowercase"}] * bool(own.get("do_lower_case"))
        every = [*first, *filter(None, [tokenizer.definition.get("normalizer")])]
        normalizer = {"type": "Sequence", "normalizers": every}
        definition = tokenizer.definition | {"normalizer": normalizer}
        tokenizer = tokenizer_from_dict(tokenizer.to_dict() | {"definition": definition})
    return replace(checkpoint, task=task, host_weights=weights, tokenizer=tokenizer)


def _sentence_step(claims: Claims, kind: str, folder: Path, width: int) -> tuple[str, Weights]:
    config = json_in(folder, "config.json")
    activation = config.get("activation_function", "Tanh").rpartition(".")[2].lower()
    ends = {config.get(f"module_{end}_name") or "sentence_embedding" for end in ("input", "output")}
    if activation not in _ACTIVATIONS or ends != {"sentence_embedding"}:
        raise InputError(f"{folder} has {config!r:.240}, which is not supported; {FUSE}")
    if kind == "Normalize":
        return "normalize", {}
    if (path := locate.locate_weights(folder)) is None:
        raise InputError(f"{folder} is missing, with the weights of a {kind} module; copy it too")
    own = Claims(open_contents(path), claims.options, NameMap())
    outputs = config.get("out_features", width)
    layer, shape = ("linear", (outputs, width)) if kind == "Dense" else ("norm", (width,))
    weights = {"weight": own.claim(f"{layer}.weight", shape=shape)()}
    if config.get("bias", True):
        weights["bias"] = own.claim(f"{layer}.bias", shape=[outputs])()
    if config.get("use_residual"):
        read = own.claim("residual.weight", shape=shape) if outputs != width else None
        weights["residual.weight"] = read() if read else torch.eye(width)
    if own.unclaimed:
        raise InputError(f"{path} has the unexpected tensor {min(own.unclaimed)!r}; {FUSE}")
    return activation.replace("identity", "none") if kind == "Dense" else "layer_norm", weights
