// The kernel for channels that change every few elements: a thread owns one pack of columns, keeps
// their values and sums in registers, and walks down the rows.
//
// A tile of threads takes one slice of the rows of one strip of columns of one sample. A block is one tile,
// or several if there are too few rows to keep its threads busy. First the block works out the values of each
// plane that its tiles cross, once.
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

// As many blocks as leave enough registers not to spill. Single elements need more blocks for their bytes in
// flight.
template <class Pass>
constexpr int resident_column_blocks(int lanes, int element_bytes) {
  if (lanes > 1 || element_bytes == 8) return 2;
  if (Pass::kInputs < 3) return element_bytes == 2 ? 4 : 3;
  return Pass::kSums < (element_bytes == 2 ? 4 : 1) ? 3 : 2;
}

// In columns. A row of such a tile is at least two cache lines.
constexpr int kWidestTile = 128;

// More tiles in a block would each have very few threads.
constexpr unsigned kMostTilesPerBlock = 32;

struct Tile {
  int64_t sample, first_plane;
  int64_t top, first_row;  // The sample's first row in the problem, and the slice's first row in the sample.
  int64_t column, first_sum;  // Where the tile starts in a row, and in the partial sums.
  unsigned width;  // The last strip may be narrow, and the last block may have spare tiles, of width 0.
  unsigned lead;   // Column i of the tile lies in the tile's plane number (lead + i) / plane_width.
};

TANHEXP_INLINE unsigned at_most(int64_t number, unsigned limit) {
  return number < limit ? static_cast<unsigned>(number) : limit;
}

// Where a thread is in its block.
struct Seat {
  unsigned tile, member;  // The member is the thread's index in its tile.
  unsigned row, column;   // In the tile.
};

template <class Pass, class Format, int kLanes>
struct Columns {
  static constexpr int kRowBytes = Pass::kInputs * kLanes * sizeof(typename Format::Stored);
  static constexpr int kElementBytes = sizeof(typename Format::Stored);
  // float64 is bound by its arithmetic, which would only be copied more often.
  static constexpr int kRowsPerRound =
      kElementBytes == 8 ? 4
      : kRowBytes == 2   ? 2 * kMostPacksPerRound
                         : std::min<int>(kMostPacksPerRound, ceil_div(kColumnBytesPerRound, kRowBytes));
  // The fewest rows for one thread, even if the GPU is not full.
  static constexpr int kFewestRows = std::min(kRowsPerRound, 16 / kLanes);
  // The most rows for one thread. With sums, the limit bounds their rounding error; without, it keeps the
  // grid large.
  static constexpr int kMostRows = Pass::kSums > 0 ? kMaxTerms : 64;
  static constexpr int kResidentBlocks = resident_column_blocks<Pass>(kLanes, kElementBytes);

  // A row here is `joined` rows of the problem.
  int64_t rows, width;
  unsigned joined;
  unsigned tile_width, tile_rows, tile_threads, tiles_per_block;
  unsigned tile_planes;  // The most planes that a row of a tile crosses. Each has a slot of SharedValues.
  unsigned plane_width;  // Capped at kWidestTile, beyond which a tile cannot tell the difference.
  SmallDivisor by_tile_threads, by_tile_packs, by_tile_planes, by_plane_width;
  Divisor by_strips, by_slices;
  EvenSplit split;
  Offsets stride;

  // The threads of a block that work out values, one for each plane of each tile.
  TANHEXP_INLINE unsigned loaders() const { return tiles_per_block * tile_planes; }

  TANHEXP_INLINE Seat seat() const {
    const auto [tile, member] = by_tile_threads.divide(threadIdx.x);
    const auto [row, pack] = by_tile_packs.divide(member);
    return {tile, member, row, pack * kLanes};
  }

  TANHEXP_INLINE Tile tile(const DividedProblem& problem, unsigned nth_in_block) const {
    const Geometry& shape = problem.geometry;
    const int64_t index = in_walking_order<Pass>(blockIdx.x, gridDim.x) * tiles_per_block + nth_in_block;
    const auto [row_of_sums, strip] = by_strips.divide(index);
    const auto [sample, slice] = by_slices.divide(row_of_sums);
    const int64_t column = strip * tile_width;
    const auto [plane, place_in_plane] = problem.by_inner.divide(column);
    return {sample,
            plane,
            sample * shape.outer,
            slice * tile_rows,
            column,
            row_of_sums * width + column,
            sample < shape.samples ? at_most(width - column, tile_width) : 0,
            plane_width - at_most(shape.inner - place_in_plane, plane_width)};
  }

