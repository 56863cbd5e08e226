// The CPU's inner loop: one pass over a contiguous run of elements. Layouts are the traversal's business.
#pragma once

#include <ATen/OpMathType.h>

#include "cpu/half_math.h"
#include "ops/list.h"

namespace tanhexp::cpu {

template <class T>
struct Format {
  using Stored = T;
  using Real = at::opmath_type<T>;

  static inline const Real kLargest = std::numeric_limits<Stored>::max();
  static constexpr int64_t kStep = Lanes<Real>::kSize;
  // Small enough that a tile's buffers stay in the nearest caches.
  static constexpr int64_t kTileSize = 4096 / sizeof(Real);

  // The extra step keeps neighbouring buffers from sharing cache sets, and gives runs.h room to overshoot.
  template <class Element>
  using Buffer = Element[kTileSize + kStep];
  using Slots = Buffer<Real>;

  static Real widen(Stored value) { return value; }
};

template <class Format>
struct Tile {
  const typename Format::Stored* in[kMaxInputs];
  typename Format::Stored* out[kMaxOutputs];
  // The next tile's inputs and outputs, which are fetched while this one computes.
  const typename Format::Stored* next[kMaxInputs + kMaxOutputs];
  const typename Format::Slots* values;
  typename Format::Slots* sums;
  // Element i has its values and sums at (begin + i) & slot_mask: a slot per column, or with a mask
  // of 0 the same slots for every step.
  int64_t begin, slot_mask;
  int64_t count;  // Whole steps are read and written.
};

// The gradients of alpha and a are sums of multiples of s, where a small error common to all terms shows.
template <class Pass>
constexpr bool kNeedsFullPrecision = Pass::kHigherOrder;

template <class Fused>
constexpr bool kNeedsFullPrecision<Backward<Fused, /*kLearns=*/true>> = true;

template <class Pass, class Format>
__attribute__((flatten)) void run_tile(const Tile<Format> tile) {
  using V = Lanes<typename Format::Real>;
  constexpr int kStoredSize = sizeof(typename Format::Stored), kCacheLine = 64 / kStoredSize;
  using Math = std::conditional_t<kStoredSize == 2 && !kNeedsFullPrecision<Pass>, HalfMath,
                                  PolynomialMath<typename Format::Real>>;
  for (int64_t i = 0; i < tile.count; i += V::kSize) {
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kInputs + Pass::kOutputs; ++k) {
      for (int line = 0; line < V::kSize; line += kCacheLine)
        __builtin_prefetch(tile.next[k] + i + line, 0, 2);
    }
    const int64_t slot = (tile.begin + i) & tile.slot_mask;
    V in[kMaxInputs], out[kMaxOutputs], values[kMaxValues], sums[kMaxSums];
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kInputs; ++k) in[k] = V::load(tile.in[k] + i);
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kValues; ++k) values[k] = V::load(tile.values[k] + slot);
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kSums; ++k) sums[k] = V::load(tile.sums[k] + slot);
    Pass::template apply<Math>(in, values, out, sums);
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kOutputs; ++k) {
      if (tile.out[k]) out[k].store(tile.out[k] + i);
    }
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kSums; ++k) sums[k].store(tile.sums[k] + slot);
  }
}

}  // namespace tanhexp::cpu
