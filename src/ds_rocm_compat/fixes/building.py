"""Fixes without which GPU ops do not build, or are wrong in what they all share."""

from ..ops import CORE, INFERENCE, OPS
from .edits import Flags, Patch, Rewrite, Translate
from .fix import GPU_OPS, Fix

WITHOUT_MATH_LIBRARIES = {
    "inference-without-blas": INFERENCE,
    "core-without-blas": CORE,
    "fp-quantizer-without-rand": "fp_quantizer",
    "random-ltd-without-blas": "random_ltd",
}
FIXES = (
    Fix(
        "compat-header",
        "Turns bf16 on, with the operators and conversions that HIP lacks; a launch that fails raises",
        "`undeclared identifier '__ll2bfloat16_rn'`, `multiple definition of ...`, or uninitialised output",
        GPU_OPS,
        [Flags(("-DBF16_AVAILABLE", "-include", "ds_rocm_compat/platform/compat.h"))],
        issue=7843,
    ),
    Fix(
        "warp-32",
        "Uses a logical warp of 32 on every arch, in host and device code",
        "`Tile size is either not a power of 2 or greater than the wavefront size`, or overrun shared memory",
        GPU_OPS,
        [Flags(("-DROCM_WAVEFRONT_SIZE=32",)), Rewrite("warp-32")],
        issue=5474,
    ),
    Fix(
        "hipblas-calls",
        "Takes the hipBLAS branch where the sources pass hipBLAS types to rocBLAS",
        "`cannot convert 'hipblasHandle_t' to 'rocblas_handle'`",
        GPU_OPS,
        [Rewrite("hipblas-calls")],
        issue=5474,
    ),
    Fix(
        "hipblas-types",
        "Names matrices' element types as HIP does, since hipBLAS 3 has dropped the name that hipify gives",
        "`unknown type name 'hipblasDatatype_t'` with ROCm 7",
        GPU_OPS,
        [Rewrite("hipblas-types")],
    ),
    Fix(
        "no-cuda-context",
        "Takes torch's current stream from a header that needs none of ROCm's math libraries",
        "`'hipsparse/hipsparse.h' file not found` with pip's ROCm",
        GPU_OPS,
        [Rewrite("no-cuda-context")],
    ),
    *(
        Fix(
            name,
            f"Builds {op} with HIP's headers alone",
            "`'hipblas/hipblas.h' file not found`, or the same of hipRAND, with pip's ROCm",
            (op,),
            [Rewrite(name)],
        )
        for name, op in WITHOUT_MATH_LIBRARIES.items()
    ),
    Fix(
        "hipblas-link",
        "Links hipBLAS",
        "`undefined symbol: hipblasDestroy`",
        [name for name, facts in OPS.items() if "hipblas" in facts.links],
        [Flags(link=("-Wl,--no-as-needed", "-lhipblas"))],
    ),
    Fix(
        "hiprand-link",
        "Links hipRAND",
        "`undefined symbol: hiprandCreateGenerator`",
        [name for name, facts in OPS.items() if "hiprand" in facts.links],
        [Flags(link=("-lhiprand",))],
        requires="hipblas-link",
    ),
    Fix(
        "hipify-names",
        "Translates the CUDA names that an older torch's hipify lacks",
        "`'cublasGemmAlgo_t' has not been declared`, `'cuda_bf16.h' file not found`",
        GPU_OPS,
        [
            Translate("cublasGemmAlgo_t", "hipblasGemmAlgo_t"),
            Translate("cuda_bf16.h", "hip/hip_bf16.h"),
            *(Translate(f"__nv_{name}", f"__hip_{name}") for name in ("bfloat16", "bfloat162")),
        ],
    ),
    Fix(
        "bf16-rounding",
        "Converts between integers and bf16 as NVIDIA does: one rounding, and saturation",
        "some integers convert to the wrong bf16",
        GPU_OPS,
        [Rewrite("bf16-rounding")],
    ),
    Fix(
        "half-infinities",
        "Makes the half-precision infinities from their bits",
        "fp16 minima and maxima start from +31744 and +64512, so that quantize returns zeros",
        GPU_OPS,
        [Rewrite("half-infinities")],
    ),
    Fix(
        "tensor-data",
        "Rewrites `Tensor.data<T>()` to `data_ptr<T>()`",
        "a log buried in deprecation warnings",
        GPU_OPS,
        [Rewrite("tensor-data")],
        issue=7843,
    ),
    Fix(
        "short-block-reduction",
        "Reduces over the threads that exist when a block is smaller than a warp",
        "quantize returns garbage for groups of 136 to 512",
        ("quantizer", CORE, INFERENCE),
        [Patch("short-block-reduction")],
    ),
)
