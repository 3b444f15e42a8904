"""The presets, build profiles, demo checkpoint and plugin source that ship with the package."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel holds them under data/; a checkout has them at its top level.
_ROOT = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent

PRESETS = _ROOT / "models" / "presets.json"
DEMO_CHECKPOINT = _ROOT / "models" / "demo"
PROFILES = _ROOT / "engines"
PLUGIN_SOURCE = _PACKAGE / "tensorrt" / "cpp"
