"""A peer: a decoder written by hand in the manner of gpt-fast, compiled by torch and replayed as one graph.

It has random weights of its own, no biases, a cache of fixed size, and no mask or end tokens.
"""

import torch
import torch._inductor.config
import torch.nn.functional as F

from ds_rocm_compat.cli.timing import SAMPLING, seconds


class CompiledLoop:
    def __init__(self, config, dtype, work):
        torch._inductor.config.coordinate_descent_tuning = True
        self.work, self.dtype, self.is_gpt2 = work, dtype, config.model_type == "gpt2"
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.kv_heads, self.size = getattr(config, "num_key_value_heads", self.heads), width // self.heads
        inner = 4 * width if self.is_gpt2 else config.intermediate_size
        slots = -(-(work.prompt + work.tokens) // 256) * 256
        shapes = {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.size, width),
            "out": (width, width),
            "down": (width, inner),
            **dict.fromkeys(("up",) if self.is_gpt2 else ("up", "gate"), (inner, width)),
            **dict.fromkeys(("first_gain", "second_gain"), (width,)),
            **dict.fromkeys(("keys", "values"), (self.kv_heads, slots, self.size)),
        }
        self.layers = [
            {name: self.random(*shape) for name, shape in shapes.items()} for _ in range(config.num_hidden_layers)
        ]
        self.table, self.head = self.random(config.vocab_size, width), self.random(config.vocab_size, width)
        self.angles, self.slots = self.random(slots, 2, self.size // 2), torch.arange(slots, device="cuda")
        self.token, self.position = torch.tensor([5], device="cuda"), torch.tensor([work.prompt], device="cuda")
        self.seen = torch.zeros(config.vocab_size, dtype=torch.bool, device="cuda")
        self.layer, self.sample = (
            torch.compile(part, fullgraph=True, dynamic=False) for part in (self.layer, self.sample)
        )
        for _ in range(3):
            self.step()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.step()

    def random(self, *shape):
        return torch.randn(*shape, device="cuda", dtype=self.dtype) * 0.02

    def normed(self, x, gain):
        x = x.float()
        x = x - x.mean(-1, keepdim=True) if self.is_gpt2 else x
        return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5)).to(self.dtype) * (1 + gain)

    def rotated(self, heads, position):
        if self.is_gpt2:
            return heads
        (cos, sin), (first, second) = self.angles[position][0], heads.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def layer(self, x, weights, position):
        heads = F.linear(self.normed(x, weights["first_gain"]), weights["qkv"]).view(-1, 1, self.size)
        queries, key, value = heads.split([self.heads, self.kv_heads, self.kv_heads])
        weights["keys"][:, position], weights["values"][:, position] = self.rotated(key, position), value
        queries = self.rotated(queries, position).view(self.kv_heads, -1, 1, self.size).float()
        scores = (queries * weights["keys"][:, None].float()).sum(-1) * self.size**-0.5
        shares = (scores + torch.where(self.slots <= position, 0.0, -1e30)).softmax(-1)
        attended = (shares[..., None] * weights["values"][:, None].float()).sum(2).to(self.dtype)
        x = x + F.linear(attended.view(1, -1), weights["out"])
        normed = self.normed(x, weights["second_gain"])
        up = F.linear(normed, weights["up"])
        inner = F.gelu(up, approximate="tanh") if self.is_gpt2 else F.silu(F.linear(normed, weights["gate"])) * up
        return x + F.linear(inner, weights["down"])

    def sample(self, x, seen):
        scores, penalty = (
            F.linear(self.normed(x, self.layers[0]["first_gain"]), self.head).float()[0],
            SAMPLING["repetition_penalty"],
        )
        scores = torch.where(seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
        top, tokens = (scores / SAMPLING["temperature"]).topk(SAMPLING["top_k"])
        shares = top.softmax(-1)
        shares = torch.where(shares.cumsum(-1) - shares < SAMPLING["top_p"], shares, 0)
        return tokens.gather(0, (shares / torch.empty_like(shares).exponential_()).argmax()[None])

    def step(self):
        x = self.table[self.token]
        for weights in self.layers:
            x = self.layer(x, weights, self.position)
        self.token.copy_(self.sample(x, self.seen))
        self.seen.index_fill_(0, self.token, True)
        self.position.add_(1)

    def time(self):
        """Seconds for each token."""

        def generate():
            self.position.fill_(self.work.prompt)
            for _ in range(self.work.tokens):
                self.graph.replay()
                self.token.item()  # to look for the end of the text

        return seconds(generate) / self.work.tokens
