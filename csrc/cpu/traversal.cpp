// Runs a pass on the CPU: threads take tasks, and their sums are added in a fixed order.

#include <ATen/Parallel.h>

#include "cpu/folds.h"
#include "cpu/walker.h"
#include "layout.h"

namespace tanhexp {
namespace cpu {
namespace {

// Subnormal numbers take a slow microcode path on many x86 CPUs, and the left tail is full of them.
// Only results are flushed: a subnormal input may still be the factor of a normal result.
class FlushSubnormals {
#ifdef __SSE2__
 public:
  FlushSubnormals() { __builtin_ia32_ldmxcsr(saved_ | kFlushResults); }
  ~FlushSubnormals() { __builtin_ia32_ldmxcsr(saved_); }

 private:
  static constexpr unsigned kFlushResults = 0x8000;
  const unsigned saved_ = __builtin_ia32_stmxcsr();
#endif
};

template <class Stored>
void traverse(const AnyPass& any_pass, const Problem& problem) {
  using Format = cpu::Format<Stored>;
  const ErasedPass<Format> pass(any_pass, problem);
  const Strips strips(problem.geometry, Format::kTileSize, Format::kStep, at::get_num_threads());
  const int64_t tasks = strips.count * strips.slices, strip_size = pass.sums * strips.channels_per_strip;
  std::vector<double> partials(strips.slices > 1 ? tasks * strip_size : 0);

  at::parallel_for(0, tasks, ceil_div(tasks, strips.threads), [&](int64_t begin, int64_t end) {
    [[maybe_unused]] const FlushSubnormals flush;
    Walker<Format> walker(problem, pass, strips);
    for (int64_t task = begin; task < end; ++task) {
      const Channel first = strips.first_channel(task % strips.count);
      const int64_t channels = strips.channels_from(first);
      const double* sums = walker.walk(first, task / strips.count);
      if (!partials.empty()) {
        std::copy_n(sums, pass.sums * channels, &partials[task * strip_size]);
      } else if (pass.sums > 0) {
        walker.store_totals(first);
      }
    }
  });

  if (partials.empty()) return;
  const int64_t slice_size = strips.count * strip_size;
  for (int64_t slice = 1; slice < strips.slices; ++slice) {
    for (int64_t i = 0; i < slice_size; ++i) partials[i] += partials[slice * slice_size + i];
  }
  for (int64_t strip = 0; strip < strips.count; ++strip) {
    const Channel first = strips.first_channel(strip);
    const int64_t channels = strips.channels_from(first);
    typename Format::Slots sources[kMaxSources];
    pass.read_sources(first, channels, sources);
    pass.store_totals(first, channels, sources, /*offset=*/0, &partials[strip * strip_size]);
  }
}

}  // namespace
}  // namespace cpu

const KernelTraits kCpuTraits{/*prefers_recomputing=*/false};

void run_on_cpu(const AnyPass& pass, const Problem& problem) {
  cpu::visit_dtype(problem.dtype, [&](auto stored) { cpu::traverse<decltype(stored)>(pass, problem); });
}

void fold_on_cpu(const Folds& folds) {
  const auto run = folds.dtype == DType::kFloat32 ? cpu::run_fold<float> : cpu::run_fold<double>;
  std::for_each_n(folds.of, folds.count, run);
}

}  // namespace tanhexp
