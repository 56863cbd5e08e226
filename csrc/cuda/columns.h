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
  static constexpr int kLanes = std::min(4, Format::kWidestPack);
  static constexpr int kUnroll = std::min<int>(8, 32 / (kLanes * sizeof(typename Format::Stored)));
  static constexpr int kSteps = 64;
  static constexpr int kResidentBlocks = kLanes == 1 && sizeof(typename Format::Real) == 4 ? 3 : 2;

  // Several of the problem's rows may be joined into one of these, and leave a short one over.
  int64_t whole_rows, width, short_width;
  Deal rows;
  int joined, block_packs, block_rows;
  unsigned strips, slices;  // A block takes one slice of the rows of one strip of columns.
};

template <class Pass, class Format>
__global__ void __launch_bounds__(kThreads, Columns<Format>::kResidentBlocks)
    columns_kernel(Problem problem, Columns<Format> plan, Partials<typename Format::Real> partials) {
  using Real = typename Format::Real;
  constexpr int kLanes = Columns<Format>::kLanes, kUnroll = Columns<Format>::kUnroll;
  const Geometry& shape = problem.geometry;
  const int64_t strip = blockIdx.x % plan.strips, slice = blockIdx.x / plan.strips;
  const int block_row = threadIdx.x / plan.block_packs, block_width = plan.block_packs * kLanes;
  const int64_t column = strip * block_width + threadIdx.x % plan.block_packs * kLanes;

  Worker<Pass, Format, kLanes, kLanes> worker;
  if (column < plan.width && block_row < plan.block_rows) {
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

    const int64_t first = slice * plan.block_rows + block_row;
    const int64_t step = in_walking_order<Pass>(int64_t{plan.slices} * plan.block_rows, 1) * plan.joined;
    const Site start{in_walking_order<Pass>(first, plan.whole_rows) * plan.joined, column};
    worker.template run_whole<kUnroll>(problem, start, ColumnWalk{step}, plan.rows.count_for(first));
    if (kLanes > 1 && first == 0) {
      const Site end[] = {
          {plan.whole_rows * plan.joined, column, 0, lanes_before<kLanes>(plan.short_width - column)}};
      worker.run(problem, {false, false}, end);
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
  const auto has_gaps = [&](const Operand& operand) { return operand.data && operand.pitch != width; };
  return !any_operand<Pass>(problem, has_gaps) && problem.geometry.outer >= 16 * rows ? rows : 1;
}

// Each slice leaves a row of partial sums. Together they may take a quarter of the input's bytes, or what
// a small input needs to fill the GPU.
template <class Pass, class Format>
int64_t affordable_slices(const Columns<Format>& plan, const Context& context) {
  if (Pass::kSums == 0) return plan.whole_rows;
  const int64_t input = plan.whole_rows * plan.width * sizeof(typename Format::Stored);
  const int64_t row_of_sums = plan.width * Pass::kSums * sizeof(typename Format::Real);
  return std::max<int64_t>(1, std::max(input / 4, int64_t{8192} * context.multiprocessors) / row_of_sums);
}

template <class Pass, class Format>
void launch_joined_columns(const Problem& problem, const Context& context, int64_t joined) {
  using Plan = Columns<Format>;
  constexpr auto kKernel = columns_kernel<Pass, Format>;
  const Geometry& shape = problem.geometry;

  Plan plan;
  plan.joined = static_cast<int>(joined);
  plan.whole_rows = shape.outer / joined;
  plan.width = shape.width() * joined;
  plan.short_width = shape.width() * (shape.outer % joined);
  // A block is a warp of packs wide, or wider if there are too few rows to keep its threads busy.
  const int64_t packs = plan.width / Plan::kLanes;
  const int64_t widest = std::max<int64_t>(Plan::kLanes == 1 ? 4 * kWarpSize : kWarpSize,
                                           kThreads / ceil_div(plan.whole_rows, 4 * Plan::kUnroll));
  plan.strips = static_cast<unsigned>(ceil_div(packs, widest));
  plan.block_packs = static_cast<int>(ceil_div(packs, plan.strips));
  plan.block_rows = kThreads / plan.block_packs;
  const int64_t capacity = int64_t{context.multiprocessors} * resident_blocks<kKernel>(kThreads);
  const int64_t steps = ceil_div(plan.whole_rows, plan.block_rows);
  const int64_t slices = slices_for<Pass>(plan.strips, steps, capacity, Plan::kUnroll, Plan::kSteps);
  plan.slices = static_cast<unsigned>(std::min(slices, affordable_slices<Pass, Format>(plan, context)));
  plan.rows = Deal(plan.whole_rows, int64_t{plan.slices} * plan.block_rows);

  const auto partials = allocate_partials<Pass, typename Format::Real>(
      context, {plan.slices * joined, shape.channels, shape.inner});
  launch(kKernel, int64_t{plan.strips} * plan.slices, kThreads, context.stream, problem, plan, partials);
  launch_totals<Pass, Format>(problem, context, partials);
}

// Where packs cannot all be whole and aligned, a thread takes one element. Moving a pack lane by lane
// would have a warp touch each memory sector many times.
template <class Pass, class Format>
void launch_columns(const Problem& problem, const Context& context) {
  constexpr int kLanes = Columns<Format>::kLanes;
  const int64_t joined = rows_to_join<Pass>(problem, kLanes), width = problem.geometry.width();
  const Alignment aligned = alignment_of<Pass, typename Format::Stored, kLanes>(problem, width, 0);
  if (aligned.inputs && aligned.outputs && width * joined % kLanes == 0) {
    launch_joined_columns<Pass, Format>(problem, context, joined);
  } else {
    launch_joined_columns<Pass, Unpacked<Format>>(problem, context, 1);
  }
}

}  // namespace tanhexp::cuda
