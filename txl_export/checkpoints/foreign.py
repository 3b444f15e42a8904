"""Models that are mistaken for Transformer-XL, refused by name."""

from collections.abc import Iterable, Mapping

from txl_export.errors import InputError

_XLNET_TENSORS = ("mask_emb", "seg_embed", "r_s_bias")


def refuse_other_model_type(config: Mapping[str, object], source: object) -> None:
    model_type = config.get("model_type", "transfo-xl")
    if model_type == "xlnet":
        raise _xlnet(source)
    if model_type != "transfo-xl":
        raise InputError(
            f"{source} has model_type {model_type!r:.40}, not 'transfo-xl'; "
            "give a Transformer-XL checkpoint"
        )


def refuse_xlnet_tensors(names: Iterable[str], source: object) -> None:
    if any(name.endswith(_XLNET_TENSORS) for name in names):
        raise _xlnet(source)


def _xlnet(source: object) -> InputError:
    return InputError(
        f"{source} is XLNet, whose two-stream attention is not supported; "
        "give a Transformer-XL checkpoint"
    )
