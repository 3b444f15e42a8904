"""llama.cpp or CTranslate2 as a worker, run by benchmarks/peers.py in a Python of its own.

Neither has Transformer-XL, so they run a GPT-2 of the same sizes with random weights, as many tokens
deep as our memory is long. That is less work: there is no position term, and the memory doesn't slide.
"""

import ctypes
import itertools
import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

Sizes = dict[str, Any]
Step = Callable[[int], list[float]]  # from a segment's length to the seconds of one or more steps
Setting = tuple[str, str, Step]  # a name, its precision, and how to time it

LONGEST, POSITIONS = 64, 1024
BURST_SECONDS = 0.1
LLAMA_TYPES = {"F32": "fp32", "F16": "fp16", "BF16": "bf16", "Q8_0": "int8", "Q4_0": "int4"}
_RANDOM = np.random.default_rng(0)


def noise(*shape: int) -> Any:
    return 0.02 * _RANDOM.standard_normal(shape, np.float32)


def layer_matrices(sizes: Sizes) -> dict[str, tuple[int, int]]:
    d, inner = sizes["d_model"], sizes["d_inner"]
    return {
        "attn_qkv": (3 * d, d),
        "attn_output": (d, d),
        "ffn_up": (inner, d),
        "ffn_down": (d, inner),
    }


def write_gguf(path: Path, sizes: Sizes) -> None:
    import gguf

    d, vocab, out = sizes["d_model"], sizes["vocab_size"], gguf.GGUFWriter(path, "gpt2")
    out.add_block_count(sizes["n_layers"])
    out.add_context_length(POSITIONS)
    out.add_embedding_length(d)
    out.add_feed_forward_length(sizes["d_inner"])
    out.add_head_count(sizes["n_heads"])
    out.add_layer_norm_eps(1e-5)
    out.add_tokenizer_model("none")
    out.add_vocab_size(vocab)
    for name, rows in ("token_embd", vocab), ("output", vocab), ("position_embd", POSITIONS):
        out.add_tensor(f"{name}.weight", noise(rows, d))
    layer = layer_matrices(sizes) | {"attn_norm": (d,), "ffn_norm": (d,)}
    shapes = {f"blk.{i}.{n}": shape for i in range(sizes["n_layers"]) for n, shape in layer.items()}
    for name, shape in (shapes | {"output_norm": (d,)}).items():
        out.add_tensor(f"{name}.weight", noise(*shape) + name.endswith("norm"))
        out.add_tensor(f"{name}.bias", noise(shape[0]))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def llama_settings(folder: Path, sizes: Sizes, threads: int) -> Iterator[Setting]:
    """Flash attention is quicker for some lengths and slower for others, so both are timed."""
    import llama_cpp as llama
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    llama.llama_backend_init()
    write_gguf(folder / "source.gguf", sizes)
    for kind, precision in LLAMA_TYPES.items():
        path, rounding = bytes(folder / f"{kind}.gguf"), llama.llama_model_quantize_default_params()
        rounding.ftype = getattr(
            llama, f"LLAMA_FTYPE_{'ALL' if kind == 'F32' else 'MOSTLY'}_{kind}"
        )
        rounding.pure = True
        if llama.llama_model_quantize(bytes(folder / "source.gguf"), path, ctypes.byref(rounding)):
            raise RuntimeError(f"llama.cpp couldn't write {kind}")
        model = llama.llama_model_load_from_file(path, llama.llama_model_default_params())
        caches = [(False, "F16"), (True, "F16")] + [(True, "Q8_0")] * kind.startswith("Q")
        for flash, cache in caches:
            wanted = llama.llama_context_default_params()
            wanted.n_ctx, wanted.n_batch = sizes["mem_len"] + 2 * LONGEST, LONGEST
            wanted.n_threads = wanted.n_threads_batch = threads
            wanted.n_ubatch, wanted.flash_attn_type, wanted.no_perf = LONGEST, int(flash), True
            wanted.type_k = wanted.type_v = getattr(llama, f"GGML_TYPE_{cache}")
            context = llama.llama_init_from_model(model, wanted)
            yield f"llama.cpp, {kind}", precision, _llama_step(llama, context, sizes)


