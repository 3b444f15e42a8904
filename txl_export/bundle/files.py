"""The names in a bundle folder."""

MANIFEST = "manifest.json"
MODEL = "model.onnx"
BODY = "body.onnx"
WEIGHTS = "weights.bin"
FUSED = "fused.bin"
VOCABULARY = "vocab.json"
RECORDING = "reference.safetensors"
OLD_RECORDING = "reference.npz"  # before format 3


def cluster(index: int) -> str:
    return f"cluster_{index}.onnx"


def layer_scope(index: int) -> str:
    """The prefix of a layer's nodes and weights inside the graphs."""
    return f"layer_{index}/"
