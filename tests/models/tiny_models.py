"""Small models, and comparisons with them, for the checks that run inside a stack."""

import contextlib
import copy

import deepspeed
import torch
import transformers
from packaging.version import Version

from ds_rocm_compat.models.fused import FusedForward
from ds_rocm_compat.models.fused.call import Call
from ds_rocm_compat.models.fused.stretch import Stretch

TOLERANCE = {torch.float32: 1e-4, torch.float16: 12 * 2**-10, torch.bfloat16: 12 * 2**-7}  # of the largest value
LAYERS, VOCABULARY = 2, 96
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
SPECIAL_TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
FIRST_RELEASE = {
    "gpt2": "4.31",
    "llama": "4.31",
    "mistral": "4.34",
    "qwen2": "4.37",
    "qwen3": "4.51",
    "phi3": "4.49",
    "gemma2": "4.56",
    "gemma3_text": "4.56",
}


def since(release):
    return Version(transformers.__version__) >= Version(release)


FAMILIES = [family for family, release in FIRST_RELEASE.items() if since(release)]
CACHE = (
    "cache" if "cache" in transformers.modeling_outputs.BaseModelOutputWithPast.__annotations__ else "past_key_values"
)


def model(family, auto=transformers.AutoModelForCausalLM, **settings):
    """No bias is 0 and no gain is 1, and every dtype holds the weights exactly."""
    if family in FIRST_RELEASE and family != "gpt2":
        settings = {"intermediate_size": 136, "num_key_value_heads": 2, **settings}
    if family in ("gemma2", "gemma3_text") and since("4.56"):
        settings = {
            "head_dim": 16,
            "query_pre_attn_scalar": 9,
            "layer_types": ["sliding_attention", "full_attention"],
            **settings,
        }
    names = transformers.CONFIG_MAPPING[family].attribute_map
    sizes = {names.get(name, name): size for name, size in SIZES.items()}
    config = transformers.AutoConfig.for_model(family, **{**sizes, **SPECIAL_TOKENS, **settings})
    made = auto.from_config(config, **{name: settings[name] for name in settings.keys() & {"attn_implementation"}})
    for name, weight in made.named_parameters():
        is_gain = weight.dim() == 1 and name.endswith("weight")
        weight.data = ((torch.randn_like(weight) * 0.12 + is_gain) * 128).round() / 128
    return made.eval()


def engine_of(plain, dtype=torch.float32, **options):
    return deepspeed.init_inference(
        copy.deepcopy(plain), dtype=dtype, **{"replace_with_kernel_inject": True, **options}
    )


def pair(family, dtype=torch.float32, **settings):
    """The plain model in fp32 on the CPU, and its accelerated copy."""
    plain = model(family, **settings)
    return plain, engine_of(plain, dtype).module


def tokens(*shape):
    return torch.randint(3, VOCABULARY, shape)


def call(made, ids=None, cache=None, **arguments):
    on_device = {name: value.to(made.device) if torch.is_tensor(value) else value for name, value in arguments.items()}
    return made(None if ids is None else ids.to(made.device), **{"use_cache": True, CACHE: cache, **on_device})


def decode(made, ids, prompt=5, mask=None, positions=None, **arguments):
    """The output for a prompt, and for each further token."""
    outputs, cache = [], None
    for start, end in zip([0, *range(prompt, ids.shape[1])], range(prompt, ids.shape[1] + 1)):
        if mask is not None:
            arguments["attention_mask"] = mask[:, :end]
        if positions is not None:
            arguments["position_ids"] = positions[:, start:end]
        outputs.append(call(made, ids[:, start:end], cache, **arguments))
        cache = outputs[-1][1]
    return outputs


def logits(made, ids, **settings):
    return torch.cat([output[0].float().cpu() for output in decode(made, ids, **settings)], 1)


def generate(made, ids, steps=5, mask=None, **settings):
    device, mask = next(made.parameters()).device, torch.ones_like(ids) if mask is None else mask
    length = {"max_new_tokens": steps, "min_new_tokens": steps, "do_sample": False}
    return made.generate(ids.to(device), attention_mask=mask.to(device), **length, **settings).cpu()


def error(got, wanted):
    assert got.shape == wanted.shape
    return float((got.float().cpu() - wanted.float().cpu()).abs().max() / wanted.abs().max())


def assert_close(got, wanted, dtype=torch.float32):
    assert error(got, wanted) <= TOLERANCE[dtype]


@contextlib.contextmanager
def fused_steps(at_least=0, exactly=None, prompts=None):
    """Counts the single tokens, and the prompts, whose results came from the kernels. Not those that prove them."""
    run, advance, served, before = Call.run, Stretch.advance, [], torch.rig_gpu.launch_count()
    Call.run = lambda step, *arguments: (run(step, *arguments), served.append(step.tokens))[0]
    Stretch.advance = lambda stretch: (advance(stretch), served.append(1))[0]
    try:
        yield served
    finally:
        Call.run, Stretch.advance = run, advance
    steps = served.count(1)
    assert steps >= at_least and exactly in (None, steps), f"{steps} steps ran on the kernels"
    assert prompts in (None, len(served) - steps), f"{len(served) - steps} prompts ran on the kernels"
    assert torch.rig_gpu.launch_count() - before >= 5 * len(served)


def route_of(made):
    if any(type(module).__name__.startswith("DeepSpeed") for module in made.modules()):
        return "layers"
    if any(type(module).__name__.endswith("LinearAllreduce") for module in made.modules()):
        return "split"
    return (
        "fused"
        if any(isinstance(vars(module).get("forward"), FusedForward) for module in made.modules())
        else "untouched"
    )
