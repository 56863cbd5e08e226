// Storage formats, and the packs of neighbouring elements that a thread moves in one instruction.
// A lane is one element of a pack.
#pragma once

#include <limits>
#include <type_traits>

#include "cuda/device_math.h"

namespace tanhexp::cuda {

// A Word fills a register. Packs stay in words until the arithmetic needs them: unpacking sooner
// would make a thread wait for one load before it issues the next.
template <class T>
struct WideFormat {
  using Stored = T;
  using Word = T;
  using Real = T;
  template <bool kHigherOrder>
  using Math = LibraryMath<T>;
  static constexpr DType kDType = sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;
  // One float64 is already a wide enough load, and packs of two would double its kernels.
  static constexpr int kPerWord = 1, kWidestPack = sizeof(T) == 4 ? 4 : 1;

  static TANHEXP_INLINE Real lane(Word word, int) { return word; }
  static TANHEXP_INLINE Word round(const Real* lanes) { return lanes[0]; }
};

template <class Half>
struct HalfFormat {
  using Stored = uint16_t;
  using Word = uint32_t;
  using Real = float;
  template <bool kHigherOrder>
  using Math = ApproximateMath<kHigherOrder>;
  static constexpr DType kDType = Half::kDType;
  static constexpr int kPerWord = 2, kWidestPack = 8;

  static TANHEXP_INLINE Real lane(Word word, int i) { return i == 0 ? Half::low(word) : Half::high(word); }
  static TANHEXP_INLINE Word round(const Real* lanes) { return Half::pair(lanes[0], lanes[1]); }
};

template <class Format, int kLanes>
struct alignas(sizeof(typename Format::Stored) * kLanes) Pack {
  using Real = typename Format::Real;
  using Word = std::conditional_t<kLanes == 1, typename Format::Stored, typename Format::Word>;
  static constexpr int kPerWord = Format::kPerWord, kWords = ceil_div(kLanes, kPerWord);

  Word words[kWords];

  // Reads whole words, so `lanes` must be that long.
  static TANHEXP_INLINE Pack rounded(const Real* lanes) {
    Pack pack;
    TANHEXP_UNROLL
    for (int w = 0; w < kWords; ++w) pack.words[w] = static_cast<Word>(Format::round(lanes + w * kPerWord));
    return pack;
  }

  TANHEXP_INLINE Real operator[](int lane) const {
    return Format::lane(words[lane / kPerWord], lane % kPerWord);
  }
};

}  // namespace tanhexp::cuda
