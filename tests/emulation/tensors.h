// Buffers of any dtype. Each buffer is exactly as long as its tensor, so that AddressSanitizer sees a stray
// access.
#pragma once

#include <cstring>
#include <vector>

#include "cuda/platform.h"
#include "oracle.h"

namespace tanhexp {

using oracle::Exact;

struct Type {
  DType dtype;
  int bytes, digits;
  Exact smallest_normal, largest;

  template <class T>
  static constexpr Type of(DType dtype) {
    using Limits = std::numeric_limits<T>;
    return {dtype, sizeof(T), Limits::digits, Limits::min(), Limits::max()};
  }

  Type arithmetic() const { return bytes == 8 ? *this : of<float>(DType::kFloat32); }

  Exact ulp(Exact value) const {
    return std::ldexp(Exact{1},
                      std::ilogb(std::clamp(std::abs(value), smallest_normal, largest)) + 1 - digits);
  }

  Exact decode(uint64_t bits) const {
    if (dtype == DType::kFloat16) return cuda::Float16::low(bits);
    if (dtype == DType::kBFloat16) return cuda::BFloat16::low(bits);
    return bytes == 4 ? std::bit_cast<float>(static_cast<uint32_t>(bits)) : std::bit_cast<double>(bits);
  }

  uint64_t encode(Exact value) const {
    if (dtype == DType::kFloat16) return cuda::Float16::round(value);
    if (dtype == DType::kBFloat16) return cuda::BFloat16::round(value);
    return bytes == 4 ? std::bit_cast<uint32_t>(float(value)) : std::bit_cast<uint64_t>(double(value));
  }
};

// In the order of DType.
constexpr Type kTypes[] = {{DType::kFloat16, 2, 11, 0x1p-14, 0x1.ffcp15},
                           {DType::kBFloat16, 2, 8, 0x1p-126, 0x1.fep127},
                           Type::of<float>(DType::kFloat32),
                           Type::of<double>(DType::kFloat64)};

// Rows of `width` elements with `gap` between them, `offset` elements from an aligned address.
// Everything starts as NaN, so that a read from a gap shows in the results.
class Tensor {
 public:
  Tensor(Type type, int64_t rows, int64_t width, int64_t gap = 0, int64_t offset = 0)
      : type_(type),
        width_(width),
        pitch_(width + gap),
        offset_(offset),
        bytes_((offset + rows * pitch_ - gap) * type.bytes, kNaNByte) {}

  Operand operand() { return {bytes_.data() + offset_ * type_.bytes, pitch_}; }

  // These two take a tensor of one column.
  ChannelValue as_values() { return ChannelValue::in_memory(operand().data, pitch_, type_.dtype); }
  ChannelOutput as_output() { return {operand().data, pitch_, type_.dtype}; }

  // Elements are counted without the gaps.
  Exact operator[](int64_t i) const {
    uint64_t bits = 0;
    std::memcpy(&bits, bytes_.data() + place(i), type_.bytes);
    return type_.decode(bits);
  }

  void set(int64_t i, Exact value) {
    const uint64_t bits = type_.encode(value);
    std::memcpy(bytes_.data() + place(i), &bits, type_.bytes);
  }

  bool gaps_are_untouched() const {
    for (size_t byte = 0; byte < bytes_.size(); ++byte) {
      const int64_t i = static_cast<int64_t>(byte / type_.bytes) - offset_;
      if ((i < 0 || i % pitch_ >= width_) && bytes_[byte] != kNaNByte) return false;
    }
    return true;
  }

 private:
  static constexpr unsigned char kNaNByte = 0xff;

  int64_t place(int64_t i) const { return (offset_ + i / width_ * pitch_ + i % width_) * type_.bytes; }

  Type type_;
  int64_t width_, pitch_, offset_;
  std::vector<unsigned char> bytes_;
};

}  // namespace tanhexp
