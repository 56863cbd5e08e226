// Everything that the kernels need from CUDA itself. The host emulation in tests/ replaces this file.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <atomic>
#include <cstring>

#include "geometry.h"

namespace tanhexp::cuda {

struct Float16 {
  static constexpr float kLargest = 0x1.ffcp15f;
  static TANHEXP_INLINE float low(uint32_t pair) { return __half2float(__ushort_as_half(pair & 0xffff)); }
  static TANHEXP_INLINE float high(uint32_t pair) { return __half2float(__ushort_as_half(pair >> 16)); }
  static TANHEXP_INLINE uint32_t pair(float low, float high) {
    const __half2_raw raw = __floats2half2_rn(low, high);
    return raw.x | uint32_t{raw.y} << 16;
  }
};

struct BFloat16 {
  static constexpr float kLargest = 0x1.fep127f;
  static TANHEXP_INLINE float low(uint32_t pair) { return __uint_as_float(pair << 16); }
  static TANHEXP_INLINE float high(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }
  static TANHEXP_INLINE uint32_t pair(float low, float high) {
    const __nv_bfloat162_raw raw = __floats2bfloat162_rn(low, high);
    return raw.x | uint32_t{raw.y} << 16;
  }
};

TANHEXP_INLINE float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TANHEXP_INLINE float approximate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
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

// Unlike fmin and fmax, this keeps a NaN.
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

// Beside the code for ragged packs, the compiler would split a plain assignment into a store for each word.
template <class Word, int kWords>
TANHEXP_INLINE void store_16_bytes(void* to, const Word (&words)[kWords]) {
  uint4 bits;
  static_assert(sizeof bits == sizeof words);
  memcpy(&bits, words, sizeof bits);
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)), "r"(bits.x),
               "r"(bits.y), "r"(bits.z), "r"(bits.w)
               : "memory");
}

TANHEXP_INLINE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <class Real>
TANHEXP_INLINE Real from_lane_above(Real value, int distance) {
  return __shfl_down_sync(0xffffffff, value, distance);
}

// The caller checks cudaGetLastError().
template <class... Arguments>
void launch(void (*kernel)(Arguments...), int64_t blocks, int threads, void* stream,
            const Arguments&... arguments) {
  kernel<<<static_cast<unsigned>(blocks), threads, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
}

// On the current device. The order of the sums depends on it, so unlike GPUs must not share an answer.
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
