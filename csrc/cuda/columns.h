// The kernel for channels that change every few elements: a thread owns one pack of columns, keeps
// their values and sums in registers, and walks down the rows.
//
// A tile of threads takes one slice of the rows of one strip of columns of one sample. A block is one tile,
// or several if there are too few rows to keep its threads busy.
#pragma once

#include <numeric>

#include "cuda/plan.h"
#include "cuda/totals.h"

namespace tanhexp::cuda {

// A thread keeps this many bytes of loads in flight, if its packs are wide enough.
constexpr int kColumnBytesPerRound = 128;

// The registers that a thread has for its lanes' values and sums, beside a round's packs and addresses.
template <class Pass>
constexpr int kRegistersForColumns = Pass::kInputs > 2 ? 48 : 56;

template <class Pass, class Format>
constexpr int kColumnLanes =
    std::min(Format::kWidestPack, 8 * (Pass::kValues + Pass::kSums) <= kRegistersForColumns<Pass> ? 8 : 4);

// As many as leave enough registers not to spill. Single elements need more blocks for their bytes in flight.
template <class Pass>
constexpr int resident_column_blocks(int lanes, int element_bytes) {
  if (lanes > 1 || element_bytes == 8) return 2;
  if (Pass::kInputs < 3) return element_bytes == 2 ? 4 : 3;
  return Pass::kSums < (element_bytes == 2 ? 4 : 1) ? 3 : 2;
}

template <class Pass, class Format, int kLanes>
struct Columns {
  static constexpr int kRowBytes = Pass::kInputs * kLanes * sizeof(typename Format::Stored);
  static constexpr int kElementBytes = sizeof(typename Format::Stored);
  // float64 is bound by its arithmetic, which would only be copied more often.
  static constexpr int kRowsPerRound =
      kElementBytes == 8 ? 4
      : kRowBytes == 2   ? 2 * kMostPacksPerRound
                         : std::min<int>(kMostPacksPerRound, ceil_div(kColumnBytesPerRound, kRowBytes));
  // That a thread takes. The most bounds the roundings in its sums, or keeps the grid large.
  static constexpr int kFewestRows = std::min(kRowsPerRound, 16 / kLanes),
                       kMostRows = Pass::kSums > 0 ? kMaxTerms : 64;
  static constexpr int kResidentBlocks = resident_column_blocks<Pass>(kLanes, kElementBytes);
  // A row of a tile is at least two cache lines, if the tensor's rows are that long.
  static constexpr int kWidestTile = kLanes == 1 ? 4 * kWarpSize : kWarpSize;

  // A row here is `joined` rows of the problem.
  int64_t rows, width;
  int joined;
  int tile_packs, tile_rows, tiles_per_block;
  int64_t strips, slices;
  EvenSplit split;
  Offsets stride;
};

template <class Format, class Pass, class Real, int kLanes>
TANHEXP_INLINE void load_columns(const Pass& pass, const Problem& problem, int64_t sample, int64_t column,
                                 Real (&values)[kLanes][Pass::kValues]) {
  const Geometry& shape = problem.geometry;
  auto [plane, position] = divide(column, shape.inner);
  int64_t channel = divide(plane, shape.channels).remainder;
  TANHEXP_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    pass.template load_channel<Format>(problem, {sample, channel}, values[i]);
    if (++position < shape.inner) continue;
    position = 0;
    if (++channel == shape.channels) channel = 0;
  }
}

template <class Pass, class Format, int kLanes>
__global__ void __launch_bounds__(kThreads, Columns<Pass, Format, kLanes>::kResidentBlocks)
    columns_kernel(Pass pass, Problem problem, Columns<Pass, Format, kLanes> plan,
                   Partials<typename Format::Real> partials) {
  using Real = typename Format::Real;
  using Plan = Columns<Pass, Format, kLanes>;
  const Geometry& shape = problem.geometry;
  const int tile_threads = plan.tile_packs * plan.tile_rows, tile_width = plan.tile_packs * kLanes;
  const int tile_in_block = threadIdx.x / tile_threads, member = threadIdx.x % tile_threads;
  const int64_t tile = in_walking_order<Pass>(blockIdx.x, gridDim.x) * plan.tiles_per_block + tile_in_block;
  const auto [nth_slice, strip] = divide(tile, plan.strips);
  const auto [sample, slice] = divide(nth_slice, plan.slices);
  const bool has_tile = tile_in_block < plan.tiles_per_block && sample < shape.samples;
  const int64_t tile_column = strip * tile_width, column = tile_column + member % plan.tile_packs * kLanes;

  Worker<Pass, Format, kLanes> worker;
  if (has_tile && column < plan.width) {
    load_columns<Format>(pass, problem, sample, column, worker.values);
    const int64_t first = slice * plan.tile_rows + member / plan.tile_packs;
    const int64_t row = sample * shape.outer + in_walking_order<Pass>(first, plan.rows) * plan.joined;
    const StraightWalk<Plan::kRowsPerRound> walk{
        addresses<Pass, typename Format::Stored>(problem, row, column), plan.stride,
        plan.split.count_for(first)};
    worker.template run<kLanes>(problem, walk);
  }

  if constexpr (Pass::kSums > 0) {
    __shared__ Real shared[Pass::kSums][kThreads * kLanes];
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kSums; ++k) {
      TANHEXP_UNROLL
      for (int i = 0; i < kLanes; ++i) shared[k][threadIdx.x * kLanes + i] = worker.sums[i][k];
    }
    __syncthreads();
    if (!has_tile) return;
    TANHEXP_KEEP_LOOP
    for (int i = member; i < tile_width && tile_column + i < plan.width; i += tile_threads) {
      Real sums[Pass::kSums] = {};
      for (int row = 0; row < plan.tile_rows; ++row) {
        const int index = (tile_in_block * plan.tile_rows + row) * tile_width + i;
        TANHEXP_UNROLL
        for (int k = 0; k < Pass::kSums; ++k) sums[k] += shared[k][index];
      }
      store_sums<Format>(pass, problem, partials, nth_slice * plan.width + tile_column + i, sums);
    }
  }
}

