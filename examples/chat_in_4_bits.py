"""Answers a question with a chat model whose weights have 4 bits. The GPU never holds the whole model in 16."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import ds_rocm_compat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=32, help="at most, in the answer")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, torch_dtype="auto")  # on the CPU
    ds_rocm_compat.accelerate(model, weights="int4")

    chat = [{"role": "user", "content": options.question}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**inputs.to(model.device), max_new_tokens=options.tokens, do_sample=False, streamer=streamer)


if __name__ == "__main__":
    main()
