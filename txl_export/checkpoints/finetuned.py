"""What a fine-tuned model's head is for, and how its documents were prepared, from what was saved.

The result is the manifest's "task", whose keys `tasks.task.Task` explains.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from txl_export.checkpoints import locate
from txl_export.checkpoints.checkpoint import Checkpoint
from txl_export.checkpoints.claims import Claims
from txl_export.checkpoints.contents import open_contents
from txl_export.checkpoints.formats import json_in
from txl_export.checkpoints.formats.pickles import fields_of
from txl_export.checkpoints.name_map import NameMap
from txl_export.checkpoints.recorded import FUSE
from txl_export.checkpoints.vocabulary import hugging_face_vocabulary
from txl_export.errors import InputError
from txl_export.text import HuggingFaceTokenizer, tokenizer_from_dict

Json = dict[str, Any]

LONGEST_DOCUMENT = 512  # tokens, where nothing is recorded; XLNet was pretrained on as many

_LENGTH_KEYS = ("max_seq_length", "max_length", "max_len", "max_seq_len", "max_token_len")
# By sentence-transformers' name: its key in older releases, and our name. The order is theirs.
_POOLINGS = {
    "cls": ("cls_token", "first"),
    "max": ("max_tokens", "max"),
    "mean": ("mean_tokens", "mean"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", "mean_sqrt"),
    "weightedmean": ("weightedmean_tokens", "weighted_mean"),
    "lasttoken": ("lasttoken", "last"),
}
_ACTIVATIONS = {"identity": "none"} | {
    name: name for name in ("tanh", "relu", "gelu", "silu", "sigmoid")
}


def with_task(checkpoint: Checkpoint, claims: Claims, recorded: Mapping[str, Any]) -> Checkpoint:
    """Completes a family's task from the model's config and the files beside it."""
    folder, config = claims.contents.folder, checkpoint.config
    try:
        arguments = json_in(folder, "model_args.json")  # simpletransformers'
        task = checkpoint.task | _preparation(claims, recorded, arguments)
        width = (
            len(checkpoint.host_weights[f"{len(task['steps']) - 1}.bias"])
            if "steps" in task
            else config.hidden_width
        )
        task |= _classes(task, width, claims, recorded, arguments)
        checkpoint = replace(checkpoint, task=task)
        for root in (folder, folder.parent):
            modules = locate.sentence_modules(root)
            if modules and modules[0][1] == folder and task["kind"] == "embed":
                checkpoint = _with_sentence_modules(checkpoint, claims, root, modules)
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"a file of settings in {folder} is damaged ({error!r:.80}); restore it"
        ) from error
    if not config.same_length and (config.token_types or config.output_widths):
        checkpoint.task.setdefault("max_length", LONGEST_DOCUMENT)
    return checkpoint


def _preparation(claims: Claims, recorded: Mapping[str, Any], arguments: Json) -> Json:
    """Reads what the saved tokenizer and the trainer did to each document."""
    path = claims.options.vocab or hugging_face_vocabulary(claims) or claims.contents.folder
    folder = path if path.is_dir() else path.parent
    settings, definition = (
        json_in(folder, n) if claims.options.with_tokenizer else {}
        for n in ("tokenizer_config.json", "tokenizer.json")
    )
    cut, padding = definition.get("truncation") or {}, definition.get("padding") or {}
    # transformers 5 gives token types only if the tokenizer's settings ask for them.
    version = str(recorded.get("transformers_version") or "4").partition(".")[0]
    is_recent = "backend" in settings or (version.isdecimal() and int(version) >= 5)
    task = {
        "token_types": "token_type_ids"
        in settings.get("model_input_names", ["token_type_ids"] * (not is_recent)),
        "padding_side": str(
            settings.get("padding_side") or padding.get("direction", "left")
        ).lower(),
        "truncation_side": str(
            settings.get("truncation_side") or cut.get("direction", "right")
        ).lower(),
        "truncation": {"OnlyFirst": "only_first", "OnlySecond": "only_second"}.get(
            cut.get("strategy", ""), "longest_first"
        ),
    }
    trainer = arguments | fields_of(claims.contents.extras.get("hyper_parameters"))
    lengths = [
        *map(trainer.get, _LENGTH_KEYS),
        cut.get("max_length"),
        settings.get("max_length"),
        settings.get("model_max_length"),
    ]
    if longest := next((n for n in lengths if type(n) is int and 0 < n < 10**6), None):
        task["max_length"] = longest
    if type(pad_id := recorded.get("pad_token_id")) is int:
        task["pad_id"] = pad_id
    return task | {"always_padded": bool(arguments) or isinstance(padding.get("strategy"), dict)}


def _classes(
    task: Json, width: int, claims: Claims, recorded: Mapping[str, Any], arguments: Json
) -> Json:
    """Says which kind of classifier it is, and names its classes."""
    kind, given, pooling = task["kind"], claims.name_map.task, task.get("pooling")
    padded_end = {"left": ("first", "mean"), "right": ("last", "mean")}[task["padding_side"]]
    if task.pop("always_padded") and "logits_proj.weight" in claims and pooling in padded_end:
        raise InputError(
            f"this model's tokenizer pads every text on the {task['padding_side']}, so its {pooling!r} "
            f"summary was trained on padding, which a bundle never reads; {FUSE}"
        )
    names = f"{recorded.get('architectures')} {arguments.get('model_class')} {recorded.get('problem_type')}"
    # A cross-encoder of sentence-transformers records the function that makes its logits scores.
    scorers = [
        v
        for k, v in recorded.items()
        if k in ("sentence_transformers", "sbert_ce_default_activation_function")
    ]
    scorers.append(
        json_in(claims.contents.folder, "config_sentence_transformers.json").get("activation_fn")
    )
    is_many = given.get(
        "multi_label", "multilabel" in names.lower().replace("_", "") or "Sigmoid" in str(scorers)
    )
    if kind == "other" and given.keys() & {"labels", "multi_label"}:
        if pooling is None:
            raise InputError(
                'the map has labels for a head; give its "pooling" too, such as "last"'
            )
        kind = "tag" if pooling == "none" else "classify"
    elif kind == "classify" and "MultipleChoice" in names:
        kind = "choose"
    if kind == "classify" and (
        is_many or width == 1 or "regression" in names or arguments.get("regression")
    ):
        kind = "classify_many" if is_many else "regress"
    if kind not in ("classify", "classify_many", "tag"):
        return {"kind": kind}
    by_id = {str(i): name for i, name in fields_of(recorded.get("id2label")).items()}
    labels = [by_id.get(str(i), f"LABEL_{i}") for i in range(width)]
    by_name = arguments.get("labels_map") or {}
    listed = sorted(by_name, key=by_name.__getitem__) or arguments.get("labels_list") or ()
    # simpletransformers numbers the classes itself if it is given no names.
    if len(listed) == width and (by_name or listed != list(range(width))):
        labels = list(listed)
    if (
        not isinstance(labels := given.get("labels", labels), list)
        or len(set(map(str, labels))) != width
        or len(labels) != width
    ):
        raise InputError(
            f'the labels are {labels!r:.80}; give {width} different names as "labels" in a --map'
        )
    threshold = {"threshold": arguments["threshold"]} if "threshold" in arguments else {}
    return {"kind": kind, "labels": list(map(str, labels))} | threshold


def _with_sentence_modules(
    checkpoint: Checkpoint, claims: Claims, root: Path, modules: Sequence[tuple[str, Path]]
) -> Checkpoint:
    (_, body), *later = [module for module in modules if module[0] != "Dropout"]
    kinds = [kind for kind, _ in later]
    for kind in (
        *(k for k in kinds[:1] if k != "Pooling"),
        *(k for k in kinds[1:] if k not in ("Dense", "LayerNorm", "Normalize")),
    ):
        raise InputError(
            f"{root} has a {kind[:40]} module in a place that is not supported; give a model with "
            "Pooling, and then Dense, LayerNorm, Dropout or Normalize"
        )
    pooling = json_in(later[0][1], "config.json") if later else {}
    modes = pooling.get("pooling_mode") or [
        m for m, (key, _) in _POOLINGS.items() if pooling.get(f"pooling_mode_{key}")
    ]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    common = json_in(root, "config_sentence_transformers.json")
    own = json_in(body, "sentence_xlnet_config.json") | json_in(body, "sentence_bert_config.json")
    steps, weights = list[str](), dict[str, Tensor]()
    width = checkpoint.config.d_model * len(modes)
    for step, found in _sentence_steps(claims, later[1:], width, common.get("truncate_dim")):
        weights |= {f"{len(steps)}.{name}": tensor for name, tensor in found.items()}
        steps.append(step)
    task = checkpoint.task | {
        "pooling": "+".join(_POOLINGS[mode][1] for mode in modes),
        "steps": steps,
        "prompt": str(common.get("prompts", {}).get(common.get("default_prompt_name")) or ""),
        "pools_prompt": bool(pooling.get("include_prompt", True)),
        **({"max_length": int(own["max_seq_length"])} if own.get("max_seq_length") else {}),
    }
    if isinstance(tokenizer := checkpoint.tokenizer, HuggingFaceTokenizer):
        first = [{"type": "Strip", "strip_left": True, "strip_right": True}]
        first += [{"type": "Lowercase"}] * bool(own.get("do_lower_case"))
        normalizers = [*first, *filter(None, [tokenizer.definition.get("normalizer")])]
        definition = tokenizer.definition | {
            "normalizer": {"type": "Sequence", "normalizers": normalizers}
        }
        tokenizer = tokenizer_from_dict(tokenizer.to_dict() | {"definition": definition})
    return replace(checkpoint, task=task, host_weights=weights, tokenizer=tokenizer)


def _sentence_steps(
    claims: Claims, modules: Sequence[tuple[str, Path]], width: int, kept: int | None
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    for kind, folder in modules:
        config = json_in(folder, "config.json")
        if {config.get(f"module_{end}_name") for end in ("input", "output")} - {
            None,
            "sentence_embedding",
        }:
            raise InputError(
                f"{folder} works on something other than the sentence's embedding; {FUSE}"
            )
        if kind == "Normalize":
            yield "normalize", {}
            continue
        if (path := locate.locate_weights(folder)) is None:
            raise InputError(
                f"{folder} is missing, and has the weights of a {kind} module; copy it too"
            )
        own, outputs = (
            Claims(open_contents(path), claims.options, NameMap()),
            config.get("out_features", width),
        )
        layer, shape = ("linear", (outputs, width)) if kind == "Dense" else ("norm", (width,))
        weights = {"weight": own.claim(f"{layer}.weight", shape=shape)()}
        if config.get("bias", True):
            weights["bias"] = own.claim(f"{layer}.bias", shape=[outputs])()
        if config.get("use_residual"):
            weights["residual.weight"] = (
                torch.eye(width)
                if outputs == width
                else own.claim("residual.weight", shape=shape)()
            )
        activation = config.get("activation_function", "Tanh").rpartition(".")[2]
        if own.unclaimed or activation.lower() not in _ACTIVATIONS:
            cause = (
                f"the tensor {min(own.unclaimed)!r}"
                if own.unclaimed
                else f"the activation {activation!r}"
            )
            raise InputError(f"{folder} has {cause:.80}, which is not supported; {FUSE}")
        yield _ACTIVATIONS[activation.lower()] if kind == "Dense" else "layer_norm", weights
        width = outputs
    if kept:
        yield "none", {"weight": torch.eye(min(kept, width), width)}
