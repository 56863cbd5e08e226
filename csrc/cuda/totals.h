// The small second kernel, which adds up the partial sums in a fixed order.
#pragma once

#include "cuda/context.h"
#include "cuda/worker.h"

namespace tanhexp::cuda {

// For each of a pass's sums, a dense tensor whose samples and channels are the problem's. It has no data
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
TANHEXP_INLINE void store_sums(const Pass& pass, const Problem& problem, const Partials<Real>& partials,
                               int64_t index, const Real* sums) {
  if (partials.data) {
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kSums; ++k) partials.of_sum(k)[index] = sums[k];
  } else {
    double totals[Pass::kSums];
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kSums; ++k) totals[k] = sums[k];
    store_totals<Format>(pass, problem, nth_channel(index, problem.geometry), totals);
  }
}

constexpr int kMaxTotalsThreads = 1024;
constexpr int kPartialsPerRound = 4;

// A team of 2^team_bits neighbouring threads takes one channel.
template <class Pass, class Format>
__global__ void __launch_bounds__(kMaxTotalsThreads)
    totals_kernel(Pass pass, Problem problem, Partials<typename Format::Real> partials, int team_bits) {
  const Geometry& shape = partials.shape;
  const int team = 1 << team_bits, member = threadIdx.x & (team - 1);
  const Channel channel = nth_channel((int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> team_bits, shape);
  const unsigned count = channel.sample < shape.samples ? static_cast<unsigned>(shape.per_channel()) : 0;
  const unsigned inner = static_cast<unsigned>(shape.inner);
  const int64_t start = channel.sample * shape.outer * shape.width() + channel.index * shape.inner;

  double sums[Pass::kSums] = {};
  TANHEXP_KEEP_LOOP
  for (unsigned first = member; first < count; first += kPartialsPerRound * team) {
    TANHEXP_UNROLL
    for (int n = 0; n < kPartialsPerRound; ++n) {
      const unsigned i = first + n * team;
      const int64_t index = start + i / inner * shape.width() + i % inner;
      TANHEXP_UNROLL
      for (int k = 0; k < Pass::kSums; ++k) sums[k] += i < count ? partials.of_sum(k)[index] : 0;
    }
  }

  warp_sums<Pass::kSums>(sums, team < kWarpSize ? team : kWarpSize);
  if (team > kWarpSize) {
    __shared__ double of_warp[Pass::kSums][kMaxTotalsThreads / kWarpSize];
    const int warp = threadIdx.x / kWarpSize, warps = team / kWarpSize;
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kSums; ++k) {
      if (member % kWarpSize == 0) of_warp[k][warp] = sums[k];
    }
    __syncthreads();
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kSums; ++k) sums[k] = member < warps ? of_warp[k][warp + member] : 0;
    warp_sums<Pass::kSums>(sums, warps);
  }
  if (member == 0 && count > 0) store_totals<Format>(pass, problem, channel, sums);
}

template <class Format, class Pass>
void launch_totals(const Pass& pass, const Problem& problem, const Context& context,
                   const Partials<typename Format::Real>& partials) {
  if constexpr (Pass::kSums > 0) {
    if (!partials.data) return;
    const Geometry& shape = partials.shape;
    int team_bits = 0;
    while ((1 << team_bits) < kMaxTotalsThreads && (kPartialsPerRound << team_bits) < shape.per_channel()) {
      ++team_bits;
    }
    const int threads = std::max(kThreads, 1 << team_bits);
    launch(totals_kernel<Pass, Format>, ceil_div(shape.samples * shape.channels << team_bits, threads),
           threads, context.stream, pass, problem, partials, team_bits);
  }
}

}  // namespace tanhexp::cuda