  TANHEXP_INLINE StraightWalk<kRowsPerRound> walk(const Problem& problem, const Tile& tile,
                                                  const Seat& seat) const {
    const int64_t first = tile.first_row + seat.row,
                  row = tile.top + in_walking_order<Pass>(first, rows) * joined;
    return {addresses<Pass, typename Format::Stored>(problem, row, tile.column + seat.column), stride,
            split.count_for(first)};
  }
};

template <class Pass, class Format, int kLanes>
__global__ void __launch_bounds__(kThreads, Columns<Pass, Format, kLanes>::kResidentBlocks)
    columns_kernel(Pass pass, DividedProblem problem, Columns<Pass, Format, kLanes> plan,
                   Partials<typename Format::Real> partials) {
  using Real = typename Format::Real;
  __shared__ SharedValues<Pass, Format> shared_values;
  __shared__ Tile tiles[kMostTilesPerBlock];
  if (threadIdx.x < plan.loaders()) {
    const auto [nth_tile, nth_plane] = plan.by_tile_planes.divide(threadIdx.x);
    const Tile tile = plan.tile(problem, nth_tile);
    if (nth_plane == 0) tiles[nth_tile] = tile;
    // Past the last channel, a joined row starts again with the first.
    const int64_t channel = problem.by_channels.divide(tile.first_plane + nth_plane).remainder;
    if (tile.width > 0) shared_values.load(pass, problem, {tile.sample, channel});
  }
  __syncthreads();

  // The block's last threads may be too few for a tile.
  const Seat seat = plan.seat();
  const bool has_tile = seat.tile < plan.tiles_per_block;
  const Tile& tile = tiles[has_tile ? seat.tile : 0];
  Worker<Pass, Format, kLanes> worker;
  if (has_tile && seat.column < tile.width) {
    TANHEXP_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const unsigned nth_plane = plan.by_plane_width.divide(tile.lead + seat.column + i).quotient;
      shared_values.fetch(seat.tile * plan.tile_planes + nth_plane, worker.values[i]);
    }
    worker.template run<kLanes>(problem, plan.walk(problem, tile, seat));
  }

  if constexpr (Pass::kSums > 0) {
    __shared__ Real shared_sums[Pass::kSums][kThreads * kLanes];
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kSums; ++k) {
      TANHEXP_UNROLL
      for (int i = 0; i < kLanes; ++i) shared_sums[k][threadIdx.x * kLanes + i] = worker.sums[i][k];
    }
    __syncthreads();
    if (!has_tile) return;
    TANHEXP_KEEP_LOOP
    for (unsigned i = seat.member; i < tile.width; i += plan.tile_threads) {
      Real sums[Pass::kSums] = {};
      for (unsigned row = 0; row < plan.tile_rows; ++row) {
        const unsigned index = (seat.tile * plan.tile_rows + row) * plan.tile_width + i;
        TANHEXP_UNROLL
        for (int k = 0; k < Pass::kSums; ++k) sums[k] += shared_sums[k][index];
      }
      store_sums<Format>(pass, problem, partials, tile.first_sum + i, sums);
    }
  }
}

// A thread's set-up, with its wait for the values, takes about as long as kSetUpInRows rows. So a thread
// should take several times as many.
constexpr int64_t kSetUpInRows = 4, kRowsWorthSetUp = 16;

// Partial sums may take a quarter of the input's bytes, or what a small input needs to fill the GPU.
constexpr int64_t kInputPerPartialSums = 4;
constexpr int64_t kPartialBytesPerMultiprocessor = 8192;

// Each slice leaves a row of partial sums, so a slice should have at least this many rows.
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

// How the rows of each strip are shared out: among slices, and in a slice among a tile's rows of threads.
struct RowSharing {
  int64_t slices;
  unsigned tile_rows, tiles_per_block;
};

