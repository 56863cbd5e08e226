// Runs a CUDA grid on the host. Each thread is a fiber, which runs until it meets a barrier or a shuffle.
// Running far ahead of its neighbours is how a missing barrier shows.
#pragma once

#include <ucontext.h>

#include <cassert>
#include <cstdint>
#include <functional>
#include <vector>

struct Dimensions {
  unsigned x;
};
inline Dimensions threadIdx, blockIdx, blockDim, gridDim;

namespace fibers {

constexpr int kMostThreads = 1024;

inline ucontext_t scheduler, contexts[kMostThreads];
inline std::function<void()> kernel;
inline std::vector<bool> done;
inline unsigned waiting, barriers_passed;
inline bool running;

inline void run_block() {
  static char stacks[kMostThreads][1 << 15];
  done.assign(blockDim.x, false);
  for (unsigned t = 0; t < blockDim.x; ++t) {
    if (!contexts[t].uc_link) getcontext(&contexts[t]);
    contexts[t].uc_stack = {stacks[t], 0, sizeof stacks[t]};
    contexts[t].uc_link = &scheduler;
    makecontext(&contexts[t], [] { kernel(), done[threadIdx.x] = true; }, 0);
  }
  running = true;
  for (barriers_passed = 0;; ++barriers_passed) {
    waiting = 0;
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
      if (!done[threadIdx.x]) swapcontext(&scheduler, &contexts[threadIdx.x]);
    }
    if (waiting == 0) break;
    assert(waiting == blockDim.x);
  }
  running = false;
}

// If the first block meets no barrier, the others run as plain calls, which is much quicker.
inline void run_grid(const std::function<void()>& call, int64_t blocks, int threads) {
  assert(blocks > 0 && blocks < int64_t{1} << 31 && threads <= kMostThreads && threads % 32 == 0);
  kernel = call;
  gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (blockIdx.x == 0 || barriers_passed > 0) {
      run_block();
    } else {
      for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) kernel();
    }
  }
}

}  // namespace fibers

inline void __syncthreads() {
  assert(fibers::running);
  ++fibers::waiting;
  swapcontext(&fibers::contexts[threadIdx.x], &fibers::scheduler);
}
