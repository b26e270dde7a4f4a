// Products of whole matrices, on the matrix cores.
#pragma once

#include <hipblas/hipblas.h>
#include <pybind11/pybind11.h>

#include "call.h"

namespace ds_rocm_compat {

// A stack of matrices. Only a single one may have gaps.
struct Factor {
    const Tensor& tensor;
    bool transposed = false;
};

struct ProductShape {
    int64_t rows, inputs, outputs, stacked = 1;

    // The GPU ends such a product before torch has dispatched the next. For longer ones, torch may know a better library.
    bool is_brief() const
    {
        return rows && inputs && outputs && stacked && inputs * outputs <= 1 << 26 && 1e-9 * rows * inputs * outputs * stacked < 16;
    }
};

// Set to torch's stream and workspace. The C++ name for it needs three more of ROCm's libraries, and differs between releases.
inline hipblasHandle_t torchs_blas_handle()
{
    static PyObject* function = nullptr;  // no guard, which could wait with the GIL held
    if (!function) function = pybind11::object(pybind11::module_::import("torch._C").attr("_cuda_getCurrentBlasHandle")).release().ptr();
    return static_cast<hipblasHandle_t>(PyLong_AsVoidPtr(pybind11::handle(function)().ptr()));
}

// Torch sets its handle up anew for each use, which takes a sixth of a brief product's time. Ours serves the default stream alone:
// no graph captures that, and one workspace is enough for it. The GIL guards the table.
inline hipblasHandle_t blas_handle(c10::DeviceIndex device)
{
    if (stream() || at::globalContext().deterministicAlgorithms()) return torchs_blas_handle();
    static hipblasHandle_t handles[std::numeric_limits<c10::DeviceIndex>::max() + 1];
    if (!handles[device]) {
        hipblasHandle_t made;
        const hipblasStatus_t status = hipblasCreate(&made);
        TORCH_CHECK(status == HIPBLAS_STATUS_SUCCESS, "hipBLAS cannot start (status ", int(status), "); the GPU's memory may be full");
        handles[device] = made;
    }
    return handles[device];
}

// output = left . right. The output is contiguous.
inline void multiply_matrices(const Tensor& output, const Factor& left, const Factor& right, const ProductShape& s)
{
    if (!s.is_brief() || output.numel() > INT32_MAX || !left.tensor.is_contiguous() || !right.tensor.is_contiguous()) {
        const auto stack = [&](const Factor& f, int64_t rows, int64_t columns) {
            return f.transposed ? f.tensor.view({s.stacked, columns, rows}).mT() : f.tensor.view({s.stacked, rows, columns});
        };
        Tensor sums = stack({output}, s.rows, s.outputs);
        at::bmm_out(sums, stack(left, s.rows, s.inputs), stack(right, s.inputs, s.outputs));
        return;
    }
    // BLAS lays matrices out by column, so it sees each one transposed, and the factors swap.
    const hipDataType type = output.scalar_type() == at::kFloat ? HIP_R_32F : output.scalar_type() == at::kHalf ? HIP_R_16F : HIP_R_16BF;
    const auto operation = [](const Factor& f) { return f.transposed ? HIPBLAS_OP_T : HIPBLAS_OP_N; };
    const int right_width = right.transposed ? s.inputs : s.outputs, left_width = left.transposed ? s.rows : s.inputs;
    const float one = 1, zero = 0;
    const hipblasHandle_t handle = blas_handle(output.device().index());
    const hipblasStatus_t status =
        s.stacked == 1 ? hipblasGemmEx(handle, operation(right), operation(left), s.outputs, s.rows, s.inputs, &one, data(right.tensor),
                                       type, right_width, data(left.tensor), type, left_width, &zero, data(output), type, s.outputs,
                                       HIPBLAS_COMPUTE_32F, HIPBLAS_GEMM_DEFAULT)
                       : hipblasGemmStridedBatchedEx(handle, operation(right), operation(left), s.outputs, s.rows, s.inputs, &one,
                                                     data(right.tensor), type, right_width, s.inputs * s.outputs, data(left.tensor), type,
                                                     left_width, s.rows * s.inputs, &zero, data(output), type, s.outputs,
                                                     s.rows * s.outputs, s.stacked, HIPBLAS_COMPUTE_32F, HIPBLAS_GEMM_DEFAULT);
    TORCH_CHECK(status == HIPBLAS_STATUS_SUCCESS, "a hipBLAS product failed with status ", int(status));
}

}  // namespace ds_rocm_compat
