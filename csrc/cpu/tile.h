// The CPU's inner loop: one pass over a contiguous run of elements in the arithmetic type.
// Storage types and layouts are the traversal's business, so each pass is compiled only twice.
#pragma once

#include "cpu/polynomial_math.h"
#include "passes.h"

namespace tanhexp::cpu {

constexpr int kMaxValues = NormInputGradient<false>::kValues;

// Small enough that a tile's buffers stay in the nearest caches.
template <class Real>
constexpr int64_t kTileSize = 4096 / sizeof(Real);

// The extra lanes keep neighbouring buffers from sharing cache sets.
template <class Real>
using Buffer = Real[kTileSize<Real> + Lanes<Real>::kSize];

template <class Real>
struct Tile {
  const Real* in[kMaxInputs];
  Real* out[kMaxOutputs];
  const Buffer<Real>* values;
  Buffer<Real>* sums;
  // Element i has its values and sums at (begin + i) & slot_mask: a slot per column, or with a mask
  // of 0 the same slots for every step.
  int64_t begin, slot_mask;
  int64_t count;  // Whole steps are read and written.
};

template <class Pass, class Real>
__attribute__((flatten)) void run_tile(const Tile<Real> tile) {
  using V = Lanes<Real>;
  for (int64_t i = 0; i < tile.count; i += V::kSize) {
    const int64_t slot = (tile.begin + i) & tile.slot_mask;
    V in[kMaxInputs], out[kMaxOutputs], values[kMaxValues], sums[kMaxSums];
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kInputs; ++k) in[k] = V::load(tile.in[k] + i);
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kValues; ++k) values[k] = V::load(tile.values[k] + slot);
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kSums; ++k) sums[k] = V::load(tile.sums[k] + slot);
    Pass::template apply<PolynomialMath<Real>>(in, values, out, sums);
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kOutputs; ++k) out[k].store(tile.out[k] + i);
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kSums; ++k) sums[k].store(tile.sums[k] + slot);
  }
}

}  // namespace tanhexp::cpu
