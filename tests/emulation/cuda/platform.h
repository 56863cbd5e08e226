// Stands in for csrc/cuda/platform.h on the host. Each CUDA thread is a fiber, which runs until it
// meets a barrier or a shuffle. Running far ahead of its neighbours is how a missing barrier shows.
#pragma once

#include <ucontext.h>

#include <bit>
#include <cassert>
#include <cmath>
#include <cstring>
#include <functional>
#include <vector>

#include "geometry.h"

#define __global__
#define __shared__ static
#define __launch_bounds__(...)

inline struct {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;
inline ucontext_t scheduler, fibers[1024];
inline std::function<void()> kernel_call;

// Only whole warps may return while others wait.
inline unsigned waiting;
inline void __syncthreads() {
  ++waiting;
  swapcontext(&fibers[threadIdx.x], &scheduler);
}

namespace tanhexp::cuda {

struct Float16 {
  static constexpr float kLargest = 0x1.ffcp15f;
  static float low(uint32_t pair) { return std::bit_cast<_Float16>(uint16_t(pair)); }
  static float high(uint32_t pair) { return low(pair >> 16); }
  static uint32_t round(float x) { return std::bit_cast<uint16_t>(_Float16(x)); }
  static uint32_t pair(float low, float high) { return round(low) | round(high) << 16; }
};

struct BFloat16 {
  static constexpr float kLargest = 0x1.fep127f;
  static float low(uint32_t pair) { return std::bit_cast<float>(pair << 16); }
  static float high(uint32_t pair) { return low(pair >> 16); }
  static uint32_t round(float x) { return (std::bit_cast<uint32_t>(x) + 0x8000) >> 16; }
  static uint32_t pair(float low, float high) { return round(low) | round(high) << 16; }
};

inline void store_16_bytes(void* to, const void* words) {
  assert(reinterpret_cast<uintptr_t>(to) % 16 == 0);
  std::memcpy(to, words, 16);
}

inline void prefetch_to_l2(const void* address) { (void)*static_cast<const volatile char*>(address); }
inline float approximate_exp2(float x) { return std::exp2(x); }
inline float approximate_reciprocal(float x) { return 1 / x; }
inline float approximate_tanh(float x) { return std::tanh(x) * (1 - 1.1e-5f); }  // The hardware's worst.

template <class Real>
Real clamp_keeping_nan(Real x, Real low, Real high) {
  return x < low ? low : x > high ? high : x;
}

template <class Real>
Real from_lane_above(Real value, int distance) {
  static Real posted[1024];
  posted[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x % 32 + distance < 32) value = posted[threadIdx.x + distance];
  __syncthreads();
  return value;
}

inline void run_block() {
  static char stacks[1024][1 << 15];
  static std::vector<bool> done;
  done.assign(blockDim.x, false);
  for (unsigned t = 0; t < blockDim.x; ++t) {
    getcontext(&fibers[t]);
    fibers[t].uc_stack = {stacks[t], 0, sizeof stacks[t]};
    fibers[t].uc_link = &scheduler;
    makecontext(&fibers[t], [] { kernel_call(), done[threadIdx.x] = true; }, 0);
  }
  do {
    waiting = 0;
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
      if (!done[threadIdx.x]) swapcontext(&scheduler, &fibers[threadIdx.x]);
    }
    assert(waiting % 32 == 0);
  } while (waiting > 0);
}

template <class... Arguments>
void launch(void (*kernel)(Arguments...), int64_t blocks, int threads, void*, const Arguments&... arguments) {
  assert(blocks > 0 && blocks < int64_t{1} << 31 && threads <= 1024);
  kernel_call = [&] { kernel(arguments...); };
  gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block();
}

template <auto kKernel>
int resident_blocks(int) {
  return 2;
}

}  // namespace tanhexp::cuda
