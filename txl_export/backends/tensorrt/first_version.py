"""The plugin's fields in engines from txl-export 1, whose kernels take row b from slot b."""

import base64
import json
import zlib
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from txl_export.kernels.cuda.binary import Kernel, Program
from txl_export.kernels.cuda.schedule import Schedule
from txl_export.kernels.geometry import INPUTS as _ALL_INPUTS
from txl_export.kernels.geometry import Geometry

VERSION = "1"
INPUTS = tuple(name for name in _ALL_INPUTS if name != "slots")


def program_of(given: Mapping[str, Any]) -> Program:
    """Those engines don't state their tiles, so a test holds `Schedule.of` to what they were."""
    geometry = Geometry(**{field.name: int(given[field.name][0]) for field in fields(Geometry)})
    kernels = {}
    for variant, record in json.loads(zlib.decompress(given["kernels"].tobytes())).items():
        record["cubin"] = base64.b64decode(record["cubin"])
        record["parameters"] = tuple(map(tuple, record["parameters"]))
        kernels[variant] = Kernel(**record)
    return Program(geometry.element_type, geometry.slot_bytes, Schedule.of(geometry), kernels)
