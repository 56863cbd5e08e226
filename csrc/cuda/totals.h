// The small kernels that add up sums in a fixed order: a pass's partial sums, and the folds of its totals.
#pragma once

#include "cuda/context.h"
#include "cuda/worker.h"

namespace tanhexp::cuda {

// For each of a pass's sums, a dense tensor whose samples and channels are the problem's. There is no data
// if each channel has only one partial sum: the first kernel then stores the totals itself.
template <class Real>
struct Partials {
  Real* data;
  Geometry shape;

  TANHEXP_INLINE Real* of_sum(int k) const { return data + k * shape.elements(); }
};

template <class Pass, class Real>
Partials<Real> allocate_partials(const Context& context, const Geometry& shape) {
  if (Pass::kSums == 0 || shape.per_channel() == 1) return {nullptr, shape};
  return {static_cast<Real*>(context.allocate(Pass::kSums * shape.elements() * sizeof(Real))), shape};
}

// Stores the sums that belong at `index` of the partial sums.
template <class Format, class Pass, class Real>
TANHEXP_INLINE void store_sums(const Pass& pass, const DividedProblem& problem,
                               const Partials<Real>& partials, int64_t index, const Real* sums) {
  if (!partials.data) return store_totals<Format>(pass, problem, index, sums);
  TANHEXP_UNROLL
  for (int k = 0; k < Pass::kSums; ++k) partials.of_sum(k)[index] = sums[k];
}

constexpr int kMaxTotalsThreads = 1024;
constexpr int kTermsPerRound = 4;

// Shares out a dense tensor of terms: a team of 2^team_bits neighbouring threads adds up each channel.
struct Teams {
  Geometry shape;
  Divisor by_inner, by_channels;
  int team_bits;

  Teams() = default;
  explicit Teams(const Geometry& terms)
      : shape(terms), by_inner(terms.inner), by_channels(terms.channels), team_bits(0) {
    while ((1 << team_bits) < kMaxTotalsThreads && (kTermsPerRound << team_bits) < shape.per_channel()) {
      ++team_bits;
    }
  }

  int least_block_size() const { return std::max(kThreads, 1 << team_bits); }
  int64_t blocks(int block_size) const {
    return ceil_div(shape.samples * shape.channels << team_bits, block_size);
  }

  // The Geometry::position of this thread's channel.
  TANHEXP_INLINE int64_t position(int64_t block) const {
    return (block * blockDim.x + threadIdx.x) >> team_bits;
  }

  // Every thread of the block must call this. term(k, index, column) is a term of sum k. Returns whether
  // this thread is the one that holds its channel's complete sums.
  template <int kSums, class Term>
  TANHEXP_INLINE bool add_up(int64_t position, const Term& term, double (&sums)[kSums]) const {
    const int team = 1 << team_bits, member = threadIdx.x & (team - 1);
    const auto [sample, channel] = by_channels.divide(position);
    const int64_t count = sample < shape.samples ? shape.per_channel() : 0;

    TANHEXP_KEEP_LOOP
    for (int64_t first = member; first < count; first += kTermsPerRound * team) {
      TANHEXP_UNROLL
      for (int n = 0; n < kTermsPerRound; ++n) {
        // A round that passes the end reads its first term again, so that no load waits on a branch.
        const bool has_term = first + n * team < count;
        const Division<int64_t> place = by_inner.divide(has_term ? first + n * team : first);
        const int64_t column = channel * shape.inner + place.remainder;
        const int64_t index = (sample * shape.outer + place.quotient) * shape.width() + column;
        TANHEXP_UNROLL
        for (int k = 0; k < kSums; ++k) {
          const auto value = term(k, index, column);
          sums[k] += has_term ? value : 0;
        }
      }
    }

    warp_sums<kSums>(sums, team < kWarpSize ? team : kWarpSize);
    if (team > kWarpSize) {
      __shared__ double of_warp[kSums][kMaxTotalsThreads / kWarpSize];
      const int warp = threadIdx.x / kWarpSize, warps = team / kWarpSize;
      TANHEXP_UNROLL
      for (int k = 0; k < kSums; ++k) {
        if (member % kWarpSize == 0) of_warp[k][warp] = sums[k];
      }
      __syncthreads();
      TANHEXP_UNROLL
      for (int k = 0; k < kSums; ++k) sums[k] = member < warps ? of_warp[k][warp + member] : 0;
      warp_sums<kSums>(sums, warps);
    }
    return member == 0 && count > 0;
  }
};

template <class Pass, class Format>
__global__ void __launch_bounds__(kMaxTotalsThreads)
    totals_kernel(Pass pass, DividedProblem problem, Partials<typename Format::Real> partials, Teams teams) {
  const int64_t position = teams.position(blockIdx.x);
  const auto term = [&](int k, int64_t index, int64_t) { return partials.of_sum(k)[index]; };
  double sums[Pass::kSums] = {};
  if (teams.add_up(position, term, sums)) store_totals<Format>(pass, problem, position, sums);
}

template <class Format, class Pass>
void launch_totals(const Pass& pass, const DividedProblem& problem, const Context& context,
                   const Partials<typename Format::Real>& partials) {
  if constexpr (Pass::kSums > 0) {
    if (!partials.data) return;
    const Teams teams(partials.shape);
    const int threads = teams.least_block_size();
    launch(totals_kernel<Pass, Format>, teams.blocks(threads), threads, context.stream, pass, problem,
           partials, teams);
  }
}

// Each fold has a range of the grid's blocks.
struct FoldsPlan {
  Teams teams[Folds::kMost];
  int64_t first_block[Folds::kMost + 1];
};

template <class Real>
__global__ void __launch_bounds__(kMaxTotalsThreads) folds_kernel(Folds folds, FoldsPlan plan) {
  int nth = 0;
  TANHEXP_KEEP_LOOP
  while (blockIdx.x >= plan.first_block[nth + 1]) ++nth;
  const Fold fold = folds.of[nth];
  const Teams teams = plan.teams[nth];
  const int64_t position = teams.position(blockIdx.x - plan.first_block[nth]);
  const auto term = [&](int, int64_t index, int64_t column) {
    return static_cast<const Real*>(fold.terms)[index] *
           LoadedValue<Real>::from(fold.weight, column).converted();
  };
  double sum[1] = {};
  if (teams.add_up(position, term, sum)) store_rounded(fold.result, position, static_cast<Real>(sum[0]));
}

template <class Real>
void launch_folds(const Folds& folds, const Context& context) {
  FoldsPlan plan{};
  int threads = 0;
  for (int i = 0; i < folds.count; ++i) {
    plan.teams[i] = Teams(folds.of[i].shape);
    threads = std::max(threads, plan.teams[i].least_block_size());
  }
  for (int i = 0; i < folds.count; ++i) {
    plan.first_block[i + 1] = plan.first_block[i] + plan.teams[i].blocks(threads);
  }
  launch(folds_kernel<Real>, plan.first_block[folds.count], threads, context.stream, folds, plan);
}

}  // namespace tanhexp::cuda
