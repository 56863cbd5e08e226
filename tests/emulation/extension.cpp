// Replaces csrc/cpu/traversal.cpp in the emulated build, so that CPU tensors go through the CUDA kernels.

#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <mutex>

#include "cuda/context.h"
#include "fibers.h"
#include "kernel_traits.h"

// The tests reach these two through ctypes.
#pragma GCC visibility push(default)
extern "C" {
// So few that small tensors fill the GPU, and their threads take several steps.
int emulated_multiprocessors = 4;
int64_t emulated_launches() { return fibers::grids_run; }
}
#pragma GCC visibility pop

namespace tanhexp {
namespace {

std::mutex one_grid_at_a_time;

template <class... Work>
void emulate(const Work&... work) {
  const std::lock_guard lock(one_grid_at_a_time);
  c10::DataPtr scratch;  // From torch's allocator, so that the tests of memory count it.
  const auto allocate = [&scratch](size_t bytes) {
    scratch = c10::GetCPUAllocator()->allocate(bytes);
    // These bytes are NaNs, so that reading what no thread wrote shows.
    return std::memset(scratch.get(), 0xff, bytes);
  };
  cuda::run(work..., {nullptr, emulated_multiprocessors, allocate});
}

}  // namespace

const KernelTraits kCpuTraits = kCudaTraits;

void run_on_cpu(const AnyPass& pass, const Problem& problem) { emulate(pass, problem); }

void fold_on_cpu(const Folds& folds) { emulate(folds); }

}  // namespace tanhexp
