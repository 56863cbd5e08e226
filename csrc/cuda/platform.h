// Everything that the kernels need from CUDA itself. The host emulation in tests/ replaces this file.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <atomic>
#include <cstring>

#include "geometry.h"

// Unrolling a loop with no fixed count would cost registers and compile time.
#define TANHEXP_KEEP_LOOP _Pragma("unroll 1")

namespace tanhexp::cuda {

// Joining the two halves by shifts would cost three instructions on the newest GPUs.
template <class Pair>
TANHEXP_INLINE uint32_t bits_of(const Pair& pair) {
  uint32_t bits;
  static_assert(sizeof bits == sizeof pair);
  memcpy(&bits, &pair, sizeof bits);
  return bits;
}

struct Float16 {
  static constexpr DType kDType = DType::kFloat16;

  static TANHEXP_INLINE float low(uint32_t pair) { return __half2float(__ushort_as_half(pair & 0xffff)); }
  static TANHEXP_INLINE float high(uint32_t pair) { return __half2float(__ushort_as_half(pair >> 16)); }
  static TANHEXP_INLINE uint32_t pair(float low, float high) { return bits_of(__floats2half2_rn(low, high)); }
};

struct BFloat16 {
  static constexpr DType kDType = DType::kBFloat16;

  static TANHEXP_INLINE float low(uint32_t pair) { return __uint_as_float(pair << 16); }
  static TANHEXP_INLINE float high(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }
  static TANHEXP_INLINE uint32_t pair(float low, float high) {
    return bits_of(__floats2bfloat162_rn(low, high));
  }
};

TANHEXP_INLINE float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TANHEXP_INLINE float approximate_tanh(float x) {
#if __CUDA_ARCH__ >= 750
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return tanhf(x);
#endif
}

// Unlike fmin and fmax, this clamp keeps a NaN.
template <class Real>
TANHEXP_INLINE Real clamp_keeping_nan(Real x, Real low, Real high) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(Real) == 4) {
    asm("max.NaN.f32 %0, %0, %1; min.NaN.f32 %0, %0, %2;" : "+f"(x) : "f"(low), "f"(high));
    return x;
  }
#endif
  return x < low ? low : x > high ? high : x;
}

// The same clamp between -limit and limit, which newer GPUs do in one instruction.
TANHEXP_INLINE float clamp_magnitude_keeping_nan(float x, float limit) {
#if __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
#else
  return clamp_keeping_nan(x, -limit, limit);
#endif
}

// Tells the compiler that an address is in global memory, which a compiler cannot know of an integer.
template <class T>
TANHEXP_INLINE T& in_global_memory(uintptr_t address) {
  return *static_cast<T*>(__cvta_global_to_generic(address));
}

TANHEXP_INLINE uint64_t high_half_of_product(uint64_t a, uint64_t b) { return __umul64hi(a, b); }

// The same number, of which the compiler then knows nothing.
TANHEXP_INLINE int opaque(int number) {
  asm("" : "+r"(number));
  return number;
}

// The value of the thread that is `distance` further on in the warp.
template <class Real>
TANHEXP_INLINE Real shuffle_down(Real value, int distance) {
  return __shfl_down_sync(0xffffffff, value, distance);
}

// The caller checks cudaGetLastError().
template <class... Arguments>
void launch(void (*kernel)(Arguments...), int64_t blocks, int threads, void* stream,
            const Arguments&... arguments) {
  kernel<<<static_cast<unsigned>(blocks), threads, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
}

// How many blocks a multiprocessor runs at once. Cached per device, because the count fixes the order of the
// sums.
template <auto kKernel>
int resident_blocks(int threads) {
  static std::atomic<int> of_device[128];  // torch's device index is an int8_t.
  int device = 0;
  cudaGetDevice(&device);
  int blocks = of_device[device];
  if (blocks == 0) {
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kKernel, threads, 0);
    of_device[device] = blocks;
  }
  return blocks > 0 ? blocks : 1;
}

}  // namespace tanhexp::cuda
