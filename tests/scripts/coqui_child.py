"""Runs coqui-tts's own XTTS as RealtimeTTS's CoquiEngine does: in a spawned child whose output has no fileno()."""

import io
import json
import multiprocessing
import string
import sys


class Captured(io.TextIOBase):
    def __init__(self):
        self.text = ""

    def write(self, text):
        self.text += text
        return len(text)


def random_xtts():
    import tokenizers
    from TTS.tts.configs.xtts_config import XttsConfig
    from TTS.tts.models.xtts import Xtts

    config = XttsConfig()
    vars(config.model_args).update(gpt_layers=2, gpt_num_audio_tokens=1026)
    vars(config.model_args).update(gpt_start_audio_token=1024, gpt_stop_audio_token=1025)
    xtts = Xtts(config)
    special = ["[STOP]", "[UNK]", "[SPACE]", "[START]", "[en]"]
    vocabulary = {token: index for index, token in enumerate([*special, *string.ascii_lowercase])}
    xtts.tokenizer.tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="[UNK]"))
    xtts.tokenizer.tokenizer.add_special_tokens(special)
    xtts.init_models()
    xtts.gpt.max_gen_mel_tokens = 6
    for weight in xtts.gpt.gpt.parameters():
        weight.data += 0.1 * weight.new_empty(weight.shape).normal_() * (weight.dim() == 1)  # no zero bias or unit gain
    xtts.gpt.half().float()
    xtts.gpt.init_gpt_for_inference()
    return xtts.cuda()


def synthesise():
    sys.stdout = sys.stderr = captured = Captured()
    import torch

    torch.manual_seed(0)
    xtts, voice = random_xtts(), (torch.randn(1, 32, 1024), torch.randn(1, 512, 1))
    ways = {
        "inference": lambda: torch.from_numpy(xtts.inference("good day", "en", *voice)["wav"]),
        "inference_stream": lambda: torch.cat(list(xtts.inference_stream("and a good night", "en", *voice))).cpu(),
    }
    codes = []
    xtts.gpt.mel_embedding.register_forward_pre_hook(lambda _, given: codes.append(given[0].tolist()))

    def speak(use_deepspeed):
        xtts.gpt.init_gpt_for_inference(kv_cache=True, use_deepspeed=use_deepspeed)
        xtts.gpt.eval(), xtts.hifigan_decoder.eval()
        for way in ways.values():
            torch.manual_seed(1), codes.clear()
            before = torch.rig_gpu.launch_count()
            yield way(), list(codes), torch.rig_gpu.launch_count() - before

    report = {}
    for name, (plain, plain_codes, _), (sound, our_codes, launches) in zip(ways, list(speak(False)), speak(True)):
        error = float((sound - plain).abs().max() / (plain - plain.mean()).abs().max())
        report[name] = {"same_codes": our_codes == plain_codes, "error": error, "launches": launches}
    return {**report, "output": captured.text}


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(json.dumps(pool.apply_async(synthesise).get(timeout=1200)))
