// Runs a pass on the CPU: threads take tasks, and feed each tile to the pass's inner loop, directly
// or, for halves and ragged ends, through a buffer.

#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>

#include "cpu/strips.h"
#include "cpu/tile.h"
#include "layout.h"

namespace tanhexp {
namespace cpu {
namespace {

template <class T>
struct Format {
  using Stored = T;
  using Real = at::opmath_type<T>;
  static Real widen(T value) { return value; }
};

// A pass with its type erased, so that the traversal is compiled once for each dtype.
template <class Real>
struct ErasedPass {
  int inputs, outputs, values, sums;
  void (*run_tile)(Tile<Real>);
  void (*load_channels)(const Problem&, int64_t first, int64_t count, Buffer<Real>* values);
  Real (*padding)(Real);
  void (*store_totals)(const Problem&, int64_t channel, double* sums);
};

template <class Format, class Pass, class Real = typename Format::Real>
ErasedPass<Real> erase(Pass) {
  const auto load_channels = [](const Problem& problem, int64_t first, int64_t count, Buffer<Real>* values) {
    const Problem local = problem;  // The stores below cannot alias a copy.
    for (int64_t c = 0; c < count; ++c) {
      Real loaded[Pass::kValues];
      Pass::template load_channel<Format>(local, first + c, loaded);
      for (int k = 0; k < Pass::kValues; ++k) values[k][c] = loaded[k];
    }
  };
  ErasedPass<Real> erased{Pass::kInputs,
                          Pass::kOutputs,
                          Pass::kValues,
                          Pass::kSums,
                          run_tile<Pass, Real>,
                          load_channels,
                          Pass::template padding<Real>};
  if constexpr (Pass::kSums > 0) erased.store_totals = store_totals<Pass, Format>;
  return erased;
}

// Subnormal numbers take a slow microcode path on many x86 CPUs, and the left tail is full of them.
class FlushSubnormals {
#ifdef __SSE2__
 public:
  FlushSubnormals() { __builtin_ia32_ldmxcsr(saved_ | kFlushResults | kFlushOperands); }
  ~FlushSubnormals() { __builtin_ia32_ldmxcsr(saved_); }

 private:
  static constexpr unsigned kFlushResults = 0x8000, kFlushOperands = 0x40;
  const unsigned saved_ = __builtin_ia32_stmxcsr();
#endif
};

template <class From, class To>
void copy_rows(const From* from, int64_t from_pitch, To* to, int64_t to_pitch, int64_t rows, int64_t width) {
  if (from_pitch == width && to_pitch == width) width *= std::exchange(rows, 1);
  for (int64_t row = 0; row < rows; ++row, from += from_pitch, to += to_pitch) {
    if constexpr (std::is_same_v<From, To>) {
      std::copy_n(from, width, to);
    } else {
      at::vec::convert(from, to, width);
    }
  }
}

// One thread's buffers, and its walk over one slice of a strip.
template <class Stored, class Real = at::opmath_type<Stored>>
class Walker {
 public:
  Walker(const Problem& problem, const ErasedPass<Real>& pass, const Strips& strips)
      : problem_(problem), pass_(pass), strips_(strips) {}

  // Returns kMaxSums sums for each of the strip's channels.
  double* walk(int64_t strip, int64_t slice) {
    channels_ = strips_.channels_in(strip);
    repeats_ = strips_.planes ? kStep : problem_.geometry.inner;
    slots_ = strips_.rows_per_tile * channels_ * repeats_;
    lay_out_values(strips_.first_channel(strip));
    if (pass_.sums > 0) std::fill_n(totals_, channels_ * kMaxSums, 0.0);
    clear_sums();

    const int64_t tiles_per_fold = strips_.planes ? kMaxTerms * kStep / kTileSize<Real> : kMaxTerms;
    const int64_t end = strips_.tiles * (slice + 1) / strips_.slices;
    for (int64_t tile = strips_.tiles * slice / strips_.slices; tile < end;) {
      for (const int64_t stop = std::min(end, tile + tiles_per_fold); tile < stop; ++tile) {
        run(strips_.region(strip, tile));
      }
      fold_sums();
      if (tile < end) clear_sums();
    }
    return totals_;
  }

 private:
  static constexpr int64_t kStep = Lanes<Real>::kSize;
  static constexpr bool kNeedsConversion = !std::is_same_v<Stored, Real>;
  // A float32 sum of this many equal terms is still within 4e-6.
  static constexpr int64_t kMaxTerms = 256;

  static int64_t whole_steps(int64_t count) { return ceil_div(count, kStep) * kStep; }

  void lay_out_values(int64_t first_channel) {
    pass_.load_channels(problem_, first_channel, channels_, values_);
    const int64_t width = channels_ * repeats_;
    for (int k = 0; k < pass_.values; ++k) {
      Real* values = values_[k];
      for (int64_t c = channels_ - 1; repeats_ > 1 && c >= 0; --c) {
        std::fill_n(values + c * repeats_, repeats_, Real(values[c]));
      }
      for (int64_t done = width; done < slots_; done *= 2) {
        std::copy_n(values, std::min(done, slots_ - done), values + done);
      }
      std::fill(values + slots_, values + whole_steps(slots_), Real(0));
    }
  }

