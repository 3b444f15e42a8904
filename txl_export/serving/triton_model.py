"""The model that Triton Inference Server's Python backend loads. Only the server can import it."""

import json
import threading
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as server

from txl_export.errors import TxlError, UnavailableError
from txl_export.serving.protocol import Reply, Request
from txl_export.serving.service import StreamService
from txl_export.streams import load


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        parameters = json.loads(arguments["model_config"])["parameters"]
        settings = {name: value["string_value"] for name, value in parameters.items()}
        folder = Path(arguments["model_repository"]) / arguments["model_version"]
        engine = folder / "engine" if settings["backend"] == "tensorrt" else None
        model = load(
            folder / "bundle",
            settings["backend"],
            threads=int(settings["threads"]) or None,
            engine=engine,
        )
        # A damaged file should stop the load, not fail a request later.
        model.bundle.verify()
        idle_seconds = float(settings["idle_seconds"])
        self._service = StreamService(model, int(settings["max_streams"]), idle_seconds)
        self._closing = threading.Event()
        threading.Thread(target=self._sweep, args=(idle_seconds / 2,), daemon=True).start()

    def execute(self, requests: list[Any]) -> list[Any]:
        return [_respond(reply) for reply in self._service.handle(list(map(_parse, requests)))]

    def finalize(self) -> None:
        self._closing.set()

    def _sweep(self, seconds: float) -> None:
        """The server forgets an idle sequence without telling the model."""
        while not self._closing.wait(seconds):
            self._service.free_idle()


def _parse(request: Any) -> Request:
    given = {tensor.name(): tensor.as_numpy()[0] for tensor in request.inputs()}
    return Request(
        request.correlation_id(),
        start=bool(request.flags() & server.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START),
        end=bool(request.flags() & server.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END),
        text=given["text"].item(),
        ids=given["ids"],
        options=given["options"].item(),
    )


def _respond(reply: Reply | TxlError) -> Any:
    if isinstance(reply, TxlError):
        code = (
            server.TritonError.UNAVAILABLE
            if isinstance(reply, UnavailableError)
            else server.TritonError.INVALID_ARG
        )
        return server.InferenceResponse(error=server.TritonError(str(reply), code))
    return server.InferenceResponse(
        [
            server.Tensor("nll", reply.nll[None]),
            server.Tensor("generated_ids", np.array([reply.ids], np.int64)),
            server.Tensor("generated_text", np.array([[reply.text.encode()]], object)),
        ]
    )
