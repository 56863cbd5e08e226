// Stands in for csrc/cuda/platform.h, so that the launch logic runs on the host. No kernel runs.
#pragma once

#include "geometry.h"

#define __global__
#define __shared__
#define __launch_bounds__(...)
#define TANHEXP_KEEP_LOOP

inline struct {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

inline void __syncthreads() {}

namespace tanhexp::cuda {

// The walks need these two.
inline uint64_t high_half_of_product(uint64_t a, uint64_t b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

inline int opaque(int number) { return number; }

// These only let the kernels compile.
struct Float16 {
  static constexpr DType kDType = DType::kFloat16;

  static float low(uint32_t) { __builtin_trap(); }
  static float high(uint32_t) { __builtin_trap(); }
  static uint32_t pair(float, float) { __builtin_trap(); }
};

struct BFloat16 : Float16 {
  static constexpr DType kDType = DType::kBFloat16;
};

inline float approximate_exp2(float) { __builtin_trap(); }
inline float approximate_tanh(float) { __builtin_trap(); }
inline float clamp_magnitude_keeping_nan(float, float) { __builtin_trap(); }

template <class Real>
Real clamp_keeping_nan(Real, Real, Real) {
  __builtin_trap();
}

template <class T>
T& in_global_memory(uintptr_t) {
  __builtin_trap();
}

template <class Real>
Real shuffle_down(Real, int) {
  __builtin_trap();
}

// plans.cpp defines these two.
template <class... Arguments>
void launch(void (*kernel)(Arguments...), int64_t blocks, int threads, void*, const Arguments&... arguments);

template <auto kKernel>
int resident_blocks(int threads);

}  // namespace tanhexp::cuda
