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
constexpr int kMaxSums = 4;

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
};

// A full-size tensor. An output that nobody asked for has no data.
struct Operand {
  void* data;
  int64_t pitch;  // Elements from one row to the next.
};

// A number, a one-element tensor (step 0) or one value per channel, in the arithmetic type.
struct ChannelValue {
  const void* data;
  int64_t step;
  double number;

  template <class Real>
  TANHEXP_INLINE Real at(int64_t index) const {
    return data ? static_cast<const Real*>(data)[index * step] : static_cast<Real>(number);
  }
};

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64 };

// The memory that one pass runs over.
struct Problem {
  DType dtype;
  Geometry geometry;
  Operand inputs[kMaxInputs];
  Operand outputs[kMaxOutputs];
  void* totals[kMaxSums];  // Each is `samples` rows of `channels`, in the arithmetic type. Null if unwanted.
};

}  // namespace tanhexp
