// A pass with its type erased, so that the traversal is compiled once for each dtype.
#pragma once

#include "cpu/tile.h"

namespace tanhexp::cpu {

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

  template <class Pass>
  static void store_totals_of(const Problem problem, int64_t first, int64_t count, const double* sums) {
    for (int64_t c = 0; c < count; ++c) {
      double of_channel[Pass::kSums];
      for (int k = 0; k < Pass::kSums; ++k) of_channel[k] = sums[k * count + c];
      tanhexp::store_totals<Pass, Format>(problem, first + c, of_channel);
    }
  }

  explicit ErasedPass(const Problem& problem) {
    visit_pass(problem, [this](auto pass) {
      using Pass = decltype(pass);
      inputs = Pass::kInputs, outputs = Pass::kOutputs, values = Pass::kValues, sums = Pass::kSums;
      run_tile = cpu::run_tile<Pass, Format>;
      load_channels = load_channels_of<Pass>;
      centre = Pass::kSums > 0 ? Pass::kCentre : kNoCentre;
      if constexpr (Pass::kSums > 0) store_totals = store_totals_of<Pass>;
    });
  }

  int inputs, outputs, values, sums, centre;
  void (*run_tile)(Tile<Format>);
  void (*load_channels)(Problem, int64_t first, int64_t count, typename Format::Slots* values);
  void (*store_totals)(Problem, int64_t first, int64_t count, const double* sums) = nullptr;
};

}  // namespace tanhexp::cpu
