"""Serves a few requests at once through DeepSpeed's inference-v2 engine. Each joins and leaves at a step of its own.

Nothing here imports ds_rocm_compat: having it installed is enough.
"""

import sys

from deepspeed.inference.v2 import RaggedInferenceEngineConfig, build_hf_engine
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each prompt, and how many tokens it gets.
REQUESTS = {"The capital of France is": 2, "One, two, three, four,": 5, "The Earth goes around the": 1}


def main() -> int:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompts, lengths = [tokenizer(text, return_tensors="pt").input_ids[0] for text in REQUESTS], list(REQUESTS.values())
    # By default, the KV cache takes all of the free memory but 1 GB. This gives it 16 blocks of 64 tokens.
    limits = {"memory_config": {"mode": "allocate", "size": 16}}
    engine = build_hf_engine(MODEL, RaggedInferenceEngineConfig(state_manager=limits))

    waiting, running, answers = dict(enumerate(prompts)), {}, [[] for _ in prompts]
    while waiting or running:
        if waiting:
            running.update([waiting.popitem()])
        tokens = engine.put(list(running), list(running.values())).argmax(-1).cpu()
        for uid, token in zip(list(running), tokens.split(1)):
            answers[uid].append(int(token))
            running[uid] = token
            if len(answers[uid]) == lengths[uid]:
                engine.flush(uid)
                del running[uid]

    plain, same = AutoModelForCausalLM.from_pretrained(MODEL).float(), True
    for text, prompt, answer in zip(REQUESTS, prompts, answers):
        print(text + tokenizer.decode(answer))
        wanted = plain.generate(prompt[None], max_new_tokens=len(answer), do_sample=False)[0, len(prompt) :]
        same &= wanted.tolist() == answer
    print(f"The tokens {'are the same as' if same else 'DIFFER from'} those of transformers.")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
