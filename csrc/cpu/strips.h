// How the CPU divides a Geometry among tiles and threads.
//
// A strip is a run of channels, whose values are laid out once and then serve all of the strip's tiles.
//   Planes:  a strip is one channel of one sample, and its tiles are pieces of that channel's planes.
//   Columns: a strip is as many of a sample's channels as fit a tile's width, and a tile is one or more rows
//            of the strip. Where a sample is one short row, a strip is several samples, and has one tile.
// A task is a slice of one strip's tiles.
#pragma once

#include <algorithm>
#include <numeric>

#include "geometry.h"

namespace tanhexp::cpu {

// `rows` runs of `width` elements, from (row, column).
struct Region {
  int64_t row, column, rows, width;
};

class Strips {
 public:
  Strips(const Geometry& shape, int64_t tile_size, int64_t step, int64_t max_threads) : shape_(shape) {
    const bool has_short_samples = shape.samples > 1 && shape.outer == 1 && 2 * shape.width() <= tile_size;
    // With few rows, laying out a value for every column would cost as much as the arithmetic.
    planes = 2 * shape.inner >= tile_size || (shape.outer <= 2 && shape.inner >= 4 * step) ||
             (shape.outer <= 2 && shape.channels == 1 && !has_short_samples);
    if (planes) {
      piece_ = tile_size;
      tiles = shape.outer * ceil_div(shape.inner, piece_);
    } else if (has_short_samples) {
      samples_per_strip_ = std::min(shape.samples, tile_size / shape.width());
      channels_per_strip = samples_per_strip_ * shape.channels;
      tiles = 1;
    } else {
      channels_per_strip = std::min(shape.channels, tile_size / shape.inner);
      if (channels_per_strip == shape.channels) rows_per_tile = rows_for_narrow(tile_size, step);
      tiles = ceil_div(shape.outer, rows_per_tile);
    }
    per_sample_ = ceil_div(shape.channels, channels_per_strip);
    count = ceil_div(shape.samples, samples_per_strip_) * per_sample_;
    threads = std::clamp<int64_t>(shape.elements() / kElementsPerThread, 1, max_threads);
    // A few strips of unequal width would leave threads idle, unless every thread has a slice of each.
    slices = count >= 8 * threads ? 1 : std::min(threads, tiles);
  }

  Channel first_channel(int64_t strip) const {
    return {strip / per_sample_ * samples_per_strip_, strip % per_sample_ * channels_per_strip};
  }

  int64_t channels_from(Channel first) const {
    return std::min(channels_per_strip, samples_from(first) * shape_.channels - first.index);
  }

  // A tile of the strip that starts at `first`.
  Region region(Channel first, int64_t tile) const {
    const int64_t top = first.sample * shape_.outer, column = first.index * shape_.inner;
    if (planes) {
      const int64_t pieces = tiles / shape_.outer, offset = tile % pieces * piece_;
      return {top + tile / pieces, column + offset, 1, std::min(piece_, shape_.inner - offset)};
    }
    if (samples_per_strip_ > 1) return {top, 0, samples_from(first), shape_.width()};
    const int64_t row = tile * rows_per_tile;
    return {top + row, column, std::min(rows_per_tile, shape_.outer - row),
            channels_from(first) * shape_.inner};
  }

  bool planes;
  int64_t count, channels_per_strip = 1, rows_per_tile = 1;
  int64_t tiles;  // In each strip.
  int64_t threads, slices;

 private:
  // With fewer elements, waking a thread costs more than it saves.
  static constexpr int64_t kElementsPerThread = 8192;

  int64_t samples_from(Channel first) const {
    return std::min(samples_per_strip_, shape_.samples - first.sample);
  }

  // Enough rows to make a tile worth its overhead, in whole steps where that fits.
  int64_t rows_for_narrow(int64_t tile_size, int64_t step) const {
    const int64_t width = shape_.width(), whole_steps = step / std::gcd(width, step);
    const int64_t wanted = std::max(shape_.outer / 8, ceil_div(4 * step, width));
    const int64_t rows = std::min({wanted, tile_size / width, shape_.outer});
    return rows >= whole_steps ? rows - rows % whole_steps : rows;
  }

  Geometry shape_;
  int64_t per_sample_, samples_per_strip_ = 1, piece_ = 0;
};

}  // namespace tanhexp::cpu