// A block is one tile, unless it is quicker for several strips to share a block. The estimate of the time
// is the waves of blocks, times the rows and the set-up of one thread.
template <class Plan>
RowSharing quickest_sharing(RowSharing best, int64_t rows, int64_t walks, int64_t block_capacity,
                            unsigned most_tiles) {
  const auto rows_of_thread = [&](const RowSharing& sharing) {
    return ceil_div(rows, sharing.slices * sharing.tile_rows);
  };
  const auto time = [&](const RowSharing& sharing) {
    const int64_t waves = ceil_div(walks * sharing.slices, block_capacity * sharing.tiles_per_block);
    return waves * (rows_of_thread(sharing) + kSetUpInRows);
  };
  const unsigned block_rows = best.tile_rows;
  for (unsigned tiles = 2; tiles <= std::min(most_tiles, block_rows); ++tiles) {
    const RowSharing shared{1, block_rows / tiles, tiles};
    if (rows_of_thread(shared) > Plan::kMostRows) break;
    if (time(shared) < time(best)) best = shared;
    if (walks <= block_capacity * tiles) break;
  }
  return best;
}

template <class Pass, class Format, int kLanes>
void launch_joined_columns(const Pass& pass, const DividedProblem& problem, const Context& context,
                           int joined) {
  using Plan = Columns<Pass, Format, kLanes>;
  constexpr auto kKernel = columns_kernel<Pass, Format, kLanes>;
  const Geometry& shape = problem.geometry;

  Plan plan;
  plan.joined = joined;
  plan.rows = shape.outer / joined;
  plan.width = shape.width() * joined;
  // Where each column is a channel and threads have few rows, the values and partial sums are much of the
  // work. A tile of half the width has half of both, and so small a tensor suffers little from shorter reads.
  const int64_t capacity = block_capacity<kKernel>(context);
  const bool is_short = shape.inner == 1 && shape.elements() < capacity * kThreads * kLanes * kRowsWorthSetUp;
  const int64_t strips = ceil_div(plan.width, is_short ? kWidestTile / 2 : kWidestTile),
                walks = shape.samples * strips;
  const int tile_packs = static_cast<int>(ceil_div(plan.width / kLanes, strips));
  plan.tile_width = tile_packs * kLanes;
  plan.plane_width = static_cast<unsigned>(std::min<int64_t>(shape.inner, kWidestTile));
  plan.tile_planes = static_cast<unsigned>(ceil_div(plan.tile_width - 1, plan.plane_width)) + 1;

  const unsigned block_rows = kThreads / tile_packs;
  const int64_t slices_if_alone =
      std::min(slices_for(walks, ceil_div(plan.rows, block_rows), capacity,
                          {Plan::kFewestRows, kRowsWorthSetUp, Plan::kMostRows}),
               affordable_slices<Pass, Format>(plan.rows, shape.samples * plan.width, context));
  const auto [slices, tile_rows, tiles_per_block] =
      quickest_sharing<Plan>({slices_if_alone, block_rows, 1}, plan.rows, walks, capacity,
                             std::min(kMostTilesPerBlock, kThreads / plan.tile_planes));
  plan.tile_rows = tile_rows;
  plan.tile_threads = tile_rows * tile_packs;
  plan.tiles_per_block = tiles_per_block;

  plan.by_tile_threads = SmallDivisor(plan.tile_threads);
  plan.by_tile_packs = SmallDivisor(tile_packs);
  plan.by_tile_planes = SmallDivisor(plan.tile_planes);
  plan.by_plane_width = SmallDivisor(plan.plane_width);
  plan.by_strips = Divisor(strips);
  plan.by_slices = Divisor(slices);
  const int64_t threads_per_column = slices * plan.tile_rows, step = threads_per_column * joined;
  plan.split = EvenSplit(plan.rows, threads_per_column);
  plan.stride = distances<Pass, typename Format::Stored>(problem, kWalksBackwards<Pass> ? -step : step, 0);

  const auto partials = allocate_partials<Pass, typename Format::Real>(
      context, {slices * joined, shape.channels, shape.inner, shape.samples});
  launch(kKernel, ceil_div(walks * slices, plan.tiles_per_block), kThreads, context.stream, pass, problem,
         plan, partials);
  launch_totals<Format>(pass, problem, context, partials);
}

// How many rows to join into one so that every pack is whole and aligned, or 0 if no number will do.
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
void launch_columns(const Pass& pass, const DividedProblem& problem, const Context& context) {
  constexpr int kLanes = kColumnLanes<Pass, Format>;
  if (const int joined = rows_to_join<Pass, Format>(problem, kLanes)) {
    launch_joined_columns<Pass, Format, kLanes>(pass, problem, context, joined);
  } else {
    launch_joined_columns<Pass, Format, 1>(pass, problem, context, 1);
  }
}

}  // namespace tanhexp::cuda
