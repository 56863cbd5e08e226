// One thread's walk over a slice of a strip. The walker feeds each tile to the pass's inner loop, directly
// or, for ragged ends and short spaced rows, through a buffer.
#pragma once

#include <cstring>
#include <utility>

#include "cpu/erased_pass.h"
#include "cpu/runs.h"
#include "cpu/strips.h"

namespace tanhexp::cpu {

template <class T>
void copy_rows(const T* from, int64_t from_pitch, T* to, int64_t to_pitch, const Region& region) {
  if (from_pitch == to_pitch) return void(std::copy_n(from, region.rows * region.width, to));
  for (int64_t row = 0; row < region.rows; ++row)
    std::copy_n(from + row * from_pitch, region.width, to + row * to_pitch);
}

template <class Format>
class Walker {
  using Stored = typename Format::Stored;
  using Real = typename Format::Real;
  using Slots = typename Format::Slots;

 public:
  Walker(const Problem& problem, const ErasedPass<Format>& pass, const Strips& strips)
      : problem_(problem), pass_(pass), strips_(strips) {}

  // Returns each of the pass's sums in turn, for all channels of the strip that starts at `first`.
  double* walk(Channel first, int64_t slice) {
    const int64_t previous_channels = std::exchange(channels_, strips_.channels_from(first));
    repeats_ = strips_.planes ? kStep : problem_.geometry.inner;
    slots_ = strips_.rows_per_tile * channels_ * repeats_;
    lay_out_values(first, /*as_wide_as_before=*/channels_ == previous_channels);
    std::fill_n(totals_, pass_.sums * channels_, 0.0);
    clear_sums();

    const int64_t tiles_per_fold = strips_.planes ? kMaxTerms * kStep / Format::kTileSize : kMaxTerms;
    const int64_t end = strips_.tiles * (slice + 1) / strips_.slices;
    int64_t tile = strips_.tiles * slice / strips_.slices;
    next_ = strips_.region(first, tile);
    while (tile < end) {
      for (const int64_t stop = std::min(end, tile + tiles_per_fold); tile < stop; ++tile) {
        run(std::exchange(next_, strips_.region(first, std::min(tile + 1, end - 1))));
      }
      fold_sums();
      if (tile < end) clear_sums();
    }
    return totals_;
  }

  // After a walk of a whole strip.
  void store_totals(Channel first) const {
    pass_.store_totals(first, channels_, sources_, place_in_span(first), totals_);
  }

 private:
  static constexpr int64_t kStep = Format::kStep;

  static int64_t whole_steps(int64_t count) { return ceil_div(count, kStep) * kStep; }

  // Reading has a cost for each call, so a span of channels is read at once and serves several strips.
  static constexpr int64_t kSpanChannels = 256, kSpanElements = 1 << 16;

  int64_t place_in_span(Channel channel) const { return problem_.geometry.position(channel) - span_start_; }

  void read_span(Channel first) {
    const Geometry& shape = problem_.geometry;
    const int64_t wanted =
        std::min({kSpanChannels, kSpanElements / shape.per_channel(), shape.channels - first.index});
    span_start_ = shape.position(first);
    span_size_ = repeats_ > 1 ? std::max(channels_, wanted) : channels_;
    pass_.read_sources(first, span_size_, sources_);
    pass_.derive_values(span_size_, sources_, repeats_ > 1 ? of_channels_ : values_);
    for (int k = 0; k < pass_.values && span_size_ > channels_; ++k) {
      is_uniform_[k] =
          std::memcmp(of_channels_[k], of_channels_[k] + 1, (span_size_ - 1) * sizeof(Real)) == 0;
    }
  }

  // A value that is the same all through the span, such as a fixed alpha, stays in its slots.
  void lay_out_values(Channel first, bool as_wide_as_before) {
    const bool in_span = place_in_span(first) > 0 && place_in_span(first) + channels_ <= span_size_;
    if (!in_span) read_span(first);
    for (int k = 0; k < pass_.values; ++k) {
      if (in_span && as_wide_as_before && is_uniform_[k]) continue;
      Real* values = values_[k];
      if (repeats_ > 1) spread_into_runs(of_channels_[k] + place_in_span(first), channels_, repeats_, values);
      repeat_start(values, channels_ * repeats_, slots_);
      std::fill(values + slots_, values + whole_steps(slots_), Real(0));
    }
  }