  void clear_sums() {
    for (int k = 0; k < pass_.sums; ++k) std::fill_n(sums_[k], whole_steps(slots_), Real(0));
  }

  void fold_sums() {
    for (int k = 0; k < pass_.sums; ++k) {
      for (const Real* slot = sums_[k]; slot < sums_[k] + slots_;) {
        for (int64_t c = 0; c < channels_; ++c, slot += repeats_) {
          double sum = 0;
#pragma omp simd reduction(+ : sum)
          for (int64_t i = 0; i < repeats_; ++i) sum += slot[i];
          totals_[c * kMaxSums + k] += sum;
        }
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
    if (kNeedsConversion || whole == 0 || whole == count ||
        !std::all_of(problem_.inputs, problem_.inputs + pass_.inputs, contiguous) ||
        !std::all_of(problem_.outputs, problem_.outputs + pass_.outputs, contiguous)) {
      return run_part(region, 0);
    }
    run_part({region.row, region.column, 1, whole}, 0);
    run_part({region.row, region.column + whole, 1, count - whole}, whole);
  }

  void run_part(const Region& region, int64_t begin) {
    const int64_t count = region.rows * region.width;
    Tile<Real> tile{{}, {}, values_, sums_, begin, strips_.planes ? 0 : -1, count};
    const auto direct = [&](const Operand& operand) {
      const bool usable =
          !kNeedsConversion && operand.data && count % kStep == 0 && is_contiguous(operand, region);
      return usable ? reinterpret_cast<Real*>(address(operand, region)) : nullptr;
    };
    for (int k = 0; k < pass_.inputs; ++k) {
      const Operand& input = problem_.inputs[k];
      if ((tile.in[k] = direct(input))) continue;
      tile.in[k] = in_[k];
      copy_rows(address(input, region), input.pitch, in_[k], region.width, region.rows, region.width);
      pad(in_[k], tile);
    }
    for (int k = 0; k < pass_.outputs; ++k) {
      if (!(tile.out[k] = direct(problem_.outputs[k]))) tile.out[k] = out_[k];
    }
    pass_.run_tile(tile);
    for (int k = 0; k < pass_.outputs; ++k) {
      const Operand& output = problem_.outputs[k];
      if (!output.data || tile.out[k] != out_[k]) continue;
      copy_rows(out_[k], region.width, address(output, region), output.pitch, region.rows, region.width);
    }
  }

  void pad(Real* input, const Tile<Real>& tile) const {
    const int64_t last_step = tile.count - tile.count % kStep;
    const Real* values = values_[0] + ((tile.begin + last_step) & tile.slot_mask);
    for (int64_t i = tile.count; i % kStep != 0; ++i) input[i] = pass_.padding(values[i - last_step]);
  }

  const Problem& problem_;
  const ErasedPass<Real>& pass_;
  const Strips& strips_;
  int64_t channels_, repeats_, slots_;
  alignas(64) Buffer<Real> in_[kMaxInputs], out_[kMaxOutputs], values_[kMaxValues], sums_[kMaxSums];
  double totals_[kTileSize<Real> * kMaxSums];
};

template <class Stored, class Real = at::opmath_type<Stored>>
void traverse(const Problem& problem) {
  ErasedPass<Real> pass;
  visit_pass(problem, [&](auto typed) { pass = erase<Format<Stored>>(typed); });
  const Strips strips(problem.geometry, kTileSize<Real>, Lanes<Real>::kSize, at::get_num_threads());
  const int64_t tasks = strips.count * strips.slices, slice_size = problem.geometry.channels * kMaxSums;
  std::vector<double> partials(pass.sums > 0 && strips.slices > 1 ? strips.slices * slice_size : 0);

  at::parallel_for(0, tasks, ceil_div(tasks, strips.threads), [&](int64_t begin, int64_t end) {
    [[maybe_unused]] const FlushSubnormals flush;
    Walker<Stored> walker(problem, pass, strips);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t strip = task % strips.count, slice = task / strips.count;
      const int64_t first = strips.first_channel(strip), channels = strips.channels_in(strip);
      double* sums = walker.walk(strip, slice);
      if (!partials.empty()) {
        std::copy_n(sums, channels * kMaxSums, &partials[slice * slice_size + first * kMaxSums]);
      } else if (pass.sums > 0) {
        for (int64_t c = 0; c < channels; ++c) pass.store_totals(problem, first + c, sums + c * kMaxSums);
      }
    }
  });

  if (partials.empty()) return;
  for (int64_t slice = 1; slice < strips.slices; ++slice) {
    for (int64_t i = 0; i < slice_size; ++i) partials[i] += partials[slice * slice_size + i];
  }
  for (int64_t c = 0; c < problem.geometry.channels; ++c)
    pass.store_totals(problem, c, &partials[c * kMaxSums]);
}

}  // namespace
}  // namespace cpu

void run_on_cpu(const Problem& problem) {
  switch (problem.dtype) {
    case DType::kFloat16:
      return cpu::traverse<at::Half>(problem);
    case DType::kBFloat16:
      return cpu::traverse<at::BFloat16>(problem);
    case DType::kFloat32:
      return cpu::traverse<float>(problem);
    case DType::kFloat64:
      return cpu::traverse<double>(problem);
  }
}

}  // namespace tanhexp
