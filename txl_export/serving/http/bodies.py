"""What requests hold, and the jobs that a completion becomes."""

from __future__ import annotations

import functools
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from txl_export.errors import InputError
from txl_export.serving.http.settings import MAX_CHOICES, MAX_LOGPROBS, Refusal
from txl_export.serving.protocol import check_stops, controls_of
from txl_export.storage.jsonfile import parse_json
from txl_export.streams import Sampler
from txl_export.streams.cursor import NO_PROMPT, Cursor
from txl_export.streams.generation import Generation
from txl_export.streams.job import Job
from txl_export.streams.runner import NOTHING_HELD, Runner
from txl_export.streams.writer import stop_strings

_Tokens = Annotated[list[int | str], Field(max_length=4096, fail_fast=True)]
Parsed = TypeVar("Parsed", bound="Body")


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    model: str = ""  # a server has one, so any name will do


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = False  # there are none to add


class DetokenizeBody(Body):
    tokens: Annotated[list[int], Field(fail_fast=True)]


class StreamOptions(BaseModel):
    include_usage: bool = False


class CompletionBody(Body):
    """The sampler and the controls check their own ranges."""

    prompt: Any = ""
    max_tokens: int = Field(16, ge=0)
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Any = None
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[str, float] = Field({}, max_length=4096)
    best_of: int = 1
    suffix: str = Field("", max_length=0)
    user: str = ""
    # Beyond OpenAI's.
    session: str | None = None
    top_k: int = 0
    repetition_penalty: float = 1.0
    banned: _Tokens = Field([])
    stop_tokens: _Tokens = Field([])

    @functools.cached_property
    def prompts(self) -> list[Any]:
        given = self.prompt
        several = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = given if several else [given]
        if len(prompts) * self.n > MAX_CHOICES:
            raise InputError(f"prompts times n is over the limit of {MAX_CHOICES}; send fewer")
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise InputError("the prompt is neither text nor ids; give one, or a list of them")
        if self.session is not None and len(prompts) * self.n > 1:
            raise InputError("a session is one stream; give it one prompt, with n at 1")
        if self.best_of not in (1, self.n):
            raise InputError("best_of isn't offered; use n with logprobs, and pick the best")
        return prompts

    def jobs(self, runner: Runner, raw: bool | None, start: Cursor | None, most: int) -> list[Job]:
        """Choice j of each prompt has the seed plus j. A prompt's last word is whole."""
        stops, jobs, spent = check_stops(stop_strings(self.stop)), [], 0
        controls = controls_of(self, self.logprobs)
        opener = start.fork if start else functools.partial(Cursor.fresh, runner, raw)
        held = start.held if start else NOTHING_HELD
        for given in self.prompts:
            prompt = runner.encode(given or [], raw, held, most=most - spent)
            spent += self.n * (len(prompt.inputs) + self.max_tokens)
            if spent > most:
                raise Refusal(
                    400,
                    "context_length_exceeded",
                    f"this request would read and generate over the limit of {most:,} tokens; "
                    "send less at a time, in a session",
                )
            before = [*(start.recent if start else ()), *prompt.inputs[-1:].tolist()]
            if not before:
                raise InputError(NO_PROMPT)
            for j in range(self.n):
                seed = None if self.seed is None else (self.seed + j) % 2**64
                sampler = Sampler(self.temperature, self.top_k, self.top_p, seed)
                generation = Generation(
                    runner, before[-1], self.max_tokens, sampler, stops, controls
                )
                job = Job(opener, prompt, generation, keep=self.session is not None)
                if self.echo and self.logprobs is not None:
                    job.scoring, job.top_k = "top" if self.logprobs else "losses", self.logprobs
                jobs.append(job)
        return jobs


def parse(kind: type[Parsed], data: bytes) -> Parsed:
    """As in OpenAI's API, null means the default."""
    values = parse_json(data or b"{}", "the request", "send one JSON object")
    try:
        return kind.model_validate({key: v for key, v in values.items() if v is not None})
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        name = first["loc"][0] if first["loc"] else "a key"
        raise InputError(f"{name!r:.60} can't be used: {first['msg']}") from None
