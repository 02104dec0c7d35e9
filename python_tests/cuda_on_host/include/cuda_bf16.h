#pragma once

#include <bit>
#include <cstdint>

struct __nv_bfloat16 {
  uint16_t bits;

  __nv_bfloat16() = default;

  // Rounds to nearest, with ties to even.
  __nv_bfloat16(float x) {
    const auto word = std::bit_cast<uint32_t>(x);
    bits = x == x ? (word + 0x7FFF + (word >> 16 & 1)) >> 16 : 0x7FFF;
  }

  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};
