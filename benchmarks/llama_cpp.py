"""A peer: llama.cpp's own benchmarks, on a model of our shape. Their times leave out sampling."""

import functools
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np


def write_model(config, path, kind="F16"):
    """Llama and Qwen2 are named alike there. It needs the package gguf."""
    import gguf

    writer, width, inner = gguf.GGUFWriter(path, config.model_type), config.hidden_size, config.intermediate_size
    head_size = width // config.num_attention_heads
    kv_width = config.num_key_value_heads * head_size
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_tokenizer_model("none")
    layer = {
        **dict.fromkeys(("attn_norm.weight", "ffn_norm.weight"), (width,)),
        **dict.fromkeys(("attn_q.weight", "attn_output.weight"), (width, width)),
        **dict.fromkeys(("attn_k.weight", "attn_v.weight"), (kv_width, width)),
        **dict.fromkeys(("ffn_gate.weight", "ffn_up.weight"), (inner, width)),
        "ffn_down.weight": (width, inner),
    }
    if config.model_type == "qwen2":
        layer |= {"attn_q.bias": (width,), "attn_k.bias": (kv_width,), "attn_v.bias": (kv_width,)}
    shapes = {f"blk.{i}.{name}": shape for i in range(config.num_hidden_layers) for name, shape in layer.items()}
    shapes |= {"token_embd.weight": (config.vocab_size, width), "output_norm.weight": (width,)}
    if not config.tie_word_embeddings:
        shapes["output.weight"] = config.vocab_size, width
    noise, stored_as = (
        np.random.default_rng(0).standard_normal(1 << 20, np.float32) * 0.02,
        gguf.GGMLQuantizationType[kind],
    )

    @functools.cache
    def matrix(rows, columns):
        some = gguf.quants.quantize(np.resize(noise, (64, columns)), stored_as)
        return np.tile(some, (rows // 64, 1))

    for name, shape in shapes.items():
        if len(shape) == 2:
            writer.add_tensor(name, matrix(*shape), raw_dtype=stored_as)
        else:
            writer.add_tensor(name, np.ones(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def milliseconds(programs, config, works, kind="F16"):
    """For each step of each work. `programs` is the folder that holds llama-bench and llama-batched-bench, if any."""
    if not programs:
        return {}
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        write_model(config, file.name, kind)
        return _milliseconds(programs, file.name, works)


def _milliseconds(programs, model, works):
    def rows(program, **options):
        arguments = [str(word) for name, value in options.items() for word in (f"-{name}", value)]
        form = ["-o", "jsonl"] if program == "llama-bench" else ["--output-format", "jsonl"]
        command = [Path(programs, program), "-m", model, "-fa", "on", "-ngl", "99", *arguments, *form]
        output = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
        return [json.loads(line) for line in output.splitlines() if line.startswith("{")]

    times, tokens = {}, works[0].tokens
    if singles := [work for work in works if work.batch == 1]:
        found = rows("llama-bench", p=0, n=tokens, d=",".join(str(work.prompt) for work in singles), r=3)
        times |= {work: 1000 / float(np.median(row["samples_ts"])) for work, row in zip(singles, found)}
    if batches := [work for work in works if work.batch > 1]:
        sizes, prompt = [work.batch for work in batches], batches[0].prompt
        found = rows("llama-batched-bench", c=16384, npp=prompt, ntg=tokens, npl=",".join(map(str, sizes * 3)))
        for work in batches:
            times[work] = 1000 * float(np.median([row["t_tg"] for row in found if row["pl"] == work.batch])) / tokens
    return times
