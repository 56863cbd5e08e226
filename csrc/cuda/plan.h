// Launch decisions that the kernels share.
#pragma once

#include <algorithm>

#include "cuda/context.h"
#include "cuda/worker.h"

namespace tanhexp::cuda {

// Each pack in flight takes at least a register, and a copy of the pass's code.
constexpr int kMostPacksPerRound = 8;

// Kernels run in few waves of blocks, so a half-empty last wave would show in the time.
constexpr int64_t kLeastPercentBusy = 90;

// Limits on a thread's steps, which are rounds or rows.
struct StepsPerThread {
  int64_t fewest;        // Even if the GPU is not full.
  int64_t worth_set_up;  // With fewer steps, a thread spends most of its instructions before its first step.
  int64_t most;
};

// Into how many slices to cut each of `walks` walks of `steps` steps, when the GPU runs `capacity` slices
// at once. Each slice costs set-up, and may leave partial sums, so the slices are as few as fill the GPU
// evenly.
inline int64_t slices_for(int64_t walks, int64_t steps, int64_t capacity, StepsPerThread limits) {
  const int64_t fewest = ceil_div(steps, limits.most), most = ceil_div(steps, limits.fewest);
  for (int64_t waves = ceil_div(walks * fewest, capacity);; ++waves) {
    const int64_t slices = waves * capacity / walks, with_another_wave = (waves + 1) * capacity / walks;
    if (slices >= most) return most;
    const bool even = 100 * slices * walks >= kLeastPercentBusy * waves * capacity;
    if (even || with_another_wave * limits.worth_set_up > steps) return slices;
  }
}

// How many of a kernel's blocks the GPU runs at once.
template <auto kKernel>
int64_t block_capacity(const Context& context) {
  return int64_t{context.multiprocessors} * resident_blocks<kKernel>(kThreads);
}

// Leaves out the outputs that nobody asked for.
template <class Pass, class Predicate>
bool every_operand(const Problem& problem, const Predicate& predicate) {
  for (int k = 0; k < kOperands<Pass>; ++k) {
    if (operand<Pass>(problem, k).data && !predicate(operand<Pass>(problem, k))) return false;
  }
  return true;
}

// The lane of an aligned pack that holds a tensor's first element.
template <class Stored>
int first_lane(const Operand& tensor, int lanes) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(tensor.data) / sizeof(Stored) % lanes);
}

// Whether each element lies in the same lane of an aligned pack in every tensor.
template <class Pass, class Stored>
bool aligned_alike(const Problem& problem, int lanes) {
  const Operand& x = problem.inputs[0];
  const bool one_row = problem.geometry.samples * problem.geometry.outer == 1;
  return every_operand<Pass>(problem, [&](const Operand& tensor) {
    return first_lane<Stored>(tensor, lanes) == first_lane<Stored>(x, lanes) &&
           (one_row || (tensor.pitch - x.pitch) % lanes == 0);
  });
}

// Whether the tensors also all start on a pack boundary.
template <class Pass, class Stored>
bool aligned_from_start(const Problem& problem, int lanes) {
  return first_lane<Stored>(problem.inputs[0], lanes) == 0 && aligned_alike<Pass, Stored>(problem, lanes);
}

}  // namespace tanhexp::cuda
