// Stands in for csrc/cuda/platform.h on the host.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "fibers.h"
#include "geometry.h"

#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define TANHEXP_KEEP_LOOP

namespace tanhexp::cuda {

struct Float16 {
  static constexpr DType kDType = DType::kFloat16;

  static float low(uint32_t pair) { return std::bit_cast<_Float16>(uint16_t(pair)); }
  static float high(uint32_t pair) { return low(pair >> 16); }
  static uint32_t round(float x) { return std::bit_cast<uint16_t>(_Float16(x)); }
  static uint32_t pair(float low, float high) { return round(low) | round(high) << 16; }
};

struct BFloat16 {
  static constexpr DType kDType = DType::kBFloat16;

  static float low(uint32_t pair) { return std::bit_cast<float>(pair << 16); }
  static float high(uint32_t pair) { return low(pair >> 16); }
  static uint32_t pair(float low, float high) { return round(low) | round(high) << 16; }

  // To nearest, and ties to even.
  static uint32_t round(float x) {
    const uint32_t bits = std::bit_cast<uint32_t>(x);
    return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// Each approximate instruction is always as wrong as the hardware is at its worst: too large (1), too
// small (-1), or either, by a hash of its argument (0).
inline int exp2_direction, tanh_direction;

inline double with_error(double exact, double relative_error, int direction, float argument) {
  if (direction == 0) direction = std::bit_cast<uint32_t>(argument) * 2654435761u >> 31 ? 1 : -1;
  return exact * (1 + direction * relative_error);
}

// Within 2 ulp. A subnormal result is flushed to zero. The PTX manual's table for ex2 gives exactly 1 at 0.
inline float approximate_exp2(float x) {
  if (x == 0) return 1;
  const float result = with_error(std::exp2(double{x}), 0x1p-22, exp2_direction, x);
  return result < std::numeric_limits<float>::min() ? 0 : result;
}

// The error is the largest over all inputs, measured on Turing:
// https://forums.developer.nvidia.com/t/hardware-accelerated-tanh-on-turing/173291
// The result never passes 1, and is exactly 1 where tanh rounds to it.
inline float approximate_tanh(float x) {
  const double exact = std::tanh(double{x});
  if (std::abs(static_cast<float>(exact)) == 1) return exact;
  return std::clamp(with_error(exact, 1.113e-5, tanh_direction, x), -1.0, 1.0);
}

template <class Real>
Real clamp_keeping_nan(Real x, Real low, Real high) {
  return std::clamp(x, low, high);
}

inline float clamp_magnitude_keeping_nan(float x, float limit) { return std::clamp(x, -limit, limit); }

template <class T>
T& in_global_memory(uintptr_t address) {
  assert(address % sizeof(T) == 0);
  return *reinterpret_cast<T*>(address);
}

inline uint64_t high_half_of_product(uint64_t a, uint64_t b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

inline int opaque(int number) { return number; }

// Shuffles take turns at two sets of values, so that none is overwritten before it is read.
template <class Real>
Real shuffle_down(Real value, int distance) {
  static Real posted[2][fibers::kMostThreads];
  Real* values = posted[fibers::barriers_passed % 2];
  values[threadIdx.x] = value;
  __syncthreads();
  return threadIdx.x % 32 + distance < 32 ? values[threadIdx.x + distance] : value;
}

template <class... Arguments>
void launch(void (*kernel)(Arguments...), int64_t blocks, int threads, void*, const Arguments&... arguments) {
  static_assert((sizeof(Arguments) + ...) <= 4096, "CUDA's limit on a kernel's arguments");
  fibers::run_grid([&] { kernel(arguments...); }, blocks, threads);
}

template <auto kKernel>
int resident_blocks(int) {
  return 2;
}

}  // namespace tanhexp::cuda
