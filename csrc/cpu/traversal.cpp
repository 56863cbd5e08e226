// Runs a pass on the CPU: threads take tasks, and feed each tile to the pass's inner loop, directly
// or, for ragged ends and short spaced rows, through a buffer.

#include <ATen/Parallel.h>

#include "cpu/strips.h"
#include "cpu/tile.h"
#include "layout.h"

namespace tanhexp {
namespace cpu {
namespace {

// A pass with its type erased, so that the traversal is compiled once for each dtype.
template <class Format>
struct ErasedPass {
  using Real = typename Format::Real;

  template <class Pass>
  static void load_channels_of(const Problem problem, int64_t first, int64_t count,
                               typename Format::Slots* values) {
    for (int64_t c = 0; c < count; ++c) {
      Real loaded[Pass::kValues];
      Pass::template load_channel<Format>(problem, first + c, loaded);
      for (int k = 0; k < Pass::kValues; ++k) values[k][c] = loaded[k];
    }
  }

  explicit ErasedPass(const Problem& problem) {
    visit_pass(problem, [this](auto pass) {
      using Pass = decltype(pass);
      inputs = Pass::kInputs, outputs = Pass::kOutputs, values = Pass::kValues, sums = Pass::kSums;
      run_tile = cpu::run_tile<Pass, Format>;
      load_channels = load_channels_of<Pass>;
      pads_with_value = Pass::kPadsWithValue;
      if constexpr (Pass::kSums > 0) store_totals = tanhexp::store_totals<Pass, Format>;
    });
  }

  int inputs, outputs, values, sums;
  void (*run_tile)(Tile<Format>);
  void (*load_channels)(Problem, int64_t first, int64_t count, typename Format::Slots* values);
  bool pads_with_value;
  void (*store_totals)(const Problem&, int64_t channel, double* sums) = nullptr;
};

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

template <class T>
void copy_rows(const T* from, int64_t from_pitch, T* to, int64_t to_pitch, const Region& region) {
  if (from_pitch == to_pitch) return void(std::copy_n(from, region.rows * region.width, to));
  for (int64_t row = 0; row < region.rows; ++row)
    std::copy_n(from + row * from_pitch, region.width, to + row * to_pitch);
}

// One thread's buffers, and its walk over one slice of a strip.
template <class Format>
class Walker {
  using Stored = typename Format::Stored;
  using Real = typename Format::Real;

 public:
  Walker(const Problem& problem, const ErasedPass<Format>& pass, const Strips& strips)
      : problem_(problem), pass_(pass), strips_(strips) {}

  // Returns kMaxSums sums for each of the strip's channels.
  double* walk(int64_t strip, int64_t slice) {
    channels_ = strips_.channels_in(strip);
    repeats_ = strips_.planes ? kStep : problem_.geometry.inner;
    slots_ = strips_.rows_per_tile * channels_ * repeats_;
    lay_out_values(strips_.first_channel(strip));
    if (pass_.sums > 0) std::fill_n(totals_, channels_ * kMaxSums, 0.0);
    clear_sums();

    const int64_t tiles_per_fold = strips_.planes ? kMaxTerms * kStep / Format::kTileSize : kMaxTerms;
    const int64_t end = strips_.tiles * (slice + 1) / strips_.slices;
    int64_t tile = strips_.tiles * slice / strips_.slices;
    next_ = strips_.region(strip, tile);
    while (tile < end) {
      for (const int64_t stop = std::min(end, tile + tiles_per_fold); tile < stop; ++tile) {
        run(std::exchange(next_, strips_.region(strip, std::min(tile + 1, end - 1))));
      }
      fold_sums();
      if (tile < end) clear_sums();
    }
    return totals_;
  }

 private:
  static constexpr int64_t kStep = Format::kStep;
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
    for (int k = 0; k < pass_.inputs; ++k) {
      const Operand& input = problem_.inputs[k];
      tile.in[k] = direct(input) ? address(input, region) : buffered(input, region, begin, in_[k]);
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

  const Stored* buffered(const Operand& input, const Region& region, int64_t begin, Stored* buffer) const {
    copy_rows(address(input, region), input.pitch, buffer, region.width, region);
    for (int64_t i = region.rows * region.width; i % kStep != 0; ++i) {
      buffer[i] = pass_.pads_with_value ? Stored(values_[0][strips_.planes ? 0 : begin + i]) : Stored(0);
    }
    return buffer;
  }

  const Problem& problem_;
  const ErasedPass<Format>& pass_;
  const Strips& strips_;
  int64_t channels_, repeats_, slots_;
  Region next_;
  alignas(64) typename Format::template Buffer<Stored> in_[kMaxInputs], out_[kMaxOutputs];
  alignas(64) typename Format::Slots values_[kMaxValues], sums_[kMaxSums];
  double totals_[Format::kTileSize * kMaxSums];
};

template <class Stored>
void traverse(const Problem& problem) {
  using Format = cpu::Format<Stored>;
  const ErasedPass<Format> pass(problem);
  const Strips strips(problem.geometry, Format::kTileSize, Format::kStep, at::get_num_threads());
  const int64_t tasks = strips.count * strips.slices, slice_size = problem.geometry.channels * kMaxSums;
  std::vector<double> partials(pass.sums > 0 && strips.slices > 1 ? strips.slices * slice_size : 0);

  at::parallel_for(0, tasks, ceil_div(tasks, strips.threads), [&](int64_t begin, int64_t end) {
    [[maybe_unused]] const FlushSubnormals flush;
    Walker<Format> walker(problem, pass, strips);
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
