// What a thread does with its packs, whichever kernel chose them.
#pragma once

#include "cuda/channels.h"
#include "cuda/pack.h"
#include "cuda/walk.h"

namespace tanhexp::cuda {

constexpr int kThreads = 256;
constexpr int kWarpSize = 32;

// A block's values, in shared memory. One thread works out each channel's values, into the slot of the
// thread's own index. After a barrier, any thread may fetch them.
template <class Pass, class Format>
struct SharedValues {
  using Real = typename Format::Real;

  // Neighbouring threads may fetch slots that are a pack apart. The gaps put those in different banks.
  static constexpr unsigned place(unsigned slot) { return slot + slot / kWarpSize; }

  Real of[Pass::kValues][kThreads + kThreads / kWarpSize];

  TANHEXP_INLINE void load(const Pass& pass, const DividedProblem& problem, Channel channel) {
    Real values[Pass::kValues];
    load_values<Format>(pass, problem, channel, values);
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kValues; ++k) of[k][place(threadIdx.x)] = values[k];
  }

  TANHEXP_INLINE void fetch(unsigned slot, Real* values) const {
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kValues; ++k) values[k] = of[k][place(slot)];
  }
};

// Holds a set of values and sums for each lane, or with kSlots = 1 one set for all the lanes.
template <class Pass, class Format, int kSlots>
struct Worker {
  using Real = typename Format::Real;
  using Math = typename Format::template Math<Pass::kHigherOrder>;

  Real values[kSlots][Pass::kValues];
  Real sums[kSlots][kMaxSums] = {};

  // Takes aligned packs of kLanes. All of a round's loads are issued before the first is used, to keep
  // enough bytes in flight. Without the test of has(0), the compiler would mix the loads with the arithmetic.
  template <int kLanes, class Walk>
  TANHEXP_INLINE void run(const Problem& problem, Walk walk) {
    using Packed = Pack<Format, kLanes>;
    constexpr int kPacks = Walk::kPacks;
    TANHEXP_KEEP_LOOP
    for (; !walk.done(); walk.next()) {
      Packed in[kPacks][Pass::kInputs];
      TANHEXP_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        TANHEXP_UNROLL
        for (int k = 0; k < Pass::kInputs; ++k) {
          const uintptr_t address = walk.address(k, p);
          if (walk.has(p)) in[p][k] = in_global_memory<Packed>(address);
        }
      }

      // Sums that the lanes share take a round as one term, which keeps their chain of roundings short.
      Real round_sums[kMaxSums] = {};
      TANHEXP_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        if (!walk.has(p)) break;
        Real out[kMaxOutputs][Packed::kWords * Packed::kPerWord] = {};
        TANHEXP_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          Real lane_in[Pass::kInputs], lane_out[kMaxOutputs];
          TANHEXP_UNROLL
          for (int k = 0; k < Pass::kInputs; ++k) lane_in[k] = in[p][k][i];
          Real* lane_sums = kSlots == 1 ? round_sums : sums[i % kSlots];
          Pass::template apply<Math>(lane_in, values[i % kSlots], lane_out, lane_sums);
          TANHEXP_UNROLL
          for (int k = 0; k < Pass::kOutputs; ++k) out[k][i] = lane_out[k];
        }
        TANHEXP_UNROLL
        for (int k = 0; k < Pass::kOutputs; ++k) {
          const uintptr_t address = walk.address(Pass::kInputs + k, p);
          if (problem.outputs[k].data) in_global_memory<Packed>(address) = Packed::rounded(out[k]);
        }
      }
      if constexpr (kSlots == 1) {
        TANHEXP_UNROLL
        for (int k = 0; k < Pass::kSums; ++k) sums[0][k] += round_sums[k];
      }
    }
  }
};

// Leaves the sums of each run of `width` threads, a power of two, with the first thread of the run.
template <int kCount, class Real>
TANHEXP_INLINE void warp_sums(Real* sums, int width) {
  TANHEXP_KEEP_LOOP
  for (int distance = width / 2; distance > 0; distance /= 2) {
    TANHEXP_UNROLL
    for (int k = 0; k < kCount; ++k) sums[k] += shuffle_down(sums[k], distance);
  }
}

// A pass with sums walks from the end. The pass then starts on what the previous kernel left in L2, and
// leaves there what the next kernel, such as BatchNorm's second pass, reads first.
template <class Pass>
constexpr bool kWalksBackwards = Pass::kSums > 0;

template <class Pass>
TANHEXP_INLINE int64_t in_walking_order(int64_t i, int64_t count) {
  return kWalksBackwards<Pass> ? count - 1 - i : i;
}

}  // namespace tanhexp::cuda
