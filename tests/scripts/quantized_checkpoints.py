"""quantized_checkpoints.py make FOLDER | logits FOLDER...: runs the quantizers' libraries on the CPU, without us.

Each model's folder gets `logits.pt`: some tokens, and what transformers computes for them there.
"""

import copy
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

VOCABULARY = 96
COMPRESSED = {
    "w4a16": {"num_bits": 4, "strategy": "group", "group_size": 128},
    "w4a16-asymmetric": {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False},
    "w8a16": {"num_bits": 8, "strategy": "channel"},
    "w8a8": {"num_bits": 8, "strategy": "channel"},
}
BY_GPTQMODEL = {
    "gptq": {"bits": 4, "group_size": 128, "sym": True},
    "gptq-asymmetric": {"bits": 4, "group_size": 32, "sym": False},
    "gptq-8": {"bits": 8, "group_size": -1, "sym": False, "act_group_aware": False},
    "gptq-act-order": {"bits": 4, "group_size": 32, "desc_act": True},
    "awq": {"bits": 4, "group_size": 64, "sym": False, "method": "awq"},
}


def plain_model():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(
        vocab_size=VOCABULARY, num_hidden_layers=1, bos_token_id=1, eos_token_id=2, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        weight.data = torch.randn_like(weight) * 0.08 + ("norm" in name)
    return model.half().eval()


def compress(model, folder, weights):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = quantization.QuantizationArgs(type="int", **weights)
    activations = (
        quantization.QuantizationArgs(num_bits=8, strategy="token", dynamic=True) if folder.name == "w8a8" else None
    )
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments, input_activations=activations)
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        groups = layer.weight.view(*layer.weight_scale.shape, -1)
        scales, zero_points = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
        layer.weight_scale.copy_(scales)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.copy_(zero_points)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def by_gptqmodel(source, folder, settings):
    import gptqmodel

    texts = [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in torch.randint(3, VOCABULARY, (2, 1, 160))
    ]
    model = gptqmodel.GPTQModel.load(
        str(source), gptqmodel.QuantizeConfig(**{"desc_act": False, **settings}), device="cpu"
    )
    model.quantize(texts, backend=gptqmodel.BACKEND("torch_awq" if "method" in settings else "torch"))
    model.save(str(folder))


def make(root):
    model, words = plain_model(), {str(token): token for token in range(VOCABULARY)}
    model.save_pretrained(root / "plain")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="0", eos_token="2").save_pretrained(
        root / "plain"
    )
    for name, weights in COMPRESSED.items():
        compress(copy.deepcopy(model), root / name, weights)
    for name, settings in BY_GPTQMODEL.items():
        by_gptqmodel(root / "plain", root / name, settings)
    return [root / name for name in (*COMPRESSED, *BY_GPTQMODEL)]


torch.manual_seed(0)
torch.set_grad_enabled(False)
job, *folders = sys.argv[1], *map(Path, sys.argv[2:])
for folder in make(folders[0]) if job == "make" else folders:
    tokens = torch.randint(3, VOCABULARY, (2, 9))
    torch.save((tokens, transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens).logits), folder / "logits.pt")
