"""The model that Triton Inference Server's Python backend loads. Only the server can import it.

`execute` only hands its requests to the scheduler, which answers each one when it is ready.
"""

import json
import logging
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as server

from txl_export.errors import InputError, UnavailableError
from txl_export.serving.triton_service import Reply, Request, StreamService
from txl_export.streams import load

_SECONDS_BETWEEN_CHECKS = 0.25  # asking whether a client has left is a call to another process


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        settings = {name: value["string_value"] for name, value in config["parameters"].items()}
        folder = Path(arguments["model_repository"]) / arguments["model_version"]
        engine = folder / "engine" if settings["backend"] == "tensorrt" else None
        backend, threads = settings["backend"] or None, int(settings["threads"]) or None
        model = load(folder / "bundle", backend, threads=threads, engine=engine)
        # A damaged file should stop the load, not fail a request later.
        model.bundle.verify()
        idle_seconds, max_streams = float(settings["idle_seconds"]), int(settings["max_streams"])
        self._streamed = server.using_decoupled_model_transaction_policy(config)
        self._service = StreamService(model, max_streams, idle_seconds, config["max_batch_size"])
        self._closing, self._threads = threading.Event(), ExitStack()
        self._threads.enter_context(self._service.scheduler.in_background())
        threading.Thread(target=self._sweep, args=(idle_seconds / 2,), daemon=True).start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            client = _Client(request.get_response_sender())
            # The arrays are views of memory that the server takes back when `execute` returns.
            given = {tensor.name(): tensor.as_numpy()[0].copy() for tensor in request.inputs()}
            parsed = Request(
                request.correlation_id(),
                client.send,
                bool(request.flags() & server.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START),
                bool(request.flags() & server.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END),
                given["text"].item(),
                given["ids"],
                given["options"].item(),
                client.has_left,
                self._streamed,
            )
            self._service.submit(parsed)

    def finalize(self) -> None:
        self._closing.set()
        self._threads.close()

    def _sweep(self, seconds: float) -> None:
        """The server forgets an idle sequence without telling the model."""
        while not self._closing.wait(seconds):
            self._service.free_idle()


class _Client:
    def __init__(self, sender: Any) -> None:
        self._sender, self._checked_at = sender, time.monotonic()

    def has_left(self) -> bool:
        if time.monotonic() - self._checked_at < _SECONDS_BETWEEN_CHECKS:
            return False
        self._checked_at = time.monotonic()
        return self._sender.is_cancelled()

    def send(self, reply: Reply | Exception) -> None:
        final = isinstance(reply, Exception) or reply.final
        flags = server.TRITONSERVER_RESPONSE_COMPLETE_FINAL if final else 0
        try:
            self._sender.send(_response(reply), flags=flags)
        except server.TritonModelException:  # the other requests must go on
            logging.getLogger(__name__).exception("a reply could not be sent")


def _response(reply: Reply | Exception) -> Any:
    if isinstance(reply, Exception):
        code = server.TritonError.INTERNAL
        if isinstance(reply, UnavailableError) or getattr(reply, "status", 0) == 429:
            code = server.TritonError.UNAVAILABLE
        elif isinstance(reply, InputError):
            code = server.TritonError.INVALID_ARG
        return server.InferenceResponse(error=server.TritonError(str(reply) or repr(reply), code))
    return server.InferenceResponse(
        [
            server.Tensor("nll", reply.nll[None]),
            server.Tensor("generated_ids", np.array([reply.ids], np.int64)),
            server.Tensor("generated_text", np.array([[reply.text.encode()]], object)),
            server.Tensor("unknown_words", np.array([[reply.unknown]], np.int64)),
        ]
    )
