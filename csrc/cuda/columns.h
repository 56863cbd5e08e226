// The kernel for channels that change every few elements: a thread owns one pack of columns, keeps
// their values and sums in registers, and walks down the rows.
#pragma once

#include <numeric>

#include "cuda/plan.h"
#include "cuda/totals.h"

namespace tanhexp::cuda {

template <class Format>
struct Columns {
  // Eight lanes of values and sums would take too many registers; more rows at once make up for it.
  static constexpr int kLanes = std::min(4, kWidestPack<Format>);
  static constexpr int kUnroll = 32 / (kLanes * sizeof(typename Format::Stored));
  static constexpr int kSteps = 64;

  Alignment aligned;
  // Several of the problem's rows may be joined into one of these, which leaves the last one short.
  int64_t rows, width, last_width;
  int joined, block_packs, block_rows;
  unsigned strips, slices;  // A block takes one slice of the rows of one strip of columns.
};

template <class Pass, class Format>
__global__ void __launch_bounds__(kThreads, 2)
    columns_kernel(Problem problem, Columns<Format> plan, Partials<typename Format::Real> partials) {
  using Real = typename Format::Real;
  constexpr int kLanes = Columns<Format>::kLanes, kUnroll = Columns<Format>::kUnroll;
  const Geometry& shape = problem.geometry;
  const int64_t strip = blockIdx.x % plan.strips, slice = blockIdx.x / plan.strips;
  const int block_row = threadIdx.x / plan.block_packs, block_width = plan.block_packs * kLanes;
  const int64_t column = strip * block_width + threadIdx.x % plan.block_packs * kLanes;
  const int lanes = lanes_before<kLanes>(plan.width - column);
  const int last_lanes = lanes_before<kLanes>(plan.last_width - column);

  Worker<Pass, Format, kLanes, kLanes> worker;
  if (lanes > 0 && block_row < plan.block_rows) {
    int64_t channel = quotient(column, shape.inner);
    int position = static_cast<int>(column - channel * shape.inner);
    channel -= quotient(channel, shape.channels) * shape.channels;
    TANHEXP_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      Pass::template load_channel<Format>(problem, channel, worker.values[i]);
      if (++position < shape.inner) continue;
      position = 0;
      if (++channel == shape.channels) channel = 0;
    }

    const int64_t step = int64_t{plan.slices} * plan.block_rows;
    const int64_t rows_ahead = in_walking_order<Pass>(kUnroll * step * plan.joined, 1);
    for (int64_t i = slice * plan.block_rows + block_row; i < plan.rows;) {
      Site sites[kUnroll];
      TANHEXP_UNROLL
      for (Site& site : sites) {
        const int64_t row = in_walking_order<Pass>(i, plan.rows);
        site = {row * plan.joined, column, 0, i >= plan.rows ? 0 : row == plan.rows - 1 ? last_lanes : lanes};
        i += step;
      }
      const bool next_is_whole = i + (kUnroll - 1) * step < plan.rows - 1;
      worker.run(problem, plan.aligned, sites, next_is_whole ? rows_ahead : 0);
    }
  }

  if constexpr (Pass::kSums > 0) {
    __shared__ Real shared[Pass::kSums][kThreads * kLanes];
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kSums; ++k) {
      TANHEXP_UNROLL
      for (int i = 0; i < kLanes; ++i) shared[k][threadIdx.x * kLanes + i] = worker.sums[i][k];
    }
    __syncthreads();
    for (int job = threadIdx.x; job < Pass::kSums * block_width; job += kThreads) {
      const int k = job / block_width, i = job % block_width;
      if (strip * block_width + i >= plan.width) continue;
      Real sum = 0;
      for (int row = 0; row < plan.block_rows; ++row) sum += shared[k][row * block_width + i];
      partials.of_sum(k)[slice * plan.width + strip * block_width + i] = sum;
    }
  }
}

// How many rows to join so that each starts on a pack boundary. Joining widens the partial sums too,
// which pays only if many rows remain.
template <class Pass>
int64_t rows_to_join(const Problem& problem, int lanes) {
  const int64_t width = problem.geometry.width(), rows = lanes / std::gcd(width, int64_t{lanes});
  const auto dense = [&](const Operand& operand) { return !operand.data || operand.pitch == width; };
  const bool all_dense = std::all_of(problem.inputs, problem.inputs + Pass::kInputs, dense) &&
                         std::all_of(problem.outputs, problem.outputs + Pass::kOutputs, dense);
  return all_dense && problem.geometry.outer >= 16 * rows ? rows : 1;
}

template <class Pass, class Format>
void launch_columns(const Problem& problem, const Context& context) {
  using Plan = Columns<Format>;
  constexpr auto kKernel = columns_kernel<Pass, Format>;
  const Geometry& shape = problem.geometry;
  const int64_t joined = rows_to_join<Pass>(problem, Plan::kLanes);

  Plan plan;
  plan.joined = static_cast<int>(joined);
  plan.aligned =
      alignment_of<Pass, typename Format::Stored, Plan::kLanes>(problem, joined > 1 ? shape.width() : 0, 0);
  plan.rows = ceil_div(shape.outer, joined);
  plan.width = shape.width() * joined;
  plan.last_width = shape.outer * shape.width() - (plan.rows - 1) * plan.width;
  // A block is a warp wide, or wider if there are too few rows to keep its threads busy.
  const int64_t packs = ceil_div(plan.width, Plan::kLanes);
  const int64_t widest = std::max<int64_t>(kWarpSize, kThreads / ceil_div(plan.rows, 4 * Plan::kUnroll));
  plan.strips = static_cast<unsigned>(ceil_div(packs, widest));
  plan.block_packs = static_cast<int>(ceil_div(packs, plan.strips));
  plan.block_rows = kThreads / plan.block_packs;
  const int64_t capacity = int64_t{context.multiprocessors} * resident_blocks<kKernel>(kThreads);
  plan.slices = static_cast<unsigned>(slices_for<Pass>(plan.strips, ceil_div(plan.rows, plan.block_rows),
                                                       capacity, Plan::kUnroll, Plan::kSteps));

  const auto partials = allocate_partials<Pass, typename Format::Real>(
      context, {plan.slices * joined, shape.channels, shape.inner});
  launch(kKernel, int64_t{plan.strips} * plan.slices, kThreads, context.stream, problem, plan, partials);
  launch_totals<Pass, Format>(problem, context, partials);
}

}  // namespace tanhexp::cuda
