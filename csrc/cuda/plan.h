// Launch decisions that the kernels share.
#pragma once

#include <algorithm>

#include "cuda/worker.h"

namespace tanhexp::cuda {

// Into how many slices to cut each of `strips` walks of `steps` steps, when the GPU runs `capacity`
// slices at once. A pass with no sums takes about `steps_wanted` steps in each slice. One with sums
// takes as few slices as fill the GPU evenly, since each slice leaves partial sums behind.
template <class Pass>
int64_t slices_for(int64_t strips, int64_t steps, int64_t capacity, int unroll, int64_t steps_wanted) {
  const int64_t most = ceil_div(steps, unroll);
  if (Pass::kSums == 0) return std::min(most, std::max(ceil_div(steps, steps_wanted), capacity / strips));
  const int64_t fewest = ceil_div(steps, kMaxTerms);
  for (int64_t waves = ceil_div(strips * fewest, capacity);; ++waves) {
    const int64_t slices = waves * capacity / strips;
    if (slices >= most) return most;
    if (10 * slices * strips >= 9 * waves * capacity) return slices;
  }
}

template <class Pass, class Predicate>
bool any_operand(const Problem& problem, const Predicate& predicate) {
  return std::any_of(problem.inputs, problem.inputs + Pass::kInputs, predicate) ||
         std::any_of(problem.outputs, problem.outputs + Pass::kOutputs, predicate);
}

template <class Stored>
int64_t element_index(const void* data) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(data) / sizeof(Stored));
}

// Packs follow the output's alignment, since unaligned stores cost more than unaligned loads.
template <class Stored, int kLanes>
int phase_of(const Problem& problem) {
  const Operand& leader = problem.outputs[0].data ? problem.outputs[0] : problem.inputs[0];
  return element_index<Stored>(leader.data) % kLanes;
}

// Packs start where a dense tensor's index plus `phase` is a multiple of kLanes.
template <class Pass, class Stored, int kLanes>
Alignment alignment_of(const Problem& problem, int64_t dense_pitch, int phase) {
  const auto aligned = [&](const Operand& operand) {
    return !operand.data || (element_index<Stored>(operand.data) % kLanes == phase &&
                             (operand.pitch - dense_pitch) % kLanes == 0);
  };
  return {std::all_of(problem.inputs, problem.inputs + Pass::kInputs, aligned),
          std::all_of(problem.outputs, problem.outputs + Pass::kOutputs, aligned)};
}

}  // namespace tanhexp::cuda
