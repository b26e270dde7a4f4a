"""What we know of a body's modules, for as long as they do not change."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from .blocks import attends_plainly, has_fixed_frequencies, read_final_norm, read_layers
from .families import Family
from .stack import Stack, Unsupported
from .windows import windows_of

TRAIL_BYTES = 256  # for each module; see csrc/shims/fused_decoder/fingerprint.h


class Plan:
    """Either `stack` is set, or `rejection` says why not. It keeps no module and no weight alive."""

    def __init__(self, kernels: ModuleType, family: Family, body: Any) -> None:
        # Where these two are of a kind that the kernels lack, the model's own modules run around the stack.
        final_norm = read_final_norm(family, body)
        self.computes_rotary = has_fixed_frequencies(family, body)
        self._watched = [family.blocks, *[family.final_norm] * bool(final_norm), *["rotary_emb"] * self.computes_rotary]
        modules = [
            module for name, child in body.named_children() if name in self._watched for module in child.modules()
        ]
        self._kernels, self._trail = kernels, bytearray(TRAIL_BYTES * len(modules))
        self._classes: list[Any] = list({type(body), *map(type, modules)})
        self._state = self._state_of(body)
        self._config = {name: [*value] if type(value) is list else value for name, value in vars(body.config).items()}
        # While these live, no new setting can take the address of an old one.
        self._settings = [value for module in modules for value in vars(module).values() if type(value) in (int, float)]
        self.stack: Stack | None = None
        self.rejection = ""
        try:
            windows, self.longest_text = windows_of(family, body)
            layers = read_layers(family, body, windows)
            self.serves_prompts = attends_plainly(family, body)
            self.stack = Stack(kernels, layers, final_norm)
        except Unsupported as error:
            self.rejection = str(error)
        except (AttributeError, LookupError, TypeError) as error:
            self.rejection = f"it is not laid out as we know it ({error!r})"
        else:
            settings = [(layer.head_size, layer.scale, layer.window, layer.up.activation) for layer in layers]
            # What a comparison with the model's own step depends on, but for the weights.
            self.design = hash((self.stack.dtype, self.stack.device, frozenset(self._state[1]), *settings))

    def _state_of(self, body: Any) -> tuple[int, list[object]]:
        modules = tuple(map(body._modules.get, self._watched))
        return self._kernels.fingerprint(modules, self._trail), [kind.forward for kind in self._classes]

    def is_current(self, body: Any) -> bool:
        return self._state_of(body) == self._state and vars(body.config) == self._config