// A thread with fewer rows spends most of its instructions on loading its columns' values.
constexpr int64_t kRowsWorthSetUp = 16;

// Partial sums may take a quarter of the input's bytes, or what a small input needs to fill the GPU.
constexpr int64_t kInputPerPartialSums = 4;
constexpr int64_t kPartialBytesPerMultiprocessor = 8192;

// Each slice leaves a row of partial sums, so it should have this many rows.
template <class Pass, class Format>
constexpr int64_t kRowsWorthPartials =
    kInputPerPartialSums * Pass::kSums * sizeof(typename Format::Real) / sizeof(typename Format::Stored);

template <class Pass, class Format>
constexpr int64_t kRowsWorthColumns = std::max(kRowsWorthSetUp, kRowsWorthPartials<Pass, Format>);

template <class Pass, class Format>
int64_t affordable_slices(int64_t rows, int64_t columns, const Context& context) {
  if constexpr (Pass::kSums == 0) {
    return rows;
  } else {
    const int64_t slice_bytes = columns * Pass::kSums * sizeof(typename Format::Real);
    return std::max({int64_t{1}, rows / kRowsWorthPartials<Pass, Format>,
                     kPartialBytesPerMultiprocessor * context.multiprocessors / slice_bytes});
  }
}

template <class Pass, class Format, int kLanes>
void launch_joined_columns(const Pass& pass, const Problem& problem, const Context& context, int joined) {
  using Plan = Columns<Pass, Format, kLanes>;
  constexpr auto kKernel = columns_kernel<Pass, Format, kLanes>;
  const Geometry& shape = problem.geometry;

  Plan plan;
  plan.joined = joined;
  plan.rows = shape.outer / joined;
  plan.width = shape.width() * joined;
  const int64_t packs = plan.width / kLanes;
  plan.strips = ceil_div(packs, Plan::kWidestTile);
  plan.tile_packs = static_cast<int>(ceil_div(packs, plan.strips));
  const int64_t walks = shape.samples * plan.strips, block_rows = kThreads / plan.tile_packs;
  plan.tiles_per_block =
      static_cast<int>(std::clamp<int64_t>(block_rows / ceil_div(plan.rows, kRowsWorthSetUp), 1, walks));
  plan.tile_rows = static_cast<int>(block_rows / plan.tiles_per_block);
  const int64_t capacity = block_capacity<kKernel>(context) * plan.tiles_per_block;
  plan.slices = std::min(slices_for(walks, ceil_div(plan.rows, plan.tile_rows), capacity,
                                    {Plan::kFewestRows, kRowsWorthSetUp, Plan::kMostRows}),
                         affordable_slices<Pass, Format>(plan.rows, shape.samples * plan.width, context));
  const int64_t threads_per_column = plan.slices * plan.tile_rows, step = threads_per_column * joined;
  plan.split = EvenSplit(plan.rows, threads_per_column);
  plan.stride = distances<Pass, typename Format::Stored>(problem, kWalksBackwards<Pass> ? -step : step, 0);

  const auto partials = allocate_partials<Pass, typename Format::Real>(
      context, {plan.slices * joined, shape.channels, shape.inner, shape.samples});
  launch(kKernel, ceil_div(walks * plan.slices, plan.tiles_per_block), kThreads, context.stream, pass,
         problem, plan, partials);
  launch_totals<Format>(pass, problem, context, partials);
}

// How many rows to join into one so that every pack is whole and aligned, or 0 if that cannot be done.
// Joining widens the partial sums too, which pays only if many rows remain.
template <class Pass, class Format>
int rows_to_join(const Problem& problem, int lanes) {
  if (!aligned_from_start<Pass, typename Format::Stored>(problem, lanes)) return 0;
  const int64_t outer = problem.geometry.outer, width = problem.geometry.width();
  const int rows = lanes / static_cast<int>(std::gcd(width, int64_t{lanes}));
  if (rows == 1) return problem.inputs[0].pitch % lanes == 0 ? 1 : 0;
  const bool dense = every_operand<Pass>(problem, [&](const Operand& t) { return t.pitch == width; });
  return dense && outer % rows == 0 && outer / rows >= kRowsWorthColumns<Pass, Format> ? rows : 0;
}

template <class Pass, class Format>
void launch_columns(const Pass& pass, const Problem& problem, const Context& context) {
  constexpr int kLanes = kColumnLanes<Pass, Format>;
  if (const int joined = rows_to_join<Pass, Format>(problem, kLanes)) {
    launch_joined_columns<Pass, Format, kLanes>(pass, problem, context, joined);
  } else {
    launch_joined_columns<Pass, Format, 1>(pass, problem, context, 1);
  }
}

}  // namespace tanhexp::cuda
