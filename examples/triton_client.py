"""A client for the Python form of `txl-export package`. It needs only tritonclient[grpc].

python examples/triton_client.py 127.0.0.1:8001 "Prince Andrew looked at"
"""

import argparse
import json
import queue
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tritonclient.grpc import InferenceServerClient, InferenceServerException, InferInput
from tritonclient.utils import np_to_triton_dtype


class Reply(NamedTuple):
    nll: NDArray[np.float32]  # of each token that was read, but for the stream's very first
    ids: list[int]
    text: str
    unknown_words: int


class RemoteStream:
    """One stream on the server. Send its requests one at a time; streams may share a client."""

    def __init__(
        self, client: InferenceServerClient, model: str = "txl", timeout: float = 60
    ) -> None:
        self._client, self._model, self._timeout = client, model, timeout
        self.id = str(uuid.uuid4())
        self._started = False

    def send(
        self, text: str | bytes = "", ids: ArrayLike = (), *, end: bool = False, **options: Any
    ) -> Reply:
        """The server reads the text or the ids, and then generates `max_tokens`."""
        result = self._client.infer(
            self._model,
            request_inputs(text, ids, options),
            sequence_id=self.id,
            sequence_start=not self._started,
            sequence_end=end,
            headers={"x-stream-id": self.id},  # for a proxy to route by
            client_timeout=self._timeout,
        )
        self._started = True
        return _reply(result)

    def send_streamed(
        self, text: str | bytes = "", ids: ArrayLike = (), *, end: bool = False, **options: Any
    ) -> Iterator[Reply]:
        """For `package --streaming`: a reply for each token. A client carries one such call at a time."""
        arrivals: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._client.start_stream(
            lambda result, error: arrivals.put(error or result), headers={"x-stream-id": self.id}
        )
        final = False
        try:
            self._client.async_stream_infer(
                self._model,
                request_inputs(text, ids, options),
                sequence_id=self.id,
                sequence_start=not self._started,
                sequence_end=end,
            )
            while not final:
                result = arrivals.get(timeout=self._timeout)
                if final := isinstance(result, InferenceServerException):
                    raise result
                self._started = True
                final = result.get_response().parameters["triton_final_response"].bool_param
                yield _reply(result)
        finally:
            self._client.stop_stream(cancel_requests=not final)

    def close(self) -> Reply:
        return self.send(end=True)


def request_inputs(text: str | bytes, ids: ArrayLike, options: dict[str, Any]) -> list[InferInput]:
    return [
        _tensor("text", text, object),
        _tensor("ids", ids, np.int64),
        _tensor("options", json.dumps(options), object),
    ]


def _reply(result: Any) -> Reply:
    return Reply(
        result.as_numpy("nll")[0],
        result.as_numpy("generated_ids")[0].tolist(),
        result.as_numpy("generated_text").item().decode(),
        result.as_numpy("unknown_words").item(),
    )


def _tensor(name: str, value: Any, dtype: type) -> InferInput:
    array: np.ndarray = np.array(value, dtype).reshape(1, -1)
    tensor = InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return tensor.set_data_from_numpy(array)


def main() -> None:
    parser = argparse.ArgumentParser(description="Score a prompt on a server, then continue it.")
    parser.add_argument("address", help="the server's gRPC host and port")
    parser.add_argument("prompt")
    parser.add_argument("--model", default="txl")
    arguments = parser.parse_args()
    try:
        with InferenceServerClient(arguments.address) as client:
            stream = RemoteStream(client, arguments.model)
            losses = stream.send(text=arguments.prompt).nll
            print(f"loss: {losses.sum():.3f} nats over {len(losses)} tokens")
            # The server remembers the prompt, so this request carries no text.
            print(stream.send(max_tokens=100, temperature=0.7, seed=0, end=True).text)
    except InferenceServerException as error:
        parser.exit(2, f"Error: {error}\n")


if __name__ == "__main__":
    main()
