// The small second kernel, which adds up the partial sums in a fixed order.
#pragma once

#include "cuda/context.h"
#include "cuda/worker.h"

namespace tanhexp::cuda {

// For each of a pass's sums, a dense tensor whose channels are the problem's.
template <class Real>
struct Partials {
  Real* data;
  Geometry shape;

  TANHEXP_INLINE Real* of_sum(int k) const { return data + k * shape.outer * shape.width(); }
};

template <class Pass, class Real>
Partials<Real> allocate_partials(const Context& context, const Geometry& shape) {
  if (Pass::kSums == 0) return {nullptr, shape};
  return {static_cast<Real*>(context.allocate(Pass::kSums * shape.outer * shape.width() * sizeof(Real))),
          shape};
}

constexpr int kMaxTotalsThreads = 1024;

// A team of 2^team_bits neighbouring threads takes one channel.
template <class Pass, class Format>
__global__ void __launch_bounds__(kMaxTotalsThreads)
    totals_kernel(Problem problem, Partials<typename Format::Real> partials, int team_bits) {
  const Geometry& shape = partials.shape;
  const int team = 1 << team_bits, member = threadIdx.x & (team - 1);
  const int64_t channel = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> team_bits;
  const unsigned count = channel < shape.channels ? static_cast<unsigned>(shape.per_channel()) : 0;
  const unsigned inner = static_cast<unsigned>(shape.inner);

  double sums[Pass::kSums] = {};
  constexpr int kInFlight = 4;
  for (unsigned first = member; first < count; first += kInFlight * team) {
    TANHEXP_UNROLL
    for (int n = 0; n < kInFlight; ++n) {
      const unsigned i = first + n * team;
      const int64_t index = i / inner * shape.width() + channel * shape.inner + i % inner;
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
  if (member == 0 && count > 0) store_totals<Pass, Format>(problem, channel, sums);
}

template <class Pass, class Format>
void launch_totals(const Problem& problem, const Context& context,
                   const Partials<typename Format::Real>& partials) {
  if constexpr (Pass::kSums > 0) {
    int team_bits = 0;
    while ((1 << team_bits) < kMaxTotalsThreads && (4 << team_bits) < partials.shape.per_channel())
      ++team_bits;
    const int threads = std::max(kThreads, 1 << team_bits);
    launch(totals_kernel<Pass, Format>, ceil_div(partials.shape.channels << team_bits, threads), threads,
           context.stream, problem, partials, team_bits);
  }
}

}  // namespace tanhexp::cuda