def _llama_step(llama: Any, context: Any, sizes: Sizes) -> Step:
    batch, depth = llama.llama_batch_init(LONGEST, 0, 1), sizes["mem_len"]

    def decode(start: int, length: int) -> float:
        batch.n_tokens = length
        for i, token in enumerate(_RANDOM.integers(sizes["vocab_size"], size=length).tolist()):
            batch.token[i], batch.pos[i], batch.logits[i] = token, start + i, 1
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        began = time.perf_counter()
        failed = llama.llama_decode(context, batch)
        seconds = time.perf_counter() - began
        if failed or not math.isfinite(llama.llama_get_logits_ith(context, length - 1)[0]):
            raise RuntimeError("llama.cpp's step failed")
        return seconds

    def step(length: int) -> list[float]:
        llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, depth, -1)
        return [decode(depth, length)]

    for start in range(0, depth, LONGEST):
        decode(start, LONGEST)
    return step


def ctranslate2_settings(folder: Path, sizes: Sizes, threads: int) -> Iterator[Setting]:
    import ctranslate2
    from ctranslate2.specs import TransformerDecoderModelSpec

    spec = TransformerDecoderModelSpec.from_config(sizes["n_layers"], sizes["n_heads"])
    decoder, d, vocab = spec.decoder, sizes["d_model"], sizes["vocab_size"]
    decoder.embeddings.weight, decoder.projection.weight = noise(vocab, d), noise(vocab, d)
    decoder.position_encodings.encodings, decoder.scale_embeddings = noise(POSITIONS, d), False
    norms = [decoder.layer_norm]
    for layer in decoder.layer:
        linears = *layer.self_attention.linear, layer.ffn.linear_0, layer.ffn.linear_1
        for linear, shape in zip(linears, layer_matrices(sizes).values(), strict=True):
            linear.weight, linear.bias = noise(*shape), noise(shape[0])
        norms += [layer.self_attention.layer_norm, layer.ffn.layer_norm]
    for norm in norms:
        norm.gamma, norm.beta = 1 + noise(d), noise(d)
    spec.register_vocabulary([str(i) for i in range(vocab)])
    spec.config.unk_token = spec.config.bos_token = spec.config.eos_token = str(vocab - 1)
    spec.validate()
    spec.optimize()
    spec.save(str(folder))
    for kind, precision in ("float32", "fp32"), ("int8", "int8"):
        model = ctranslate2.Generator(str(folder), compute_type=kind, intra_threads=threads)
        yield f"CTranslate2, {kind}", precision, partial(_ctranslate2_step, model, sizes)


def _ctranslate2_step(model: Any, sizes: Sizes, length: int) -> list[float]:
    """It can't continue a stream, so a cached prompt gives the depth.

    One token is the time between callbacks. A segment is what its tokens add to the time to the
    first callback, which leaves out their head and the copy of the cached prompt.
    """

    def gaps(depth: int, given: int, made: int) -> list[float]:
        ids = [str(7 * i % sizes["vocab_size"]) for i in range(depth)]
        times = [time.perf_counter()]
        model.generate_batch(
            [ids[:given]],
            static_prompt=ids,
            max_length=made,
            min_length=made,
            include_prompt_in_result=False,
            callback=lambda _: times.append(time.perf_counter()),
        )
        return [after - before for before, after in itertools.pairwise(times)]

    depth = sizes["mem_len"]
    if length == 1:
        return gaps(depth - 10, 1, 18)[2:]
    return [gaps(depth, length + 1, 1)[0] - gaps(depth, 1, 1)[0]]


def burst(step: Step, length: int) -> float:
    """Returns the median of some steps in a row, so that no wait for the pipe idles its threads."""
    end, times = time.perf_counter() + BURST_SECONDS, step(length)
    while time.perf_counter() < end:
        times += step(length)
    return statistics.median(times)


def main() -> None:
    job = json.loads(input())
    (folder := Path(job["folder"])).mkdir()
    engine = {"llama.cpp": llama_settings, "CTranslate2": ctranslate2_settings}[job["engine"]]
    settings = list(engine(folder, job["sizes"], job["threads"]))
    print(json.dumps([(name, precision) for name, precision, _ in settings]), flush=True)
    for request in map(json.loads, sys.stdin):
        print(burst(settings[request["setting"]][2], request["length"]), flush=True)


if __name__ == "__main__":
    main()
