// Storage formats, and the packs of neighbouring elements that a thread moves in one instruction.
#pragma once

#include <limits>

#include "cuda/device_math.h"

namespace tanhexp::cuda {

// A Word fills a register. Packs stay in words until the arithmetic needs them: unpacking sooner
// would make a thread wait for one load before it issues the next.
template <class T>
struct WideFormat {
  using Stored = T;
  using Word = T;
  using Real = T;
  template <bool kSummed>
  using Math = DeviceMath<T, Precision::kFull>;
  static constexpr int kPerWord = 1, kWidestPack = 16 / sizeof(Stored);
  static constexpr Real kLargest = std::numeric_limits<Real>::max();

  static TANHEXP_INLINE Real widen(Stored value) { return value; }
  static TANHEXP_INLINE Real lane(Word word, int) { return word; }
  static TANHEXP_INLINE Word round(const Real* lanes) { return lanes[0]; }
  static TANHEXP_INLINE Stored part(Word word, int) { return word; }
  static TANHEXP_INLINE Word join(const Stored* parts) { return parts[0]; }
};

template <class Half>
struct HalfFormat {
  using Stored = uint16_t;
  using Word = uint32_t;
  using Real = float;
  template <bool kSummed>
  using Math = DeviceMath<float, kSummed ? Precision::kSummedHalves : Precision::kHalf>;
  static constexpr int kPerWord = 2, kWidestPack = 16 / sizeof(Stored);
  static constexpr Real kLargest = Half::kLargest;

  static TANHEXP_INLINE Real widen(Stored value) { return Half::low(value); }
  static TANHEXP_INLINE Real lane(Word word, int i) { return i == 0 ? Half::low(word) : Half::high(word); }
  static TANHEXP_INLINE Word round(const Real* lanes) { return Half::pair(lanes[0], lanes[1]); }
  static TANHEXP_INLINE Stored part(Word word, int i) { return static_cast<Stored>(word >> 16 * i); }
  static TANHEXP_INLINE Word join(const Stored* parts) { return parts[0] | Word{parts[1]} << 16; }
};

// The same storage in packs of one element, which no address misaligns.
template <class Format>
struct Unpacked : Format {
  using Word = typename Format::Stored;
  using Real = typename Format::Real;
  static constexpr int kPerWord = 1, kWidestPack = 1;

  static TANHEXP_INLINE Real lane(Word word, int) { return Format::widen(word); }
  static TANHEXP_INLINE Word round(const Real* lanes) {
    const Real pair[] = {lanes[0], 0};
    return Format::part(Format::round(pair), 0);
  }
  static TANHEXP_INLINE Word part(Word word, int) { return word; }
  static TANHEXP_INLINE Word join(const Word* parts) { return parts[0]; }
};

// Where a pack lies, and which of its lanes hold data. At a ragged edge the others are out of bounds.
struct Site {
  int64_t row, column;
  int begin, end;

  TANHEXP_INLINE bool holds(int lane) const { return begin <= lane && lane < end; }
};

template <class Format, int kLanes>
struct alignas(sizeof(typename Format::Stored) * kLanes) Pack {
  using Stored = typename Format::Stored;
  using Real = typename Format::Real;
  static constexpr int kPerWord = Format::kPerWord, kWords = kLanes / kPerWord;

  typename Format::Word words[kWords];

  static TANHEXP_INLINE Stored* address(const Operand& operand, const Site& site) {
    return static_cast<Stored*>(operand.data) + (site.row * operand.pitch + site.column);
  }

  static TANHEXP_INLINE Pack rounded(const Real* lanes) {
    Pack pack;
    TANHEXP_UNROLL
    for (int w = 0; w < kWords; ++w) pack.words[w] = Format::round(lanes + w * kPerWord);
    return pack;
  }

  TANHEXP_INLINE Real operator[](int lane) const {
    return Format::lane(words[lane / kPerWord], lane % kPerWord);
  }

  TANHEXP_INLINE void load(const Stored* from) { *this = *reinterpret_cast<const Pack*>(from); }
  TANHEXP_INLINE void store(Stored* to) const {
    if constexpr (sizeof words == 16) {
      store_16_bytes(to, words);
    } else {
      *reinterpret_cast<Pack*>(to) = *this;
    }
  }

  TANHEXP_INLINE void load_lanes(const Stored* from, const Site& site, const Pack& padding) {
    Stored parts[kLanes];
    TANHEXP_UNROLL
    for (int i = 0; i < kLanes; ++i) parts[i] = site.holds(i) ? from[i] : padding.part(i);
    TANHEXP_UNROLL
    for (int w = 0; w < kWords; ++w) words[w] = Format::join(parts + w * kPerWord);
  }

  TANHEXP_INLINE void store_lanes(Stored* to, const Site& site) const {
    TANHEXP_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (site.holds(i)) to[i] = part(i);
    }
  }

  TANHEXP_INLINE Stored part(int lane) const { return Format::part(words[lane / kPerWord], lane % kPerWord); }
};

}  // namespace tanhexp::cuda
