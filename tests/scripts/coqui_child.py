"""Runs XTTS's own GPT as RealtimeTTS's CoquiEngine does: in a spawned child whose output has no fileno()."""

import io
import json
import multiprocessing
import sys


class Captured(io.TextIOBase):
    def __init__(self):
        self.text = ""

    def write(self, text):
        self.text += text
        return len(text)


def synthesise():
    sys.stdout = sys.stderr = captured = Captured()
    import torch
    from TTS.tts.layers.xtts.gpt import GPT

    torch.manual_seed(0)
    gpt = GPT(
        layers=2,
        model_dim=1024,
        heads=16,
        number_text_tokens=300,
        num_audio_tokens=1026,
        start_audio_token=1024,
        stop_audio_token=1025,
    )
    gpt = gpt.half().float().cuda().eval()
    gpt.max_gen_mel_tokens = 8
    voice, texts = torch.randn(1, 32, 1024).cuda(), [torch.randint(1, 250, (1, length)).cuda() for length in (6, 11)]
    settings = {
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
        "output_hidden_states": True,
    }

    def speak(use_deepspeed):
        gpt.init_gpt_for_inference(kv_cache=True, use_deepspeed=use_deepspeed)
        gpt.eval()
        with torch.inference_mode():
            outputs = [gpt.generate(voice, text, **settings) for text in texts]
            codes = outputs[0][0]
            lengths = torch.tensor([6]).cuda(), torch.tensor([codes.shape[1] * gpt.code_stride_len]).cuda()
            latents = gpt(
                texts[0], lengths[0], codes, lengths[1], cond_latents=voice, return_attentions=False, return_latent=True
            )
        steps = [
            step for _, output in outputs for step in (*output.logits, *(states[-1] for states in output.hidden_states))
        ]
        return [codes.tolist() for codes, _ in outputs], [*steps, latents]

    (plain_codes, plain), (codes, injected) = speak(False), speak(True)
    errors = [float((a - b).abs().max() / b.abs().max()) for a, b in zip(injected, plain)]
    return {
        "codes": codes,
        "plain_codes": plain_codes,
        "error": max(errors),
        "launches": torch.rig_gpu.launch_count(),
        "output": captured.text,
    }


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(json.dumps(pool.apply_async(synthesise).get(timeout=1200)))
