// Last on the include path, for a ROCm with no thrust. torch's complex numbers name these, and no op of DeepSpeed's
// uses one. Nothing is defined, so code that did would not link.
#pragma once

namespace thrust {

template <typename T> struct complex {
    __host__ __device__ complex(T real, T imaginary);
    __host__ __device__ T real() const;
    __host__ __device__ T imag() const;
};

template <typename T> __host__ __device__ T abs(const complex<T>&);
template <typename T> __host__ __device__ complex<T> polar(const T&, const T&);
template <typename T, typename Power> __host__ __device__ complex<T> pow(const complex<T>&, const Power&);
template <typename T> __host__ __device__ complex<T> pow(const T&, const complex<T>&);

#define DS_ROCM_COMPAT_DECLARE(name) template <typename T> __host__ __device__ complex<T> name(const complex<T>&);
DS_ROCM_COMPAT_DECLARE(acos)
DS_ROCM_COMPAT_DECLARE(acosh)
DS_ROCM_COMPAT_DECLARE(asin)
DS_ROCM_COMPAT_DECLARE(asinh)
DS_ROCM_COMPAT_DECLARE(atan)
DS_ROCM_COMPAT_DECLARE(atanh)
DS_ROCM_COMPAT_DECLARE(cos)
DS_ROCM_COMPAT_DECLARE(cosh)
DS_ROCM_COMPAT_DECLARE(exp)
DS_ROCM_COMPAT_DECLARE(log)
DS_ROCM_COMPAT_DECLARE(log10)
DS_ROCM_COMPAT_DECLARE(proj)
DS_ROCM_COMPAT_DECLARE(sin)
DS_ROCM_COMPAT_DECLARE(sinh)
DS_ROCM_COMPAT_DECLARE(sqrt)
DS_ROCM_COMPAT_DECLARE(tan)
DS_ROCM_COMPAT_DECLARE(tanh)
#undef DS_ROCM_COMPAT_DECLARE

}  // namespace thrust
