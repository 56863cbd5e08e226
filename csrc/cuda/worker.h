// What a thread does with its packs, whichever kernel chose them.
#pragma once

#include "cuda/pack.h"
#include "cuda/walk.h"
#include "passes.h"

namespace tanhexp::cuda {

constexpr int kThreads = 256;
constexpr int kWarpSize = 32;

// Whether every full pack of the inputs, and of the outputs, can move in one instruction.
struct Alignment {
  bool inputs, outputs;
};

// Holds a set of values and sums for each lane, or with kSlots = 1 one set for the whole pack.
template <class Pass, class Format, int kLanes, int kSlots>
struct Worker {
  using Stored = typename Format::Stored;
  using Real = typename Format::Real;
  using Math = typename Format::template Math<(Pass::kSums > 0)>;
  using Packed = Pack<Format, kLanes>;

  Real values[kSlots][Pass::kValues];
  Real sums[kSlots][kMaxSums] = {};

  // Takes `count` whole, aligned packs, starting at `first`. In both loops, all of a round's loads are
  // issued before the first is used, to keep enough bytes in flight.
  template <int kPacks, class Walk>
  TANHEXP_INLINE void run_whole(const Problem& problem, const Site& first, Walk walk, int count) {
    const Stored* from[Pass::kInputs];
    Stored* to[kMaxOutputs];
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kInputs; ++k) from[k] = Packed::address(problem.inputs[k], first);
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kOutputs; ++k) to[k] = Packed::address(problem.outputs[k], first);

    for (; count > 0; count -= kPacks) {
      Packed in[kPacks][Pass::kInputs];
      bool wraps[kPacks];
      TANHEXP_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        wraps[p] = walk.next();
        TANHEXP_UNROLL
        for (int k = 0; k < Pass::kInputs; ++k) {
          if (p < count) in[p][k].load(from[k]);
          from[k] += walk.distance(problem.inputs[k].pitch, wraps[p]);
        }
      }
      // Fetching the next round's packs takes no registers.
      if (Walk::kPrefetches && kLanes > 1 && count >= 2 * kPacks) {
        TANHEXP_UNROLL
        for (int p = 0; p < kPacks; ++p) {
          TANHEXP_UNROLL
          for (int k = 0; k < Pass::kInputs; ++k) {
            prefetch_to_l2(from[k] + p * walk.distance(problem.inputs[k].pitch, false));
          }
        }
      }
      TANHEXP_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        if (p >= count) break;
        Real out[kMaxOutputs][kLanes];
        compute(in[p], out);
        TANHEXP_UNROLL
        for (int k = 0; k < Pass::kOutputs; ++k) {
          if (!problem.outputs[k].data) continue;
          Packed::rounded(out[k]).store(to[k]);
          to[k] += walk.distance(problem.outputs[k].pitch, wraps[p]);
        }
      }
    }
  }

  // Takes packs that may be ragged or unaligned.
  template <int kPacks>
  TANHEXP_INLINE void run(const Problem& problem, Alignment aligned, const Site (&sites)[kPacks]) {
    Packed in[kPacks][Pass::kInputs];
    TANHEXP_UNROLL
    for (int p = 0; p < kPacks; ++p) load(problem, aligned.inputs, sites[p], in[p]);
    TANHEXP_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      if (sites[p].begin >= sites[p].end) continue;
      Real out[kMaxOutputs][kLanes];
      compute(in[p], out);
      store(problem, aligned.outputs, sites[p], out);
    }
  }

 private:
  static TANHEXP_INLINE bool is_full(const Site& site) { return site.end - site.begin == kLanes; }

  TANHEXP_INLINE void load(const Problem& problem, bool aligned, const Site& site, Packed* in) const {
    if (aligned && is_full(site)) {
      TANHEXP_UNROLL
      for (int k = 0; k < Pass::kInputs; ++k) in[k].load(Packed::address(problem.inputs[k], site));
    } else if (site.begin < site.end) {
      Real padding[kLanes] = {};
      if constexpr (Pass::kSums > 0 && Pass::kCentre != kNoCentre) {
        TANHEXP_UNROLL
        for (int i = 0; i < kLanes; ++i) padding[i] = padding_for<Format>(values[i % kSlots][Pass::kCentre]);
      }
      TANHEXP_UNROLL
      for (int k = 0; k < Pass::kInputs; ++k) {
        in[k].load_lanes(Packed::address(problem.inputs[k], site), site,
                         k == 0 ? Packed::rounded(padding) : Packed{});
      }
    }
  }

  TANHEXP_INLINE void compute(const Packed* in, Real (*out)[kLanes]) {
    // A shared sum takes the pack as one term, which keeps its chain of roundings short.
    Real pack_sums[kMaxSums] = {};
    TANHEXP_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      Real lane_in[Pass::kInputs], lane_out[kMaxOutputs];
      TANHEXP_UNROLL
      for (int k = 0; k < Pass::kInputs; ++k) lane_in[k] = in[k][i];
      Real* lane_sums = kSlots == 1 ? pack_sums : sums[i % kSlots];
      Pass::template apply<Math>(lane_in, values[i % kSlots], lane_out, lane_sums);
      TANHEXP_UNROLL
      for (int k = 0; k < Pass::kOutputs; ++k) out[k][i] = lane_out[k];
    }
    if constexpr (kSlots == 1) {
      TANHEXP_UNROLL
      for (int k = 0; k < Pass::kSums; ++k) sums[0][k] += pack_sums[k];
    }
  }

  static TANHEXP_INLINE void store(const Problem& problem, bool aligned, const Site& site,
                                   Real (*out)[kLanes]) {
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kOutputs; ++k) {
      if (!problem.outputs[k].data) continue;
      const Packed pack = Packed::rounded(out[k]);
      auto* to = Packed::address(problem.outputs[k], site);
      if (aligned && is_full(site)) {
        pack.store(to);
      } else {
        pack.store_lanes(to, site);
      }
    }
  }
};

// Leaves the sums of each run of `width` threads, a power of two, with its first.
template <int kCount, class Real>
TANHEXP_INLINE void warp_sums(Real* sums, int width) {
  for (int distance = width / 2; distance > 0; distance /= 2) {
    TANHEXP_UNROLL
    for (int k = 0; k < kCount; ++k) sums[k] += from_lane_above(sums[k], distance);
  }
}

// A pass with sums walks from the end. It starts on what the previous kernel left in L2, and leaves
// there what the next one, BatchNorm's second pass for example, reads first.
template <class Pass>
TANHEXP_INLINE int64_t in_walking_order(int64_t i, int64_t count) {
  return Pass::kSums > 0 ? count - 1 - i : i;
}

// Of non-negative numbers. A GPU divides slowly, and most of these quotients are 0.
TANHEXP_INLINE int64_t quotient(int64_t a, int64_t b) {
  return a < b ? 0 : static_cast<int64_t>(static_cast<uint64_t>(a) / static_cast<uint64_t>(b));
}

// How many of a pack's lanes lie before a boundary that is `distance` elements from its first.
template <int kLanes>
TANHEXP_INLINE int lanes_before(int64_t distance) {
  return distance <= 0 ? 0 : distance >= kLanes ? kLanes : static_cast<int>(distance);
}

}  // namespace tanhexp::cuda
