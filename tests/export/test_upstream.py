"""Exports give the losses that each upstream implementation computed."""

import numpy as np
import pytest

from tests.upstream import NAMES, expected, lengths_of, needs_upstream
from txl_export import export_bundle, load

pytestmark = needs_upstream


@pytest.mark.parametrize("memory", ["kv", "hidden"])
@pytest.mark.parametrize("name", NAMES)
def test_every_run_matches_on_every_backend(name, memory, tmp_path):
    path, record = expected(name)
    for index, run in enumerate(record["runs"]):
        bundle = export_bundle(path, tmp_path / str(index), memory=memory, **lengths_of(run)).bundle
        for backend in ("eager", "onnxruntime", "onnxruntime-whole"):
            scores = load(bundle, backend).score_documents(record["tokens"])
            losses = [score.per_token for score in scores]
            np.testing.assert_allclose(losses, run["nll"], rtol=0, atol=1e-4, err_msg=backend)