  void clear_sums() {
    for (int k = 0; k < pass_.sums; ++k) std::fill_n(sums_[k], whole_steps(slots_), Real(0));
  }

  void fold_sums() {
    for (int k = 0; k < pass_.sums; ++k) {
      for (const Real* row = sums_[k]; row < sums_[k] + slots_; row += channels_ * repeats_) {
        add_up_runs(row, channels_, repeats_, totals_ + k * channels_);
      }
    }
  }

  static bool is_contiguous(const Operand& operand, const Region& region) {
    return !operand.data || region.rows == 1 || operand.pitch == region.width;
  }

  static Stored* address(const Operand& operand, const Region& region) {
    return static_cast<Stored*>(operand.data) + region.row * operand.pitch + region.column;
  }

  // The whole steps of a contiguous region need no buffer; only what is left over does.
  void run(const Region& region) {
    const int64_t count = region.rows * region.width, whole = count - count % kStep;
    const auto contiguous = [&](const Operand& operand) { return is_contiguous(operand, region); };
    if (whole == 0 || whole == count ||
        !std::all_of(problem_.inputs, problem_.inputs + pass_.inputs, contiguous) ||
        !std::all_of(problem_.outputs, problem_.outputs + pass_.outputs, contiguous)) {
      return run_part(region, 0);
    }
    run_part({region.row, region.column, 1, whole}, 0);
    run_part({region.row, region.column + whole, 1, count - whole}, whole);
  }

  void run_part(const Region& region, int64_t begin) {
    const int64_t count = region.rows * region.width;
    Tile<Format> tile{{}, {}, {}, values_, sums_, begin, strips_.planes ? 0 : -1, count};
    const auto direct = [&](const Operand& t) { return count % kStep == 0 && is_contiguous(t, region); };
    // A last step may read on into the next strip of its row. Its spare lanes have slots that nobody adds up.
    const bool may_read_on = !strips_.planes && strips_.rows_per_tile == 1 && region.rows == 1 &&
                             region.column + whole_steps(count) <= problem_.geometry.width();
    for (int k = 0; k < pass_.inputs; ++k) {
      const Operand& input = problem_.inputs[k];
      tile.in[k] = may_read_on || direct(input) ? address(input, region) : buffered(k, region, begin);
      tile.next[k] = address(input, next_);
    }
    for (int k = 0; k < pass_.outputs; ++k) {
      const Operand& output = problem_.outputs[k];
      if (output.data) tile.out[k] = direct(output) ? address(output, region) : out_[k];
      tile.next[pass_.inputs + k] = output.data ? address(output, next_) : tile.next[0];
    }
    pass_.run_tile(tile);
    for (int k = 0; k < pass_.outputs; ++k) {
      const Operand& output = problem_.outputs[k];
      if (tile.out[k] == out_[k])
        copy_rows(out_[k], region.width, address(output, region), output.pitch, region);
    }
  }

  const Stored* buffered(int k, const Region& region, int64_t begin) {
    const Operand& input = problem_.inputs[k];
    copy_rows(address(input, region), input.pitch, in_[k], region.width, region);
    const int64_t count = region.rows * region.width, end = whole_steps(count);
    if (k != 0 || pass_.centre == kNoCentre) {
      std::fill(in_[k] + count, in_[k] + end, Stored(0));
    } else if (const Real* centres = values_[pass_.centre]; strips_.planes) {
      std::fill(in_[k] + count, in_[k] + end, Stored(padding_for<Format>(centres[0])));
    } else {
      for (int64_t i = count; i < end; ++i) in_[k][i] = padding_for<Format>(centres[begin + i]);
    }
    return in_[k];
  }

  const Problem& problem_;
  const ErasedPass<Format>& pass_;
  const Strips& strips_;
  int64_t channels_ = 0, repeats_, slots_;
  int64_t span_start_ = 0, span_size_ = 0;
  bool is_uniform_[kMaxValues] = {};
  Region next_;
  alignas(64) typename Format::template Buffer<Stored> in_[kMaxInputs], out_[kMaxOutputs];
  alignas(64) Slots sources_[kMaxSources], of_channels_[kMaxValues], values_[kMaxValues], sums_[kMaxSums];
  double totals_[Format::kTileSize * kMaxSums];
};

}  // namespace tanhexp::cpu
