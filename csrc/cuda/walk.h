// A thread's path through whole, aligned packs. Each pointer moves by a fixed step, since working out
// every address from a row and a column would take a third of the instructions.
#pragma once

#include "geometry.h"

namespace tanhexp::cuda {

// Deals a run of items out to `takers`, one each in turn.
class Deal {
 public:
  Deal() = default;
  Deal(int64_t items, int64_t takers) : each_(static_cast<int>(items / takers)), left_over_(items % takers) {}

  TANHEXP_INLINE int count_for(int64_t taker) const { return each_ + (taker < left_over_); }

 private:
  int each_;
  int64_t left_over_;
};

// Each walk has two distances, in rows and columns, and next() says whether to go the second.

// Down one column.
struct ColumnWalk {
  static constexpr bool kPrefetches = true;
  int64_t rows;

  TANHEXP_INLINE bool next() { return false; }
  TANHEXP_INLINE int64_t distance(int64_t pitch, bool) const { return rows * pitch; }
};

// Along one channel's planes, wrapping from the end of one row's to the start of the next.
struct PlaneWalk {
  static constexpr bool kPrefetches = false;
  int64_t rows, columns, inner;
  int64_t position;  // In the plane.

  TANHEXP_INLINE bool next() {
    position += columns;
    const bool wraps = position >= inner;
    if (wraps) position -= inner;
    return wraps;
  }

  TANHEXP_INLINE int64_t distance(int64_t pitch, bool wraps) const {
    return rows * pitch + columns + (wraps ? pitch - inner : 0);
  }
};

}  // namespace tanhexp::cuda
