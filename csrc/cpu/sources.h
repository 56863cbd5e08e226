// Reads the sources of a span of channels and writes their totals, each in its own dtype. With small planes
// this is as much work as the pass itself, so every loop here takes the whole span, and can be vectorised.
//
// A span is `count` channels from `first` on. A span lies in one sample, or is a number of whole samples.
#pragma once

#include "cpu/runs.h"
#include "cpu/tile.h"

namespace tanhexp::cpu {

// Calls `visitor` with a value of the dtype.
template <class Visitor>
void visit_dtype(DType dtype, const Visitor& visitor) {
  switch (dtype) {
    case DType::kFloat16:
      return visitor(at::Half());
    case DType::kBFloat16:
      return visitor(at::BFloat16());
    case DType::kFloat32:
      return visitor(float());
    case DType::kFloat64:
      return visitor(double());
  }
}

template <class From, class To>
void convert(const From* from, int64_t from_step, int64_t count, To* to, int64_t to_step) {
  if (from_step == 1 && to_step == 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = static_cast<To>(from[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * to_step] = static_cast<To>(from[i * from_step]);
  }
}

template <class Real>
void read_values(const ChannelValue& value, int64_t first, int64_t count, Real* to) {
  if (value.size == 0) return void(std::fill_n(to, count, static_cast<Real>(value.number)));
  visit_dtype(value.dtype, [&](auto element) {
    const auto* from = reinterpret_cast<const decltype(element)*>(value.data + first * value.byte_step);
    if (value.byte_step == 0) return void(std::fill_n(to, count, static_cast<Real>(*from)));
    convert(from, value.byte_step / int64_t{sizeof element}, count, to, 1);
  });
}

template <class Real>
void write_rounded(const Real* from, int64_t count, const ChannelOutput& output, int64_t first) {
  visit_dtype(output.dtype, [&](auto element) {
    convert(from, 1, count, static_cast<decltype(element)*>(output.data) + first * output.step, output.step);
  });
}

// The Reader of passes.h. Each source fills the next buffer.
template <class Format>
class SourceReader {
  using Real = typename Format::Real;

 public:
  SourceReader(const Problem& problem, Channel first, int64_t count, typename Format::Slots* sources)
      : problem_(problem),
        first_(first),
        count_(count),
        in_sample_(std::min(count, problem.geometry.channels)),
        next_(sources) {}

  __attribute__((noinline)) void channel(const ChannelValue& value) {
    Real* to = *next_++;
    const int64_t distinct = value.byte_step == 0 ? count_ : in_sample_;
    read_values(value, first_.index, distinct, to);
    repeat_start(to, distinct, count_);
  }

  __attribute__((noinline)) void group(const ChannelValue& value) {
    Real* to = *next_++;
    const int64_t position = problem_.geometry.position(first_), size = problem_.group_size;
    if (size == 1) return read_values(value, position, count_, to);
    // The span may start and end inside a group.
    const int64_t head = std::min(count_, size - position % size), whole = (count_ - head) / size;
    const int64_t done = head + whole * size;
    Real of_group[Format::kTileSize / 2 + 2];
    read_values(value, position / size, 1 + whole + (done < count_), of_group);
    spread_into_runs(of_group, 1, head, to);
    spread_into_runs(of_group + 1, whole, size, to + head);
    spread_into_runs(of_group + 1 + whole, done < count_, count_ - done, to + done);
  }

  __attribute__((noinline)) void element(int row_64ths, int inner_64ths) {
    Real* to = *next_++;
    const Geometry& shape = problem_.geometry;
    const int64_t sample_pitch = shape.outer * problem_.inputs[0].pitch;
    const auto* x = static_cast<const typename Format::Stored*>(problem_.inputs[0].data) +
                    first_.sample * sample_pitch + first_.index * shape.inner +
                    element_offset(problem_, row_64ths, inner_64ths);
    if (sample_pitch == shape.width()) return convert(x, shape.inner, count_, to, 1);
    for (int64_t sample = 0; sample * in_sample_ < count_; ++sample) {
      convert(x + sample * sample_pitch, shape.inner, in_sample_, to + sample * in_sample_, 1);
    }
  }

 private:
  const Problem& problem_;
  const Channel first_;
  const int64_t count_, in_sample_;
  typename Format::Slots* next_;
};

}  // namespace tanhexp::cpu
