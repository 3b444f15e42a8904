"""A LoRA adapter, as peft saves it, merged into its base model."""

import math
import re
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from txl_export.checkpoints import locate
from txl_export.checkpoints.contents import Contents, open_contents
from txl_export.checkpoints.formats import StoredTensor, read_checked_json
from txl_export.checkpoints.settings import LoadOptions
from txl_export.errors import InputError

MERGE = "merge it with peft's merge_and_unload(), and save the result"

_LORA = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
_UNSUPPORTED = ("target_parameters", "layer_replication", "alora_invocation_tokens", "lora_bias")
_HEADS = {
    "SEQ_CLS": "logits_proj|score",
    "TOKEN_CLS": "classifier",
    "QUESTION_ANS": "qa_outputs|start_logits",
}


def merged(adapter: Contents, options: LoadOptions) -> Contents:
    config = read_checked_json(adapter.folder / "adapter_config.json")
    # These ways to start an adapter also change the base's weights, and the change isn't saved.
    changes_base = re.match("pissa|olora|corda|loftq|lora_ga", str(config.get("init_lora_weights")))
    causes = {"peft_type": config.get("peft_type") != "LORA", "init_lora_weights": changes_base}
    if key := next(chain(filter(causes.get, causes), filter(config.get, _UNSUPPORTED)), None):
        raise InputError(f"an adapter with {key} {config.get(key)!r:.60} is not supported; {MERGE}")
    base = open_contents(_base_weights(adapter.folder, config, options))
    saved = {
        name.removeprefix("base_model.model.").replace(".base_layer.", "."): tensor
        for name, tensor in adapter.tensors.items()
        if not re.search(r"\.(original_module|modules_to_save)\.", name)
    }
    # The adapter's model may have a head where the base has none, or the other way round.
    tensors, body = dict(base.tensors), "transformer."
    if any(name.startswith(body) for name in saved) != base.has(body):
        inner = {k.removeprefix(body): v for k, v in tensors.items() if k.startswith(body)}
        tensors = inner or {body + name: tensor for name, tensor in tensors.items()}
    layers: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in saved.items():
        if match := _LORA.fullmatch(name):
            layers.setdefault(match[1], {})[match[2]] = tensor
        else:
            tensors[name] = tensor
    for layer, parts in layers.items():
        weight, is_table = tensors.get(f"{layer}.weight"), f"{layer}.lora_embedding_A" in saved
        tensors[f"{layer}.weight"] = _merged(layer, weight, parts, config, is_table)
    # peft saves heads by other models' names, so XLNet's is easily left out.
    needed = [_HEADS.get(str(config.get("task_type")), "")]
    if "logits_proj.weight" in tensors and base.config.get("summary_use_proj", True):
        needed.append("sequence_summary")
    if not all(any(re.match(head, name) for name in tensors) for head in needed):
        raise InputError(
            f"neither {adapter.path} nor its base holds all of the head that it was trained with; "
            "train it with modules_to_save=['sequence_summary', 'logits_proj'], or the head's own name"
        )
    return replace(adapter, tensors=tensors, extras={}, base=base.folder)


def _base_weights(folder: Path, config: dict[str, Any], options: LoadOptions) -> Path:
    """A path that the config records is from where the training ran, so it may now be nearby."""
    given = options.overrides.get("base_model")
    name = given or str(config.get("base_model_name_or_path") or "")
    places = [Path(name).expanduser(), folder.parent / name, folder.parent / Path(name).name]
    inside = [] if given else [folder / weights for weights in locate.HUGGING_FACE_WEIGHTS]
    cause = "it doesn't exist"
    try:
        found = next(filter(Path.exists, inside + places[: 1 if given else 3] * bool(name)), None)
        if found is None and locate.is_hub_id(name):
            found = locate.fetch(name, None if given else config.get("revision"), options.notes)
        weights = found and locate.locate_weights(found)
        if weights and weights.name not in locate.ADAPTER_WEIGHTS:
            return weights
    except InputError as error:
        cause = str(error).partition(";")[0]
    raise InputError(
        f"{folder} is a LoRA adapter, and its base model {name!r:.200} is missing ({cause}); "
        "give --set base_model=PATH"
    )


def _merged(
    layer: str,
    weight: StoredTensor | None,
    parts: dict[str, StoredTensor],
    config: dict[str, Any],
    is_table: bool,
) -> StoredTensor:
    try:
        (rank, inputs), (outputs, inner) = parts["A"].shape, parts["B"].shape
        patterns = (config.get("alpha_pattern") or {}).items()
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", layer))
        alpha = next(alphas, config["lora_alpha"])
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        magnitude = parts.get("magnitude_vector")
        shape = (inputs, outputs) if is_table else (outputs, inputs)
        fits = weight and (weight.shape, inner) == (shape, rank)
        if weight is None or not fits or (magnitude and magnitude.shape != (outputs,)):
            raise ValueError(layer)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, re.error) as error:
        raise InputError(
            f"the adapter's {layer!r} doesn't fit its base model; give --set base_model=PATH the "
            "one that it was trained on"
        ) from error

    def read() -> Tensor:
        matrix = weight.read().T if is_table else weight.read()
        total = matrix.float() + scale * parts["B"].read().float() @ parts["A"].read().float()
        if magnitude:  # DoRA learns each row's length apart from its direction
            total *= magnitude.read().float()[:, None] / total.norm(dim=1, keepdim=True)
        return (total.T if is_table else total) if matrix.is_floating_point() else matrix

    return StoredTensor(shape, layer, read)
