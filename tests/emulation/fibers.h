// Runs a CUDA grid on the host. Each thread is a fiber, which runs until it meets a barrier or a shuffle.
// A fiber runs far ahead of its neighbours, which is how a missing barrier shows.
#pragma once

#include <ucontext.h>

#include <cassert>
#include <cstdint>
#include <functional>

struct Dimensions {
  unsigned x;
};
inline Dimensions threadIdx, blockIdx, blockDim, gridDim;

namespace fibers {

constexpr int kMostThreads = 1024;
// With a power of two, the tops of all the stacks would compete for the same cache lines.
constexpr int kStackBytes = (1 << 15) + 448;

struct Fiber {
  void* jump_buffer[5];
  bool has_paused, is_done;
  ucontext_t context;
};

inline Fiber scheduler, of_thread[kMostThreads];
inline std::function<void()> kernel;
inline unsigned waiting, barriers_passed;
inline int64_t grids_run;

// swapcontext makes a system call, which would take most of the time. Only AddressSanitizer needs it.
#if defined(__SANITIZE_ADDRESS__) || defined(__clang__)
inline void switch_fibers(Fiber& from, Fiber& to) { swapcontext(&from.context, &to.context); }
#else
__attribute__((noinline)) inline void resume(Fiber& fiber) {
  if (fiber.has_paused) __builtin_longjmp(fiber.jump_buffer, 1);
  setcontext(&fiber.context);
}

__attribute__((noipa)) inline void switch_fibers(Fiber& from, Fiber& to) {
  from.has_paused = true;
  if (__builtin_setjmp(from.jump_buffer) == 0) resume(to);
}
#endif

// A fiber is made once, and then serves the same thread of every block.
inline void serve_blocks() {
  for (Fiber& self = of_thread[threadIdx.x];; switch_fibers(self, scheduler)) {
    kernel();
    self.is_done = true;
  }
}

inline void prepare_fiber(unsigned thread) {
  alignas(64) static char stacks[kMostThreads][kStackBytes];
  ucontext_t& context = of_thread[thread].context;
  if (context.uc_stack.ss_size == 0) {
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[thread];
    context.uc_stack.ss_size = kStackBytes;
    makecontext(&context, serve_blocks, 0);
  }
  of_thread[thread].is_done = false;
}

inline void run_block() {
  for (unsigned thread = 0; thread < blockDim.x; ++thread) prepare_fiber(thread);
  for (barriers_passed = 0;; ++barriers_passed) {
    waiting = 0;
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
      if (!of_thread[threadIdx.x].is_done) switch_fibers(scheduler, of_thread[threadIdx.x]);
    }
    if (waiting == 0) break;
    assert(waiting == blockDim.x);
  }
}

inline void run_grid(const std::function<void()>& call, int64_t blocks, int threads) {
  assert(blocks > 0 && blocks < int64_t{1} << 31 && threads <= kMostThreads && threads % 32 == 0);
  ++grids_run;
  kernel = call;
  gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block();
}

}  // namespace fibers

inline void __syncthreads() {
  ++fibers::waiting;
  fibers::switch_fibers(fibers::of_thread[threadIdx.x], fibers::scheduler);
}
