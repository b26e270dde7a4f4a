"""The perplexity of two trained models with our rounded weights, beside llama.cpp's Q4_0 on the same matrices.

It runs on the CPU, in fp32, and needs the package gguf. See README.md.
"""

import argparse
import copy
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "src"))

import gguf  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

from ds_rocm_compat.models.fused.quantized_linear import QuantizedLinear  # noqa: E402
from ds_rocm_compat.models.quantized import quantize  # noqa: E402

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
SEQUENCES, TOKENS = 8, 512


def rounded(model, bits):
    """As [outputs, inputs], by their layers' paths."""
    quantize(model := copy.deepcopy(model), bits, torch.device("cpu"))
    return {
        path: layer.weights.to(torch.float32) for path, layer in model.named_modules() if type(layer) is QuantizedLinear
    }


def matrix_at(model, path):
    module = model.get_submodule(path)
    return module.weight if type(module) is torch.nn.Linear else module.weight.t()


def in_q4_0(matrix):
    kind = gguf.GGMLQuantizationType.Q4_0
    return torch.from_numpy(
        gguf.quants.dequantize(gguf.quants.quantize(matrix.detach().contiguous().numpy(), kind), kind)
    )


def perplexity(model, matrices, ids):
    model = copy.deepcopy(model)
    for path, matrix in matrices.items():
        matrix_at(model, path).copy_(matrix)
    return float(torch.stack([model(row, labels=row).loss for row in ids.split(1)]).mean().exp())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, metavar="TEXT")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in MODELS:
        model, tokenizer = (
            transformers.AutoModelForCausalLM.from_pretrained(name).float(),
            transformers.AutoTokenizer.from_pretrained(name),
        )
        ways = {"unrounded": {}, "int8": rounded(model, 8), "int4": rounded(model, 4)}
        ways["Q4_0"] = {path: in_q4_0(matrix_at(model, path)) for path in ways["int4"]}
        for text in options.texts:
            words = text.read_text(errors="replace").split()[: SEQUENCES * TOKENS]
            ids = torch.tensor(tokenizer(" ".join(words)).input_ids[: SEQUENCES * TOKENS]).view(SEQUENCES, TOKENS)
            figures = (f"{way} {perplexity(model, matrices, ids):.2f}" for way, matrices in ways.items())
            print(name, text.name, *figures, sep="; ", flush=True)


if __name__ == "__main__":
    main()
