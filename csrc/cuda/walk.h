// A thread's path through the tensors. Each address moves by a fixed stride, since working an address out
// from a row and a column would take a third of the instructions.
//
// A walk goes in rounds of up to kPacks packs. has(p) says whether this round has a pack p, address(k, p)
// where operand k keeps that pack, and next() moves to the next round. Addresses are integers, because a walk
// ends outside its tensors.
#pragma once

#include "cuda/divisor.h"

namespace tanhexp::cuda {

constexpr int kMaxOperands = kMaxInputs + kMaxOutputs;

template <class Pass>
constexpr int kOperands = Pass::kInputs + Pass::kOutputs;

// The inputs come first, then the outputs.
template <class Pass>
constexpr const Operand& operand(const Problem& problem, int k) {
  return k < Pass::kInputs ? problem.inputs[k] : problem.outputs[k - Pass::kInputs];
}

// For each operand, an address or a distance in bytes. A negative distance wraps around.
struct Offsets {
  uintptr_t of[kMaxOperands];

  TANHEXP_INLINE void operator+=(const Offsets& other) {
    TANHEXP_UNROLL
    for (int k = 0; k < kMaxOperands; ++k) of[k] += other.of[k];
  }
};

template <class Pass, class Stored>
constexpr Offsets distances(const Problem& problem, int64_t rows, int64_t columns) {
  Offsets bytes{};
  for (int k = 0; k < kOperands<Pass>; ++k) {
    bytes.of[k] = (rows * operand<Pass>(problem, k).pitch + columns) * sizeof(Stored);
  }
  return bytes;
}

template <class Pass, class Stored>
TANHEXP_INLINE Offsets addresses(const Problem& problem, int64_t row, int64_t column) {
  Offsets bytes = distances<Pass, Stored>(problem, row, column);
  TANHEXP_UNROLL
  for (int k = 0; k < kOperands<Pass>; ++k) {
    bytes.of[k] += reinterpret_cast<uintptr_t>(operand<Pass>(problem, k).data);
  }
  return bytes;
}

// Thread i of `threads` takes items i, i + threads, i + 2 * threads and so on.
class EvenSplit {
 public:
  EvenSplit() = default;
  EvenSplit(int64_t items, int64_t threads)
      : each_(static_cast<int>(items / threads)), left_over_(items % threads) {}

  TANHEXP_INLINE int count_for(int64_t thread) const { return each_ + (thread < left_over_); }

 private:
  int each_;
  int64_t left_over_;
};

// start + count * stride. A round needs each count in turn, so this costs one addition for each pack,
// where a 64-bit product would cost several instructions.
template <class Integer>
TANHEXP_INLINE Integer after_strides(Integer start, int count, Integer stride) {
  TANHEXP_UNROLL
  for (int i = 0; i < count; ++i) start += stride;
  return start;
}

// The same stride from each pack to the next: down a column, or along a dense tensor.
template <int kPacksPerRound>
struct StraightWalk {
  static constexpr int kPacks = kPacksPerRound;

  Offsets at, stride;
  int packs_left;

  // The compiler must not infer has(0) from !done(): see Worker::run.
  TANHEXP_INLINE bool done() const { return opaque(packs_left) <= 0; }
  TANHEXP_INLINE bool has(int p) const { return p < packs_left; }
  TANHEXP_INLINE uintptr_t address(int k, int p) const { return after_strides(at.of[k], p, stride.of[k]); }

  TANHEXP_INLINE void next() {
    packs_left -= kPacks;
    TANHEXP_UNROLL
    for (int k = 0; k < kMaxOperands; ++k) at.of[k] = address(k, kPacks);
  }
};

// How threads share out one channel's planes. Each plane's packs are cut into as many parts as a round has
// packs, and a round takes the pack at one position in each part. So only whole rounds change rows.
struct PlanePath {
  int64_t packs;             // The packs in a plane.
  int64_t part, short_part;  // The packs in each whole part, and after the last whole part.
  Divisor by_part;
  int whole_parts;
  EvenSplit rounds;
  int64_t advance;  // From the position of one of a thread's rounds to the position of its next round.
  Offsets stride;
  Offsets to_next_row;  // Added when the position passes the end of the part.
};

template <int kPacksPerRound>
struct PlaneWalk {
  static constexpr int kPacks = kPacksPerRound;

  const PlanePath& path;
  Offsets at;
  int64_t position;
  int rounds_left;
  int packs = count_packs();  // In this round.

  TANHEXP_INLINE int count_packs() const { return path.whole_parts + (position < path.short_part); }

  TANHEXP_INLINE bool done() const { return rounds_left <= 0; }
  TANHEXP_INLINE bool has(int p) const { return p < packs; }

  TANHEXP_INLINE void next() {
    --rounds_left;
    position += path.advance;
    at += path.stride;
    if (position >= path.part) {
      position -= path.part;
      at += path.to_next_row;
    }
    packs = count_packs();
  }
};

// A plane's body: its aligned packs. Each row's plane may start at another alignment, so `at` runs one
// element short of a pack ahead, and is rounded down.
template <int kPacks, int kPackBytes>
struct BodyWalk : PlaneWalk<kPacks> {
  TANHEXP_INLINE uintptr_t address(int k, int p) const {
    return after_strides<uintptr_t>(this->at.of[k] / kPackBytes * kPackBytes, p,
                                    this->path.part * kPackBytes);
  }
};

// A plane's edges: the elements before and after its body, as packs of one. `at` runs as if the body had
// been cut out.
template <int kPacks, class Stored, int kBodyLanes>
struct EdgeWalk : PlaneWalk<kPacks> {
  uintptr_t body_bytes;

  TANHEXP_INLINE uintptr_t address(int k, int p) const {
    // Edges are short wherever there is a body, so 32 bits are enough to compare.
    const unsigned before_body = (this->position - this->at.of[0] / sizeof(Stored)) % kBodyLanes;
    const bool after_body =
        static_cast<unsigned>(after_strides(this->position, p, this->path.part)) >= before_body;
    return after_strides<uintptr_t>(this->at.of[k], p, this->path.part * sizeof(Stored)) +
           (after_body ? body_bytes : 0);
  }
};

}  // namespace tanhexp::cuda
