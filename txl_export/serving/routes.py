"""The routes that take one JSON object and give one back. Each is a method of its name.

/v1/embeddings follows OpenAI's API, /predict and /rerank follow Hugging Face's
text-embeddings-inference, and the tokenizer's routes follow vLLM's, which lm-eval uses.
"""

from __future__ import annotations

import asyncio
import base64
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from typing import TYPE_CHECKING, Any

from aiohttp import web

from txl_export import limits
from txl_export.errors import InputError
from txl_export.serving.sessions import Refusal, Session, check_tokens
from txl_export.streams import Stream
from txl_export.streams.inputs import Encoded
from txl_export.tasks import Predictor, Result
from txl_export.tasks.documents import PreparedDocument
from txl_export.tasks.task import sigmoid

if TYPE_CHECKING:
    from txl_export.serving.app import Server


class Routes:
    def __init__(self, server: Server) -> None:
        self._server, self._model, self._raw = server, server.model, server.raw
        self._waiting: deque[tuple[PreparedDocument, Future[Result]]] = deque()

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self._model)

    async def tokenize(self, prompt: str, add_special_tokens: bool = False) -> Any:
        (found,) = await asyncio.to_thread(self._encode, prompt)
        ids = found.inputs.tolist()
        return {"tokens": ids, "count": len(ids), "unknown_words": found.unknown}

    async def detokenize(self, tokens: list[int]) -> Any:
        (found,) = await asyncio.to_thread(self._encode, tokens)
        text = await asyncio.to_thread(self._model.tokenizer.decode, found.inputs, raw=self._raw)
        return {"prompt": text}

    async def rescore(
        self,
        candidates: list[Any],
        context: str | list[int] | None = None,
        scores: list[float] | None = None,
        lm_weight: float = 1.0,
        length_bonus: float = 0.0,
        session: str | None = None,
    ) -> Any:
        await asyncio.to_thread(self._encode, context or [], *candidates)
        rest: Any = {"context": context, "lm_weight": lm_weight, "length_bonus": length_bonus}
        return await self._after(session, lambda s: s.rescore(candidates, scores, **rest).to_dict())

    async def suggest(
        self, prompt: str = "", k: int = 5, complete: bool = False, session: str | None = None
    ) -> Any:
        await asyncio.to_thread(self._encode, prompt)
        return await self._after(session, lambda s: s.report_suggestions(prompt, k, complete))

    async def embeddings(
        self, input: str | list[Any], encoding_format: str = "float", dimensions: int | None = None
    ) -> Any:
        limits.check_choice("encoding_format", encoding_format, ("float", "base64"))
        if self.predictor.task.kind != "embed":
            raise InputError("this model gives labels or scores, not embeddings; use /predict")
        several = isinstance(input, list) and not any(type(each) is int for each in input)
        results, counts = await self._run(list(input) if several else [input])
        if dimensions not in (None, width := len(results[0].outputs)):
            raise InputError(f"this model's embeddings have {width} dimensions; leave that key out")
        data, as_floats = [], encoding_format == "float"
        for index, values in enumerate(result.outputs.astype("<f4") for result in results):
            vector = values.tolist() if as_floats else base64.b64encode(values.tobytes()).decode()
            data.append({"object": "embedding", "index": index, "embedding": vector})
        usage = counts | {"total_tokens": counts["prompt_tokens"]}
        return {"object": "list", "data": data, "model": self._server.name, "usage": usage}

    async def predict(
        self,
        inputs: str | list[Any],
        raw_scores: bool = False,
        truncate: bool = True,
        truncation_direction: str | None = None,
    ) -> Any:
        if self.predictor.task.kind in ("embed", "other", "choose"):
            raise Refusal(424, "wrong_model", "this model gives no labels; use /v1/embeddings")
        several = isinstance(inputs, list) and not any(isinstance(each, str) for each in inputs)
        given = [_text_or_pair(each) for each in (inputs if several else [inputs])]
        results, counts = await self._run(given, truncate, truncation_direction)
        found = [self._classes(result, raw_scores) for result in results]
        return _with_counts(found if several else found[0], counts)

    async def rerank(
        self,
        query: str,
        texts: list[str],
        raw_scores: bool = False,
        return_text: bool = False,
        truncate: bool = True,
        truncation_direction: str | None = None,
    ) -> Any:
        kind, width = self.predictor.task.kind, self._model.bundle.contract.hidden_width
        if kind not in ("classify_many", "regress") or width != 1:
            raise Refusal(424, "wrong_model", "only a model with one output can rank; use /predict")
        pairs = [_text_or_pair([query, text]) for text in texts]
        results, counts = await self._run(pairs, truncate, truncation_direction)
        ranks = [
            {"index": index, "score": self._classes(result, raw_scores)[0]["score"]}
            | ({"text": texts[index]} if return_text else {})
            for index, result in enumerate(results)
        ]
        return _with_counts(sorted(ranks, key=lambda rank: -rank["score"]), counts)

    def _classes(self, result: Result, raw_scores: bool) -> Any:
        """Lists each class's score, the best first. Tags and answers come as `run` gives them."""
        task, scores = self.predictor.task, result.outputs
        if task.kind in ("tag", "answer"):
            return result.labels
        if not raw_scores and "probabilities" in result.labels:
            scores = result.labels["probabilities"].values()
        elif not raw_scores and len(scores) == 1:
            scores = sigmoid(scores)
        names = task.labels or [f"LABEL_{i}" for i in range(len(scores))]
        classes = sorted(zip(map(float, scores), names, strict=True), reverse=True)
        return [{"score": score, "label": name} for score, name in classes]

    async def _run(
        self, sources: list[Any], truncate: bool = True, side: str | None = None
    ) -> tuple[list[Result], dict[str, int]]:
        """Runs documents in batches that they share with other clients' documents."""
        server, predictor = self._server, self.predictor
        if not sources:
            raise Refusal(400, "empty", "there is nothing to read; give some text")
        with server.room_for(len(sources)):
            prepared = (predictor.prepare(each, f"input {i}") for i, each in enumerate(sources))
            documents = await asyncio.to_thread(list, prepared)
            check_tokens(tokens := sum(each.tokens for each in documents), server.caps.max_tokens)
            cut, own_side = sum(d.truncated for d in documents), predictor.task.truncation_side
            if cut and not (truncate and (side or own_side).lower() == own_side):
                problem = f"a text is over this model's {predictor.max_length:,} tokens"
                raise InputError(f"{problem}; shorten it, or let it be cut on the {own_side}")
            waiting = [(document, Future[Result]()) for document in documents]
            self._waiting += waiting
            for _ in range(0, len(waiting), server.caps.max_batch):
                server.worker.submit(self._run_a_batch)
            results = await asyncio.gather(*(asyncio.wrap_future(each) for _, each in waiting))
        if error := next((result.error for result in results if result.error), None):
            raise InputError(error)
        unknown = sum(result.unknown for result in results)
        return results, {"prompt_tokens": tokens, "truncated": cut, "unknown_words": unknown}

    def _run_a_batch(self) -> None:
        batch, most = dict[Future[Result], PreparedDocument](), self._server.caps.max_batch
        while self._waiting and len(batch) < most:
            document, future = self._waiting.popleft()
            if future.set_running_or_notify_cancel():  # unless its client has left
                batch[future] = document
        try:
            for result in self.predictor.run_prepared([*batch.values()], batch=most):
                batch.pop(future := next(iter(batch)))
                future.set_result(result)
        except Exception as error:
            for future in batch:
                future.set_exception(error)

    def _encode(self, *pieces: Any) -> list[Encoded]:
        """Encodes a request's texts, or refuses them as soon as they pass the limit."""
        found, count, most = [], 0, self._server.caps.max_tokens
        for piece in pieces:
            found.append(self._model.encode(piece, self._raw, most=most))
            check_tokens(count := count + max(len(found[-1].inputs), 1), most)
        return found

    async def _after(self, key: str | None, work: Callable[[Stream], Any]) -> Any:
        """Runs work that changes no stream: on a session's, or on a fresh one."""
        self._model.check_language_model()
        session = Session() if key is None else self._server.sessions.find(key)
        session.used_at, cursor = time.monotonic(), session.cursor
        start = lambda: work(Stream(cursor or self._model.cursor(self._raw)))  # noqa: E731
        return await asyncio.wrap_future(self._server.worker.submit(start))


def _text_or_pair(given: Any) -> str | tuple[str, ...]:
    texts = given if isinstance(given, list) else [given]
    if len(texts) not in (1, 2) or not all(isinstance(text, str) for text in texts):
        raise InputError('an input is a text or a pair; give a batch as [["a"], ["b"], ["c"]]')
    return texts[0] if len(texts) == 1 else tuple(texts)


def _with_counts(body: Any, counts: dict[str, int]) -> web.Response:
    """These replies are bare lists, so the counts go in headers such as X-Unknown-Words."""
    headers = {f"X-{key.title().replace('_', '-')}": str(count) for key, count in counts.items()}
    return web.json_response(body, headers=headers)
