"""coqui-tts's own XTTS at full size, with random weights. It needs none of its text or sound libraries."""

import importlib.abc
import importlib.machinery
import string
import sys
import types
from unittest.mock import MagicMock

import tokenizers
import torch

from ds_rocm_compat.cli.timing import seconds

UNUSED = "librosa num2words ko_speech_tools inflect anyascii pysbd soundfile monotonic_alignment_search soxr".split()
TEXT = "the quick brown fox jumps over the lazy dog and runs far away"
SPECIAL_TOKENS = ["[STOP]", "[UNK]", "[SPACE]", "[START]", "[en]"]
CODES = 200  # 9 seconds of sound


class _Unused(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for those that are not installed."""

    def find_spec(self, name, *_):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] in UNUSED else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def load(use_deepspeed):
    if "TTS" not in sys.modules:
        from transformers import GenerationMixin, GPT2Model  # noqa: F401  (before it could find a stand-in)

        sys.meta_path.append(_Unused())
        sys.modules["TTS"] = types.ModuleType("TTS")  # its own asks for codecs
        sys.modules["TTS"].__path__ = list(importlib.machinery.PathFinder.find_spec("TTS").submodule_search_locations)
    from TTS.tts.configs.xtts_config import XttsConfig
    from TTS.tts.models.xtts import Xtts

    torch.manual_seed(0)
    config = XttsConfig()
    vars(config.model_args).update(gpt_num_audio_tokens=1026, gpt_start_audio_token=1024, gpt_stop_audio_token=1025)
    xtts = Xtts(config)
    vocabulary = {token: index for index, token in enumerate([*SPECIAL_TOKENS, *string.ascii_lowercase])}
    xtts.tokenizer.tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="[UNK]"))
    xtts.tokenizer.tokenizer.add_special_tokens(SPECIAL_TOKENS)
    xtts.tokenizer.preprocess_text = lambda text, language: text
    xtts.init_models()
    xtts.gpt.max_gen_mel_tokens = CODES
    xtts.gpt.mel_head.bias.data[1024:] = -1000  # so that it never stops early
    xtts.gpt.init_gpt_for_inference(kv_cache=True, use_deepspeed=use_deepspeed)
    xtts.gpt.eval(), xtts.hifigan_decoder.eval()
    return xtts.cuda()


def _arguments():
    return TEXT, "en", torch.randn(1, 32, 1024), torch.randn(1, 512, 1)


def time_inference(xtts):
    """Seconds for each code that `inference` generates, with the prompt's share."""
    generate, spent, codes = xtts.gpt.generate, [], []

    def timed(*given, **named):
        spent.append(seconds(lambda: codes.append(generate(*given, **named))))
        return codes[0]

    xtts.gpt.generate = timed
    xtts.inference(*_arguments())
    del xtts.gpt.generate
    return spent[0] / codes[0].shape[1]


def time_stream(xtts):
    """The same for all of `inference_stream`, with its vocoder."""
    return seconds(lambda: list(xtts.inference_stream(*_arguments()))) / CODES
