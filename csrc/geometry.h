// The plain structs that cross from the tensor-aware code to the kernels.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define TANHEXP_INLINE __device__ __forceinline__
#define TANHEXP_UNROLL _Pragma("unroll")
#else
#define TANHEXP_INLINE inline __attribute__((always_inline))
#define TANHEXP_UNROLL _Pragma("GCC unroll 16")
#endif

namespace tanhexp {

// ops/list.h asserts that every pass fits these.
constexpr int kMaxInputs = 3;
constexpr int kMaxOutputs = 2;
constexpr int kMaxSums = 4;  // The totals that come of the sums have the same limit.

// A float32 sum of this many equal terms is still within 4e-6.
constexpr int64_t kMaxTerms = 256;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// One channel of one sample.
struct Channel {
  int64_t sample, index;
};

// Any tensor, in memory order, is `samples * outer` evenly spaced rows of `channels * inner` contiguous
// elements. Each sample's `outer` rows have values and sums of their own. Where a channel's sums span the
// whole batch, the batch is part of `outer` and there is one sample.
struct Geometry {
  int64_t outer, channels, inner, samples = 1;

  constexpr int64_t width() const { return channels * inner; }
  constexpr int64_t per_channel() const { return outer * inner; }
  constexpr int64_t elements() const { return samples * outer * width(); }
  // Counts through the channels of each sample in turn.
  constexpr int64_t position(Channel channel) const { return channel.sample * channels + channel.index; }
};

// A full-size tensor. An output that nobody asked for has no data.
struct Operand {
  void* data;
  int64_t pitch;  // Elements from one row to the next.
};

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64 };

constexpr int size_of(DType dtype) { return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2; }

// One value for each channel, or the same value for all of them.
struct ChannelValue {
  const char* data;
  int64_t byte_step;
  DType dtype;
  int size;  // Of an element in memory, or 0 if the value is `number`. A GPU tests this faster than `data`.
  double number;

  static ChannelValue in_memory(const void* data, int64_t step, DType dtype) {
    return {static_cast<const char*>(data), step * size_of(dtype), dtype, size_of(dtype), 0};
  }

  static ChannelValue constant(double number) { return {nullptr, 0, DType::kFloat64, 0, number}; }
};

// Where one result for each channel goes. An unwanted result has no data.
struct ChannelOutput {
  void* data;
  int64_t step;  // In elements.
  DType dtype;
};

// One of a pass's totals goes to either or both of these, at each channel's Geometry::position.
struct Total {
  void* wide;  // Dense, in the arithmetic type. Null if unwanted.
  ChannelOutput rounded;
};

// The memory that one pass runs over.
struct Problem {
  DType dtype;
  Geometry geometry;
  Operand inputs[kMaxInputs];
  Operand outputs[kMaxOutputs];
  Total totals[kMaxSums];
  int64_t group_size = 1;  // This many neighbouring channels share the values that a pass reads by group.
};

// Adds up a pass's totals further: over the samples, over the channels, or over each group of channels.
// `terms` is dense, and each channel of `shape` gets the sum of its terms, each times its column's weight.
// Terms that span several rows are columns of one sample, and have a weight of 1.
struct Fold {
  const void* terms;
  Geometry shape;
  ChannelValue weight;
  ChannelOutput result;
};

// Folds that do not depend on each other, and so can share a launch. A total has at most two.
struct Folds {
  static constexpr int kMost = 2 * kMaxSums;

  DType dtype;  // Of the terms: float32 or float64.
  int count;
  Fold of[kMost];
};

}  // namespace tanhexp
