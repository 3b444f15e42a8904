"""Models that are mistaken for one that we read, refused by name."""

from collections.abc import Iterable, Mapping

from txl_export.errors import InputError

_MODEL_TYPES = ("transfo-xl", "xlnet")
_XLNET_TENSORS = ("mask_emb", "seg_embed", "r_s_bias")


def refuse_other_model_type(config: Mapping[str, object], source: object) -> None:
    model_type = config.get("model_type", _MODEL_TYPES[0])
    if model_type not in _MODEL_TYPES:
        raise InputError(
            f"{source} has model_type {model_type!r:.40}, not 'transfo-xl' or 'xlnet'; "
            "give one of those or, for a fork, its --map"
        )


def refuse_xlnet_tensors(names: Iterable[str], source: object) -> None:
    if any(name.endswith(_XLNET_TENSORS) for name in names):
        raise InputError(
            f"{source} is XLNet, but not as transformers saves it; convert it with transformers"
        )
