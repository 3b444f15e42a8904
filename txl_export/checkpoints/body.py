"""The layers, under any family's or fork's names, with what folds exactly folded."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from txl_export.checkpoints.claims import Claims, Plan, Reader, joined
from txl_export.checkpoints.name_map import GATES
from txl_export.checkpoints.settings import Settings
from txl_export.errors import InputError
from txl_export.model import ModelConfig
from txl_export.model.reference.attention import inverse_frequencies

# Each part's name, with a star for the layer's number, or its name in each layer.
PartNames = Mapping[str, str | Sequence[str]]

_NORMS = {"norm": "attention_norm", "feed_forward.norm": "feed_forward_norm"}


def name_in(parts: PartNames, part: str, layer: int) -> str:
    name = parts[part]
    return name.replace("*", str(layer)) if isinstance(name, str) else name[: layer + 1][-1]


class BodyReader:
    """Claims the layers' tensors by the family's names, or by the map's where it has any."""

    def __init__(self, claims: Claims, parts: PartNames) -> None:
        self._claims, mapped = claims, claims.name_map.parts
        self._parts = {**parts, **mapped}
        for part in mapped.keys() & {"u", "v"}:
            self._parts[f"layer_{part}"] = mapped[part]
        # The parts that make queries, keys and values, and how many of those each one makes.
        self._sources = {"qkv": 3}
        if "key_value" in mapped:
            self._sources = {"query": 1, "key_value": 2}
        elif "qkv" not in self._parts or mapped.keys() & {"query", "key", "value"}:
            self._sources = {"query": 1, "key": 1, "value": 1}
        for group in (self._sources, GATES if mapped.keys() & GATES else ()):
            if absent := [part for part in group if part not in self._parts]:
                raise InputError(f"the map names only some of {', '.join(group)}; add {absent[0]}")

    def sizes(self, settings: Settings) -> Settings:
        """What the tensors show."""
        claims = self._claims
        d_inner, d_model = claims.shape_of(self._weight("expand", 0), rank=2)
        d_attention = claims.shape_of(self._weight("position", 0), rank=2)[0]
        names = self._parts["expand"]
        n_layers = claims.count(names.partition("*")[0]) if isinstance(names, str) else len(names)
        shared, own = self._bias_names("u", 1)
        shape = claims.shape_of(*shared, *own)
        n_heads = settings.get("n_heads") if shape[-1] == d_attention else None
        if not isinstance(n_heads, int) or n_heads < 1:
            if len(shape) == 1:
                raise InputError("u is flat, so no tensor shows the heads; give --set n_heads=N")
            n_heads = max(1, d_attention // shape[-1])
        stacked = len(shape) > 2 and math.prod(shape) == n_layers * d_attention
        return {
            "n_layers": n_layers,
            "d_model": d_model,
            "d_inner": d_inner,
            "n_heads": n_heads,
            "d_head": d_attention // n_heads,
            "untied_biases": stacked or not any(name in claims for name in shared),
            "attention_bias": claims.bias_of(name_in(self._parts, "output", 0)) in claims,
            "gated": GATES[0] in self._parts,
            "final_norm": "final_norm" in self._parts,
        }

    def claim(self, config: ModelConfig) -> tuple[ModelConfig, Plan]:
        """The config may grow, since folded biases need somewhere to go."""
        plan, query_biases = self._claim_frequencies(config), []
        for layer in range(config.n_layers):
            found, query_bias = self._claim_attention(config, layer)
            found |= self._claim_rest_of_layer(config, layer)
            plan |= {f"layers.{layer}.{name}": read for name, read in found.items()}
            query_biases.append(query_bias)
        shifts = [read for read in query_biases if read]
        if config.token_types and "s" in self._parts:
            plan["type_bias"] = self._claim_query_bias(config, "s")
        for ours, part in (("content_bias", "u"), ("position_bias", "v")):
            plan[ours] = self._claim_query_bias(config, part)
            if shifts:  # (q + b) + u is q + (u + b)
                plan[ours] = _total(plan[ours], joined(shifts, -1, config.n_heads, config.d_head))
        if shifts and config.token_types:
            raise InputError("a query's bias can't be folded with token_types; save it without")
        return dataclasses.replace(
            config,
            untied_biases=config.untied_biases or bool(shifts),
            attention_bias="layers.0.attention.output.bias" in plan,
        ), plan

    def _claim_attention(self, config: ModelConfig, layer: int) -> tuple[Plan, Reader | None]:
        """The plan, and the query's bias."""
        d_model, width = config.d_model, config.d_attention
        matrices, biases = [], list[Reader | None]()
        for part, count in self._sources.items():
            matrices.append(self._matrix(part, layer, count * width, d_model))
            bias = self._bias(part, layer, count * width)
            biases += [bias and partial(_chunk, bias, count, i) for i in range(count)]
        # The biases of the keys and of W_R add the same to all of a query's scores.
        query_bias, _, value_bias = biases
        self._bias("position", layer, width)
        position = self._matrix("position", layer, width, d_model)
        output = self._matrix("output", layer, d_model, width)
        plan = {
            "attention.qkv": matrices[0] if len(matrices) == 1 else joined(matrices, -1, d_model),
            "attention.position.weight": (
                partial(_in_halves, position) if self._claims.name_map.interleaved else position
            ),
            "attention.output.weight": output,
        }
        # Attention's weights add up to one, so the value's bias comes through it unchanged.
        terms: list[Reader] = [lambda: output() @ value_bias()] if value_bias else []
        if config.attention_bias and (bias := self._bias("output", layer, d_model, not terms)):
            terms.append(bias)
        if terms:
            plan["attention.output.bias"] = _total(*terms)
        return plan, query_bias

    def _claim_rest_of_layer(self, config: ModelConfig, layer: int) -> Plan:
        claims, d_model, d_inner, plan = self._claims, config.d_model, config.d_inner, Plan()
        for ours, part in _NORMS.items():
            theirs = name_in(self._parts, part, layer)
            plan[f"{ours}.weight"] = claims.claim(claims.weight_of(theirs), shape=[d_model])
            plan[f"{ours}.bias"] = claims.claim(claims.bias_of(theirs), shape=[d_model])
        for part, shape in (("expand", (d_inner, d_model)), ("contract", (d_model, d_inner))):
            plan[f"feed_forward.{part}.weight"] = self._matrix(part, layer, *shape)
            bias = self._bias(part, layer, shape[0])
            plan[f"feed_forward.{part}.bias"] = bias or partial(torch.zeros, shape[0])
        for ours, part in zip(("gate", "feed_forward.gate"), GATES, strict=True):
            if config.gated and part in self._parts:
                gate = _claim_gate(claims, name_in(self._parts, part, layer), d_model)
                plan |= {f"{ours}.{name}": read for name, read in gate.items()}
        return plan

    def _claim_frequencies(self, config: ModelConfig) -> Plan:
        stored = [k for k in self._claims.tensors if k.endswith(("inv_freq", "inverse_freq"))]
        if stored:
            return {"inv_freq": self._claims.claim(*stored, shape=[config.d_model // 2])}
        return {"inv_freq": partial(inverse_frequencies, config.d_model)}

    def _claim_query_bias(self, config: ModelConfig, part: str) -> Reader:
        """u or v: one for all layers, one in each, or all of them in one tensor."""
        claims, heads = self._claims, (config.n_heads, config.d_head)
        shared, own = self._bias_names(part, config.n_layers)
        stored = claims.shape_of(*shared, *own)
        count = config.n_layers if config.untied_biases else 1
        fits = math.prod(stored) in (config.d_attention, count * config.d_attention)
        shape = stored if fits and stored[-1] in (config.d_head, config.d_attention) else heads
        if config.untied_biases and own and own[0] in claims:
            return joined([claims.claim(name, shape=shape) for name in own], count, *heads)
        read = claims.claim(*shared, *own, shape=shape)
        return joined([read] * (count * config.d_attention // math.prod(shape)), count, *heads)

    def _bias_names(self, part: str, n_layers: int) -> tuple[list[str], list[str]]:
        """Returns the name of the one for all layers, if any, and those of each layer's own."""
        parts = [each for each in (part, f"layer_{part}") if each in self._parts]
        own = [p for p in parts if "*" in self._parts[p] or not isinstance(self._parts[p], str)]
        shared = [str(self._parts[p]) for p in parts if p not in own]
        return shared, [name_in(self._parts, p, i) for p in own[:1] for i in range(n_layers)]

    def _weight(self, part: str, layer: int) -> str:
        return self._claims.weight_of(name_in(self._parts, part, layer))

    def _matrix(self, part: str, layer: int, *shape: int) -> Reader:
        return self._claims.claim(self._weight(part, layer), shape=shape)

    def _bias(self, part: str, layer: int, size: int, needed: bool = False) -> Reader | None:
        """Every layer has it, or none does."""
        first, own = (self._claims.bias_of(name_in(self._parts, part, i)) for i in (0, layer))
        return self._claims.claim(own, shape=[size]) if needed or first in self._claims else None


def _claim_gate(claims: Claims, scope: str, d_model: int) -> Plan:
    def name(part: str) -> str:
        return f"{scope}{'/' if '/' in scope else '.'}{claims.name_map.gate_parts.get(part, part)}"

    def matrices(*parts: str) -> Reader:
        found = [claims.claim(claims.weight_of(name(p)), shape=(d_model, d_model)) for p in parts]
        return joined(found, -1, d_model)

    def bias(*parts: str) -> Reader:
        present = filter(claims.__contains__, (claims.bias_of(name(part)) for part in parts))
        found = [claims.claim(tensor, shape=[d_model]) for tensor in present]
        return _total(partial(torch.zeros, d_model), *found)

    update = bias("Wz", "Uz")
    if name("bg") in claims or "bg" in claims.name_map.gate_parts:
        opening = claims.claim(name("bg"), shape=[d_model])
        update = _total(update, lambda: -opening())
    return {
        "branch.weight": matrices("Wr", "Wz", "Wg"),
        "branch.bias": joined([bias("Wr", "Ur"), update, bias("Wg", "Ug")], -1),
        "stream.weight": matrices("Ur", "Uz"),
        "reset.weight": matrices("Ug"),
    }


def _total(first: Reader, *others: Reader) -> Reader:
    return lambda: sum((read() for read in others), first())


def _chunk(read: Reader, count: int, index: int) -> Tensor:
    return read().chunk(count)[index]


def _in_halves(read: Reader) -> Tensor:
    """W_R for sines and cosines that alternate, as W_R for all sines and then all cosines."""
    weight = read()
    return torch.cat([weight[:, 0::2], weight[:, 1::2]], dim=1)
