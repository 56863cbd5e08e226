// A pass with its type erased, so that the traversal is compiled once for each dtype.
#pragma once

#include "cpu/sources.h"

namespace tanhexp::cpu {

template <class Format>
class ErasedPass {
  using Real = typename Format::Real;
  using Slots = typename Format::Slots;

 public:
  ErasedPass(const AnyPass& pass, const Problem& problem) : pass_(pass), problem_(problem) {
    std::visit([this](const auto& typed) { describe<std::decay_t<decltype(typed)>>(); }, pass);
  }

  // These three take a span of channels, as sources.h defines it, with one slot for each channel.
  void read_sources(Channel first, int64_t count, Slots* sources) const {
    SourceReader<Format> reader(problem_, first, count, sources);
    std::visit([&](const auto& pass) { pass.read(reader); }, pass_);
  }

  void derive_values(int64_t count, const Slots* sources, Slots* values) const {
    derive_values_(pass_, count, sources, values);
  }

  // `sums` has each of the pass's sums in turn. The sources of `first` are at slot `offset`.
  void store_totals(Channel first, int64_t count, const Slots* sources, int64_t offset,
                    const double* sums) const {
    Slots totals[kMaxSums];
    finish_(pass_, problem_.geometry, count, sources, offset, sums, totals);
    const int64_t position = problem_.geometry.position(first);
    for (int k = 0; k < kMaxSums; ++k) {
      const Total& total = problem_.totals[k];
      if (total.wide) std::copy_n(totals[k], count, static_cast<Real*>(total.wide) + position);
      if (total.rounded.data) write_rounded(totals[k], count, total.rounded, position);
    }
  }

  int inputs, outputs, values, sums, centre;
  void (*run_tile)(Tile<Format>);

 private:
  template <class Pass>
  void describe() {
    inputs = Pass::kInputs, outputs = Pass::kOutputs, values = Pass::kValues, sums = Pass::kSums;
    centre = Pass::kSums > 0 ? Pass::kCentre : kNoCentre;
    run_tile = cpu::run_tile<Pass, Format>;
    derive_values_ = derive_values_of<Pass>;
    if constexpr (Pass::kSums > 0) finish_ = finish_of<Pass>;
  }

  // In these two functions, copies and __restrict tell the compiler that the loop's stores change nothing
  // that it reads.
  template <class Pass>
  static void derive_values_of(const AnyPass& any, int64_t count, const Slots* __restrict sources,
                               Slots* __restrict values) {
    const Pass pass = *std::get_if<Pass>(&any);
    for (int64_t c = 0; c < count; ++c) {
      Real its_sources[Pass::kSources], its_values[Pass::kValues];
      TANHEXP_UNROLL
      for (int k = 0; k < Pass::kSources; ++k) its_sources[k] = sources[k][c];
      pass.derive(its_sources, its_values);
      TANHEXP_UNROLL
      for (int k = 0; k < Pass::kValues; ++k) values[k][c] = its_values[k];
    }
  }

  template <class Pass>
  static void finish_of(const AnyPass& any, const Geometry shape, int64_t count,
                        const Slots* __restrict sources, int64_t offset, const double* __restrict sums,
                        Slots* __restrict totals) {
    const Pass pass = *std::get_if<Pass>(&any);
    for (int64_t c = 0; c < count; ++c) {
      Real its_sources[Pass::kSources];
      double its_totals[Pass::kTotals];
      TANHEXP_UNROLL
      for (int k = 0; k < Pass::kSources; ++k) its_sources[k] = sources[k][offset + c];
      TANHEXP_UNROLL
      for (int k = 0; k < Pass::kSums; ++k) its_totals[k] = sums[k * count + c];
      pass.finish(shape, its_sources, its_totals);
      TANHEXP_UNROLL
      for (int k = 0; k < Pass::kTotals; ++k) totals[k][c] = static_cast<Real>(its_totals[k]);
    }
  }

  const AnyPass& pass_;
  const Problem& problem_;
  void (*derive_values_)(const AnyPass&, int64_t, const Slots*, Slots*);
  void (*finish_)(const AnyPass&, Geometry, int64_t, const Slots*, int64_t, const double*, Slots*) = nullptr;
};

}  // namespace tanhexp::cpu
