// Reads a channel's sources and writes its totals, each in its own dtype.
#pragma once

#include "cuda/divisor.h"
#include "passes.h"

namespace tanhexp::cuda {

// A problem, with the divisors that lead from a column to its channel and its group.
struct DividedProblem : Problem {
  Divisor by_inner, by_channels, by_group_size;

  explicit DividedProblem(const Problem& problem)
      : Problem(problem),
        by_inner(geometry.inner),
        by_channels(geometry.channels),
        by_group_size(group_size) {}

  // The inverse of Geometry::position.
  TANHEXP_INLINE Channel channel_at(int64_t position) const {
    const auto [sample, index] = by_channels.divide(position);
    return {sample, index};
  }
};

// A value of any dtype, as it came from memory. Converting it at once would make the thread wait for this
// load before it issues the next.
template <class Real>
struct LoadedValue {
  DType dtype;
  uint32_t half;
  float single;
  double wide;

  static TANHEXP_INLINE LoadedValue from(const ChannelValue& value, int64_t index) {
    LoadedValue loaded{value.dtype, 0, 0, value.number};
    const uintptr_t address = reinterpret_cast<uintptr_t>(value.data) + index * value.byte_step;
    if (value.size == 2) loaded.half = in_global_memory<const uint16_t>(address);
    if (value.size == 4) loaded.single = in_global_memory<const float>(address);
    if (value.size == 8) loaded.wide = in_global_memory<const double>(address);
    return loaded;
  }

  TANHEXP_INLINE Real converted() const {
    Real value = single;
    if (dtype == DType::kFloat16) value = Float16::low(half);
    if (dtype == DType::kBFloat16) value = BFloat16::low(half);
    if (dtype == DType::kFloat64) value = static_cast<Real>(wide);
    return value;
  }
};

// The Reader of passes.h, for one channel.
template <class Format, int kSources>
class SourceReader {
  using Real = typename Format::Real;

 public:
  TANHEXP_INLINE SourceReader(const DividedProblem& problem, Channel channel)
      : problem_(problem), channel_(channel) {}

  TANHEXP_INLINE void channel(const ChannelValue& value) { add(value, channel_.index); }

  TANHEXP_INLINE void group(const ChannelValue& value) {
    add(value, problem_.by_group_size.divide(problem_.geometry.position(channel_)).quotient);
  }

  TANHEXP_INLINE void element(int row_64ths, int inner_64ths) {
    const Geometry& shape = problem_.geometry;
    const Operand& x = problem_.inputs[0];
    const int64_t start = channel_.sample * shape.outer * x.pitch + channel_.index * shape.inner;
    constexpr int kSize = sizeof(typename Format::Stored);
    add({static_cast<const char*>(x.data), kSize, Format::kDType, kSize},
        start + element_offset(problem_, row_64ths, inner_64ths));
  }

  TANHEXP_INLINE void convert(Real* sources) const {
    TANHEXP_UNROLL
    for (int k = 0; k < kSources; ++k) sources[k] = loaded_[k].converted();
  }

 private:
  TANHEXP_INLINE void add(const ChannelValue& value, int64_t index) {
    loaded_[count_++] = LoadedValue<Real>::from(value, index);
  }

  const DividedProblem& problem_;
  const Channel channel_;
  LoadedValue<Real> loaded_[kSources];
  int count_ = 0;
};

// The compiler drops the loads of the sources that the caller does not use.
template <class Format, class Pass, class Real>
TANHEXP_INLINE void read_sources(const Pass& pass, const DividedProblem& problem, Channel channel,
                                 Real* sources) {
  SourceReader<Format, Pass::kSources> reader(problem, channel);
  pass.read(reader);
  reader.convert(sources);
}

template <class Format, class Pass, class Real>
TANHEXP_INLINE void load_values(const Pass& pass, const DividedProblem& problem, Channel channel,
                                Real* values) {
  Real sources[Pass::kSources];
  read_sources<Format>(pass, problem, channel, sources);
  pass.derive(sources, values);
}

template <class Real>
TANHEXP_INLINE void store_rounded(const ChannelOutput& output, int64_t index, Real value) {
  const int64_t at = index * output.step;
  const float single = static_cast<float>(value);
  if (output.dtype == DType::kFloat64) {
    static_cast<double*>(output.data)[at] = value;
  } else if (output.dtype == DType::kFloat32) {
    static_cast<float*>(output.data)[at] = single;
  } else {
    const uint32_t pair =
        output.dtype == DType::kFloat16 ? Float16::pair(single, 0) : BFloat16::pair(single, 0);
    static_cast<uint16_t*>(output.data)[at] = static_cast<uint16_t>(pair);
  }
}

// Finishes the complete sums of the channel at `position`, and stores the totals.
template <class Format, class Pass, class Sum>
TANHEXP_INLINE void store_totals(const Pass& pass, const DividedProblem& problem, int64_t position,
                                 const Sum* sums) {
  using Real = typename Format::Real;
  Real sources[Pass::kSources];
  read_sources<Format>(pass, problem, problem.channel_at(position), sources);
  double totals[Pass::kTotals];
  TANHEXP_UNROLL
  for (int k = 0; k < Pass::kSums; ++k) totals[k] = sums[k];
  pass.finish(problem.geometry, sources, totals);
  TANHEXP_UNROLL
  for (int k = 0; k < Pass::kTotals; ++k) {
    const Total& total = problem.totals[k];
    if (total.wide) static_cast<Real*>(total.wide)[position] = static_cast<Real>(totals[k]);
    if (total.rounded.data) store_rounded(total.rounded, position, static_cast<Real>(totals[k]));
  }
}

}  // namespace tanhexp::cuda
