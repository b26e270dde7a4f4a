"""The arguments with which functions.py calls each function, in fp16."""

from typing import NamedTuple

import torch

from ds_rocm_compat.ops import CORE, INFERENCE

NONE, EPSILON, HEAD = torch.empty(1), 1e-5, 64
LONGEST = 8500  # text that stock's workspace has room for
CALLS = []


class Size(NamedTuple):
    rows: int
    width: int

    @property
    def is_small(self):
        return self.rows < 100

    @property
    def heads(self):
        return self.width // HEAD

    @property
    def text(self):
        """A batch and a length, for functions of whole texts."""
        return (1, 16 * self.rows) if self.is_small else (8, self.rows // 128 * 16)

    def __str__(self):
        return f"{self.rows} x {self.width}"

    def x(self, factor=1):
        return normal(1, self.rows, factor * self.width)

    def matrix(self, factor=1):
        return self.x(factor)[0]

    def vector(self, factor=1):
        return normal(factor * self.width)

    def weight(self, inputs=1, outputs=1):
        return normal(inputs * self.width, outputs * self.width) / (inputs * self.width) ** 0.5


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def integers(low, high, *shape, dtype=torch.int8):
    return torch.randint(low, high, shape, device="cuda").to(dtype)


def add(op, function, arguments, label="", prime=lambda module, size, given: None):
    """`prime` runs before each round, untimed."""

    def make(module, size):
        if op == INFERENCE:
            module.allocate_workspace_fp16(size.width, size.heads, 1, 1, 1, 1, False, 1, LONGEST, 1)
        given = arguments(module, size)
        return given, lambda: prime(module, size, given)

    CALLS.append((op, function, label, make))


def add_all(op, rows):
    for function, arguments in rows.items():
        name, _, label = function.partition(" ")
        add(op, name, lambda module, size, arguments=arguments: arguments(size), label and f" ({label})")


def scores(s):
    return normal(s.text[0], s.heads // 4, s.text[1], s.text[1])


def by_head(s, tokens=None):
    return normal(s.text[0], s.heads // 4, tokens or s.text[1], 40)


def mlp(s, up=4):
    return s.weight(1, up), s.weight(4, 1)


def int8(s):
    return integers(-127, 128, s.width, s.width), torch.full((8,), 1e-3, device="cuda")


add_all(
    INFERENCE,
    {
        "layer_norm": lambda s: (s.x(), s.vector(), s.vector(), EPSILON),
        "_layer_norm_residual": lambda s: (s.x(), s.vector(), s.x(), s.vector(), s.vector(), EPSILON),
        "layer_norm_residual_store_pre_ln_res": lambda s: (s.x(), s.vector(), s.x(), s.vector(), s.vector(), EPSILON),
        "rms_norm": lambda s: (s.x(), s.vector(), EPSILON),
        "pre_rms_norm": lambda s: (s.x(), s.x(), s.vector(), EPSILON),
        **{f"bias_{name}_fp16": lambda s: (s.x(4), s.vector(4)) for name in ("add", "gelu", "relu")},
        "bias_residual_fp16": lambda s: (s.x(), s.x(), s.vector()),
        "gated_activation": lambda s: (s.x(8), s.vector(8), 4),
        "residual_add_bias_fp16": lambda s: (s.x(), s.x(), s.x(), s.vector(), s.vector(), 1, True, True, True),
        "_vector_add": lambda s: (s.x(), s.x(), 0.5),
        "moe_res_matmul": lambda s: (s.x(), s.vector(2) / 4, s.x()),
        "softmax_fp16 causal": lambda s: (scores(s), NONE, NONE, True, False, False, 0, False, 1.0, 0, 1),
        "softmax_fp16 masked": lambda s: (
            scores(s),
            normal(s.text[0], 1, 1, s.text[1]),
            NONE,
            False,
            False,
            False,
            0,
            False,
            1.0,
            0,
            1,
        ),
        "vector_matmul_fp16": lambda s: (s.x(), s.weight(), False, NONE, False, False),
        "vector_matmul_fp16 transposed": lambda s: (s.x(), s.weight(), False, NONE, False, True),
        "vector_matmul_fp16 int8": lambda s: (s.x(), (pair := int8(s))[0], False, pair[1], True, False),
        "qkv_gemm_fp16": lambda s: (
            s.x(),
            s.weight(1, 3),
            NONE,
            s.vector(3),
            s.vector(),
            s.vector(),
            EPSILON,
            True,
            False,
            False,
        ),
        "rms_qkv_gemm_fp16": lambda s: (s.x(), s.weight(1, 3), NONE, s.vector(), EPSILON, False, False),
        "mlp_gemm_fp16": lambda s: (
            *(s.x(), s.x(), s.vector(), *mlp(s), s.vector(4), s.vector(), s.vector()),
            *(EPSILON, True, True, NONE, NONE, False, 1, False),
        ),
        "rms_mlp_gemm_fp16": lambda s: (
            s.x() / 64,
            s.x(),
            s.weight(1, 4),
            s.weight(2, 1),
            s.vector(),
            EPSILON,
            NONE,
            NONE,
            False,
            4,
            False,
        ),
        "fused_gemm_gelu_fp16": lambda s: (
            s.x(),
            s.weight(1, 4),
            NONE,
            s.vector(4),
            s.weight(4, 1),
            NONE,
            False,
            False,
        ),
        "linear_layer_fp16": lambda s: (s.x(), s.weight(1, 3), s.vector(3), True, False, s.heads, False, 1e4),
        "linear_layer_fp16 by head": lambda s: (s.x(), s.weight(1, 3), s.vector(3), True, True, s.heads, False, 1e4),
        "dequantize_fp16": lambda s: (*int8(s), 8),
        "einsum_sec_sm_ecm_fp16": lambda s: (normal(s.rows, 8, 16), s.matrix()),
        "add_padding_fp16": lambda s: (by_head(s), by_head(s, 77), by_head(s, 77)),
        "pad_transform_fp16": lambda s: (
            normal(*s.text, 320),
            normal(s.text[0], 76, 320),
            normal(s.text[0], 76, 320),
            8,
            True,
        ),
        "apply_rotary_pos_emb": lambda s: (s.x(), normal(1, LONGEST, s.width), HEAD, 0, s.heads, True, 1e4),
    },
)


def context(module, size, tokens, rotary):
    given = [
        normal(1, tokens, 3 * size.width),
        NONE,
        HEAD if rotary else -1,
        rotary,
        False,
        size.heads,
        -1,
        HEAD**-0.25,
    ]
    given += [True, False, 0, True, 0, 1, NONE, 1e4]
    return given + [tokens > 1, None, None] * ("arg16" in module.softmax_context_fp16.__doc__)


def fill_cache(keys, rotary):
    return lambda module, size, given: module.softmax_context_fp16(*context(module, size, keys, rotary))


for _rotary in (False, True):
    _style = ", rotary" * _rotary
    add(
        INFERENCE,
        "softmax_context_fp16",
        lambda m, s, r=_rotary: context(m, s, s.text[0] * s.text[1] // 2, r),
        f" (prompt{_style})",
    )
    for _keys in (100, 4000):
        add(
            INFERENCE,
            "softmax_context_fp16",
            lambda m, s, r=_rotary: context(m, s, 1, r),
            f" (one token, {_keys} keys{_style})",
            fill_cache(_keys, _rotary),
        )

add_all(
    CORE,
    {
        "layer_norm": lambda s: (s.matrix(), s.matrix(), s.vector(), s.vector(), EPSILON),
        "post_layer_norm": lambda s: (s.matrix(), s.matrix(), s.matrix(), s.vector(), s.vector(), EPSILON),
        "pre_layer_norm": lambda s: (*(s.matrix() for _ in range(4)), s.vector(), s.vector(), EPSILON),
        "rms_norm": lambda s: (s.matrix(), s.matrix(), s.vector(), EPSILON),
        "rms_pre_norm": lambda s: (*(s.matrix() for _ in range(4)), s.vector(), EPSILON),
        "bias_activation": lambda s: (s.matrix(4), s.vector(4), 0),
        "gated_activation": lambda s: (s.matrix(4), s.matrix(8), None, 5),
        "blas_linear": lambda s: (s.matrix(3), s.matrix(), s.weight(3, 1)),
        "blas_4d_matmul": lambda s: tuple(normal(s.text[0], s.heads, HEAD, HEAD) for _ in range(3)),
    },
)


def codes(s, factor=1):
    return integers(-128, 128, factor * 8 * s.rows * s.width), normal(factor * 8 * s.rows, 1, dtype=torch.float32)


def unsigned(s, bits):
    return (
        integers(0, 256, 32 * s.rows, s.width // 8 * bits // 8, dtype=torch.uint8),
        normal(32 * s.rows) + 20,
        normal(32 * s.rows),
    )


for _function, _arguments in {
    "quantize": lambda m, s: (s.matrix(8), 8 * s.rows, 8, m.Symmetric),
    "dequantize": lambda m, s: (*codes(s), 8 * s.rows, 8, m.Symmetric),
    "dequantize_fp32": lambda m, s: (*codes(s), 8 * s.rows, 8, m.Symmetric),
    "dequantize_int4_to_half_experimental": lambda m, s: (*unsigned(s, 4), 32 * s.rows, s.width // 8),
    "dequantize_int8_to_half_experimental": lambda m, s: (*unsigned(s, 8), 32 * s.rows, s.width // 8),
    "swizzle_quant": lambda m, s: (s.matrix(8), 8 * s.rows, 8, m.Symmetric, 1, 2, 4),
    "quantized_reduction": lambda m, s: (*codes(s, 2), 16 * s.rows, 8 * s.rows, 8, m.Symmetric, 2),
    # Releases before 0.20 have these too.
    "loco_swizzle_quant": lambda m, s: (s.matrix(8), s.matrix(8) / 64, 0.8, 8 * s.rows, 8, m.Symmetric, 1, 2, 4),
    "loco_quantized_reduction": lambda m, s: (
        *codes(s, 2),
        s.matrix(8),
        0.8,
        16 * s.rows,
        8 * s.rows,
        8,
        m.Symmetric,
        2,
    ),
    **{
        f"ds_{name}_fp16": lambda m, s: (s.matrix(), s.rows, 8)
        for name in "quantize quantize_asym sr_quantize sr_quantize_asym".split()
    },
}.items():
    add("quantizer", _function, _arguments)


def float_codes(s):
    return torch.zeros(8 * s.rows, s.width // 8 + 4, dtype=torch.uint8, device="cuda")


add_all(
    "fp_quantizer",
    {
        "quantize": lambda s: (float_codes(s), s.matrix(), s.width // 8, 0, 8, 3),
        "dequantize": lambda s: (s.matrix(), float_codes(s), s.width // 8, 3, 4),
    },
)


def kept(s, layers=1, ordered=True):
    chosen = torch.rand(layers, *s.text, device="cuda").argsort()[..., : s.text[1] // 2].int()
    return (chosen.sort().values if ordered else chosen).contiguous()


def square_mask(s):
    return normal(s.text[0], 1, s.text[1], s.text[1])


add_all(
    "random_ltd",
    {
        "token_sort_": lambda s: (kept(s, 12, ordered=False), s.text[1]),
        "token_gather": lambda s: (normal(*s.text, s.width), kept(s)[0], True),
        "token_scatter_": lambda s: (
            normal(*s.text, s.width),
            normal(s.text[0], s.text[1] // 2, s.width),
            kept(s)[0],
            True,
        ),
        "mask_gather_bert": lambda s: (square_mask(s), kept(s)),
        "mask_gather_gpt": lambda s: (square_mask(s), s.text[1] // 2),
    },
)


def image(s):
    return normal(1, s.rows, 4, s.width).permute(0, 3, 1, 2)


add_all(
    "spatial_inference",
    {
        "nhwc_bias_add": lambda s: (image(s), s.vector()),
        "nhwc_bias_add_add": lambda s: (image(s), s.vector(), image(s)),
        "nhwc_bias_add_bias_add": lambda s: (image(s), s.vector(), image(s), s.vector()),
    },
)


def states(s, kinds):
    """Of a model with 48 tensors."""
    lists = [[normal(s.rows * s.width // 16, dtype=torch.float32).abs() for _ in range(48)] for _ in range(kinds)]
    return 65536, torch.zeros(1, dtype=torch.int32, device="cuda"), lists


def lamb(s):
    parameter, first, second, gradient = (s.matrix().float().abs() for _ in range(4))
    return parameter, torch.empty(0), first, second, gradient, 1e-3, 0.9, 0.99, 10.0, 0.01, 1e-8, 1.0, 3, 1, 1, 0.01


add_all("fused_adam", {"multi_tensor_adam": lambda s: (*states(s, 4), 1e-3, 0.9, 0.99, 1e-8, 3, 1, 1, 0.01)})
add_all("fused_lion", {"multi_tensor_lion": lambda s: (*states(s, 3), 1e-3, 0.9, 0.99, 3, 0.01)})
add_all("fused_lamb", {"lamb": lamb})


def training_layer(module, s):
    width, (batch, tokens) = 1024, (max(s.text[0], 2), min(s.text[1] // 128 + 1, 3) * 128)
    module.create_transformer_layer_fp16(0, batch, width, 16, 4 * width, 0.0, 0.0, EPSILON, 7, True, *[False] * 5)
    weights = []
    for shape in ((3 * width, width), (width, width), (width,), (4 * width, width), (width, 4 * width), (width,)):
        weights += [normal(*shape) / shape[-1] ** 0.5, normal(shape[0]) / 8]
    return 0, normal(batch, tokens, width), normal(batch, 1, 1, tokens), *weights, True, True, False, False, False


def training_layer_backward(module, s):
    _, x, mask, *weights = given = training_layer(module, s)
    return 0, torch.randn_like(x), *module.forward_fp16(*given), x, mask, *weights[:12]


add("transformer", "forward_fp16", training_layer)
add("transformer", "backward_fp16", training_layer_backward)
