// The folds of geometry.h. One thread adds up each result, in float64, so the order of the terms is fixed.
#pragma once

#include <ATen/Parallel.h>

#include <vector>

#include "cpu/sources.h"

namespace tanhexp::cpu {

// With fewer terms, waking a thread costs more than it saves.
constexpr int64_t kTermsPerThread = 32768;

template <class Real>
void fold_columns(const Fold& fold) {
  constexpr int64_t kBlock = 256;
  const Geometry& shape = fold.shape;
  const int64_t blocks = ceil_div(shape.channels, kBlock),
                grain = ceil_div(kTermsPerThread, shape.outer * kBlock);
  at::parallel_for(0, blocks, grain, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kBlock; first < end * kBlock; first += kBlock) {
      const int64_t count = std::min(kBlock, shape.channels - first);
      double sums[kBlock] = {};
      for (int64_t row = 0; row < shape.outer; ++row) {
        const Real* terms = static_cast<const Real*>(fold.terms) + row * shape.channels + first;
        for (int64_t i = 0; i < count; ++i) sums[i] += terms[i];
      }
      Real results[kBlock];
      convert(sums, 1, count, results, 1);
      write_rounded(results, count, fold.result, first);
    }
  });
}

template <class Real>
double weighted_sum(const Real* terms, const Real* weights, int64_t count) {
  constexpr int kChains = 8;  // Independent sums, which the compiler may keep in a vector.
  const int64_t whole = count - count % kChains;
  double sum = 0;
  if (whole > 0) {
    double chains[kChains] = {};
    for (int64_t i = 0; i < whole; i += kChains) {
      for (int k = 0; k < kChains; ++k) chains[k] += terms[i + k] * weights[i + k];
    }
    for (const double chain : chains) sum += chain;
  }
  for (int64_t i = whole; i < count; ++i) sum += terms[i] * weights[i];
  return sum;
}

template <class Real>
void fold_runs(const Fold& fold) {
  const Geometry& shape = fold.shape;
  std::vector<Real> weights(shape.width());
  read_values(fold.weight, 0, shape.width(), weights.data());
  at::parallel_for(
      0, shape.samples, ceil_div(kTermsPerThread, shape.width()), [&](int64_t begin, int64_t end) {
        const int64_t count = (end - begin) * shape.channels;
        std::vector<Real> results(count);
        const Real* terms = static_cast<const Real*>(fold.terms) + begin * shape.width();
        for (int64_t i = 0, channel = 0; i < count; ++i) {
          results[i] = weighted_sum(terms + i * shape.inner, &weights[channel * shape.inner], shape.inner);
          if (++channel == shape.channels) channel = 0;
        }
        write_rounded(results.data(), count, fold.result, begin * shape.channels);
      });
}

template <class Real>
void run_fold(const Fold& fold) {
  fold.shape.outer > 1 ? fold_columns<Real>(fold) : fold_runs<Real>(fold);
}

}  // namespace tanhexp::cpu
