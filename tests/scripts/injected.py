"""injected.py SCENARIO...: compares injected models with plain ones. Reports each scenario's result and launches."""

import copy
import json
import os
import sys

import deepspeed
import torch
import transformers

os.environ["DS_ROCM_COMPAT_FUSED"] = "0"
GREEDY = {"do_sample": False, "pad_token_id": 0, "eos_token_id": None, "max_new_tokens": 6}


def pair(model, dtype=torch.float32, **settings):
    plain = model.to(dtype).float().cuda().eval()
    engine = deepspeed.init_inference(copy.deepcopy(plain), dtype=dtype, replace_with_kernel_inject=True, **settings)
    return plain, engine.module


def tiny_gpt2(**settings):
    sizes = {"vocab_size": 99, "n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 1100, "initializer_range": 0.1}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **settings))


def tiny_llama(**settings):
    sizes = {
        "vocab_size": 99,
        "hidden_size": 256,
        "intermediate_size": 688,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, initializer_range=0.1, **settings))


def tokens(*shape):
    return torch.randint(1, 99, shape).cuda()


def error(expected, actual):
    """Relative to the largest value."""
    return float((actual.float() - expected).abs().max() / expected.abs().max())


def padded_batch_error(models):
    """Logits of a prompt and of one more step, with the first row padded on the left."""
    ids, mask = tokens(2, 9), torch.ones(2, 9, dtype=torch.long).cuda()
    mask[0, :3] = 0
    positions, results = (mask.cumsum(1) - 1).clamp(min=0), []
    for model in models:
        first = model(ids[:, :8], attention_mask=mask[:, :8], position_ids=positions[:, :8], use_cache=True)
        second = model(
            ids[:, 8:], attention_mask=mask, position_ids=positions[:, 8:], past_key_values=first.past_key_values
        )
        results.append(torch.cat([first.logits, second.logits], 1)[mask.bool()])
    return error(*results)


def generation_error(models, ids, **settings):
    expected, actual = (
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            return_dict_in_generate=True,
            output_logits=True,
            **GREEDY,
            **settings,
        )
        for model in models
    )
    assert torch.equal(expected.sequences, actual.sequences)
    return error(torch.stack(expected.logits), torch.stack(actual.logits))


def distilgpt2(dtype):
    return padded_batch_error(
        pair(transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), getattr(torch, dtype))
    )


def padded():
    return padded_batch_error(pair(tiny_gpt2()))


def llama(dtype):
    models = pair(tiny_llama(), getattr(torch, dtype))
    return max(padded_batch_error(models), generation_error(models, tokens(1, 5)) if dtype == "float32" else 0)


def one_token_prompt_and_larger_batch():
    models = pair(tiny_gpt2())
    return max(generation_error(models, tokens(*shape)) for shape in ((1, 5), (1, 1), (4, 3)))


def past_the_allocated_length():
    return generation_error(pair(tiny_gpt2(), max_out_tokens=8), tokens(1, 6))


def past_1024_tokens():
    return generation_error(pair(tiny_gpt2()), tokens(1, 1021))


def beams():
    return generation_error(pair(tiny_gpt2()), tokens(2, 4), num_beams=3)


def interleaved_texts():
    """Two texts take turns, several tokens at a time."""
    texts, results = [tokens(1, 9), tokens(1, 9)], []
    for model in pair(tiny_gpt2()):
        pasts, logits = [None, None], []
        for start, end in ((0, 4), (4, 5), (5, 9)):
            for index, text in enumerate(texts):
                output = model(text[:, start:end], past_key_values=pasts[index], use_cache=True)
                pasts[index] = output.past_key_values
                logits.append(output.logits)
        results.append(torch.cat(logits, 1))
    return error(*results)


def hidden_states():
    ids = tokens(1, 5)
    return error(*(torch.stack(model(ids, output_hidden_states=True).hidden_states) for model in pair(tiny_gpt2())))


def bert():
    config = transformers.BertConfig(
        vocab_size=99, hidden_size=256, num_hidden_layers=2, num_attention_heads=4, intermediate_size=1024
    )
    config.hidden_act, config._attn_implementation = "gelu_new", "eager"
    models = pair(transformers.BertModel(config), triangular_masking=False)
    return max(error(*(model(ids).last_hidden_state for model in models)) for ids in (tokens(2, 7), tokens(2, 1)))


def other_activation():
    pair(tiny_gpt2(activation_function="relu"))


def static_cache():
    pair(tiny_gpt2())[1].generate(tokens(1, 4), cache_implementation="static", disable_compile=True, **GREEDY)


def scaled_rope():
    pair(tiny_llama(rope_scaling={"type": "linear", "factor": 2.0}))


def attempt(scenario):
    name, *arguments = scenario.split(":")
    torch.manual_seed(0)
    before = torch.rig_gpu.launch_count()
    try:
        with torch.no_grad():
            return {"error": globals()[name](*arguments), "launches": torch.rig_gpu.launch_count() - before}
    except RuntimeError as failure:
        return {"raised": str(failure)}


print(json.dumps({scenario: attempt(scenario) for scenario in sys.argv[1:]}))
