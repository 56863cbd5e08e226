// A pass with its type erased, so that the traversal is compiled once for each dtype.
#pragma once

#include "cpu/tile.h"

namespace tanhexp::cpu {

template <class Format>
class ErasedPass {
  using Real = typename Format::Real;
  using Slots = typename Format::Slots;

 public:
  ErasedPass(const AnyPass& pass, const Problem& problem) : pass_(pass), problem_(problem) {
    std::visit([this](const auto& typed) { describe<std::decay_t<decltype(typed)>>(); }, pass);
  }

  // Both take `count` neighbouring channels of one sample.
  void load_channels(Channel first, int64_t count, Slots* values) const {
    load_channels_(pass_, problem_, first, count, values);
  }

  void store_totals(Channel first, int64_t count, const double* sums) const {
    store_totals_(pass_, problem_, first, count, sums);
  }

  int inputs, outputs, values, sums, centre;
  void (*run_tile)(Tile<Format>);

 private:
  template <class Pass>
  void describe() {
    inputs = Pass::kInputs, outputs = Pass::kOutputs, values = Pass::kValues, sums = Pass::kSums;
    centre = Pass::kSums > 0 ? Pass::kCentre : kNoCentre;
    run_tile = cpu::run_tile<Pass, Format>;
    load_channels_ = load_channels_of<Pass>;
    if constexpr (Pass::kSums > 0) store_totals_ = store_totals_of<Pass>;
  }

  // The pass and the problem are copied, so that the compiler knows that the loop's stores leave them alone.
  template <class Pass>
  static void load_channels_of(const AnyPass& any, const Problem problem, Channel first, int64_t count,
                               Slots* values) {
    const Pass pass = *std::get_if<Pass>(&any);
    for (int64_t c = 0; c < count; ++c) {
      Real loaded[Pass::kValues];
      pass.template load_channel<Format>(problem, {first.sample, first.index + c}, loaded);
      for (int k = 0; k < Pass::kValues; ++k) values[k][c] = loaded[k];
    }
  }

  template <class Pass>
  static void store_totals_of(const AnyPass& any, const Problem problem, Channel first, int64_t count,
                              const double* sums) {
    const Pass pass = *std::get_if<Pass>(&any);
    for (int64_t c = 0; c < count; ++c) {
      double of_channel[Pass::kSums];
      for (int k = 0; k < Pass::kSums; ++k) of_channel[k] = sums[k * count + c];
      tanhexp::store_totals<Format>(pass, problem, {first.sample, first.index + c}, of_channel);
    }
  }

  const AnyPass& pass_;
  const Problem& problem_;
  void (*load_channels_)(const AnyPass&, Problem, Channel, int64_t, Slots*);
  void (*store_totals_)(const AnyPass&, Problem, Channel, int64_t, const double*) = nullptr;
};

}  // namespace tanhexp::cpu
