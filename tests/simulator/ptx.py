"""Parses the PTX of one kernel."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from tests.simulator.instructions import handler_of

_STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^\s,]+")


@dataclass(frozen=True, slots=True)
class Instruction:
    text: str
    opcode: str
    guard: str | None  # a predicate register
    negated: bool
    operands: tuple  # each a name or a number, a list of those, or an address as (base, offset)
    run: Callable | None  # None for a branch or a return
    together: str | None  # "block" or "warp", if all threads of one have to execute it at once


@dataclass(frozen=True)
class Entry:
    name: str
    version: tuple[int, int]
    target: str
    threads: int
    parameters: dict[str, int]  # each one's size in bytes
    register_bits: dict[str, int]  # by the name's prefix; a predicate has 1
    code: list[Instruction]
    labels: dict[str, int]


@functools.cache
def parse(ptx):
    header, threads, body = re.split(r"\.reqntid (\d+)[^{]*", ptx)
    # Braces on lines of their own only open scopes, and labels end no statement.
    body = re.sub(r"(?m)^\s*[{}]\s*$", "", body)
    statements = (text.strip() for text in re.sub(r"(?m)^(\$\w+:)", r"\1;", body).split(";"))
    code, labels, register_bits = [], {}, {}
    for text in filter(None, statements):
        if text.endswith(":"):
            labels[text[:-1]] = len(code)
        elif declared := re.fullmatch(r"\.reg \.\D+(\d*)\s+(%\w+)<\d+>", text):
            register_bits[declared[2]] = int(declared[1] or 1)
        elif not text.startswith(".pragma"):
            code.append(_instruction(text))
    sizes = re.findall(r"\.param \.[usb](\d+) [^,\n]*?(\w+),?\n", header)
    return Entry(
        name=re.search(r"\.entry (\w+)", header)[1],
        version=tuple(map(int, re.search(r"\.version (\d+)\.(\d+)", header).groups())),
        target=re.search(r"\.target sm_(\w+)", header)[1],
        threads=int(threads),
        parameters={name: int(bits) // 8 for bits, name in sizes},
        register_bits=register_bits,
        code=code,
        labels=labels,
    )


def _instruction(text):
    negated, guard, opcode, rest = _STATEMENT.fullmatch(text).groups()
    opcode = opcode.replace("::cta", "").replace("bra.uni", "bra")
    run, together = (None, None) if opcode in ("bra", "ret") else handler_of(opcode)
    operands = tuple(map(_operand, _OPERAND.findall(rest)))
    return Instruction(text, opcode, guard, bool(negated), operands, run, together)


def _operand(text):
    if text[0] == "{":
        return re.findall(r"[^\s,{}]+", text)
    if text[0] == "[":
        base, _, offset = text[1:-1].replace(" ", "").partition("+")
        return base, int(offset or "0", 0)
    return text
