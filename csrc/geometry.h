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

constexpr int kMaxInputs = 3;
constexpr int kMaxOutputs = 2;
constexpr int kMaxSums = 4;

// A float32 sum of this many equal terms is still within 4e-6.
constexpr int64_t kMaxTerms = 256;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Any tensor, in memory order, is `outer` rows of `channels * inner` contiguous elements.
struct Geometry {
  int64_t outer, channels, inner;

  constexpr int64_t width() const { return channels * inner; }
  constexpr int64_t per_channel() const { return outer * inner; }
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
  TANHEXP_INLINE Real at(int64_t channel) const {
    return data ? static_cast<const Real*>(data)[channel * step] : static_cast<Real>(number);
  }
};

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64 };
enum class Stage { kForward, kBackward, kLearningBackward, kNormDxFromGrad, kNormDxFromDz, kMoments };
enum class Fusion { kNone, kBias, kGate, kNorm, kNormResidual };

// One pass over memory. passes.h says what each stage reads, writes and sums.
struct Problem {
  Stage stage;
  Fusion fusion;
  DType dtype;
  Geometry geometry;
  Operand inputs[kMaxInputs];
  Operand outputs[kMaxOutputs];
  void* totals[kMaxSums];  // One value per channel, in the arithmetic type. Null if unwanted.
  ChannelValue alpha, a, bias, weight, mean, var, dbias, dweight;
  double eps, momentum;
  void* running_mean;
  void* running_var;
};

}  // namespace tanhexp
