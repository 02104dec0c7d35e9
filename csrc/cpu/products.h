// Register-tiled matrix products, in float32 or on bfloat16 pairs with float32 accumulation.
//
// Operands are arrays of 32-bit words. A word holds kDepth elements of the reduction axis.
#pragma once

#include <type_traits>

#include "cpu/simd.h"

namespace dclmdb {

using Floats = Vector<float>;

constexpr int kTileRows = 4, kTileVectors = kVectorBytes == 64 ? 4 : 2;
constexpr int kPanel = kTileVectors * kLanes<float>;

struct Float32Precision {
  static constexpr int kDepth = 1;

  static Floats load_words(const float* first, int64_t) { return load(first); }
  static Floats add_product(Floats sum, Floats a, Floats b) { return sum + a * b; }
};

#ifdef __AVX512F__
struct BFloat16Precision {
  static constexpr int kDepth = 2;

  static Floats load_words(const float* first, int64_t pair_stride) {
    using Bits = Vector<uint32_t>;
    const Bits low = Bits(load(first)) + 0x8000, high = Bits(load(first + pair_stride)) + 0x8000;
    return Floats(low >> 16 | (high & 0xFFFF0000));
  }

  // Inline assembly, so that the rest of the library can be compiled for plain AVX-512.
  static Floats add_product(Floats sum, Floats a, Floats b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
#endif

template <class Body>
void dispatch_precision([[maybe_unused]] bool allow_bfloat16, const Body& body) {
#ifdef __AVX512F__
  if (allow_bfloat16 && __builtin_cpu_supports("avx512bf16")) return body(BFloat16Precision{});
#endif
  body(Float32Precision{});
}

struct Strided {
  const float* words;
  int64_t row_stride, depth_stride;
};

// out[kTileRows, kPanel] = start + a[kTileRows, count] b[count, kPanel]. `start` may be `out`.
template <class Precision>
inline void add_tile(float* out, int64_t out_stride, const float* start, int64_t start_stride,
                     Strided a, const float* b, int64_t count) {
  Floats sums[kTileRows][kTileVectors];
#pragma GCC unroll 16
  for (int index = 0; index < kTileRows * kTileVectors; ++index) {
    const int r = index / kTileVectors, v = index % kTileVectors;
    sums[r][v] = load(start + r * start_stride + v * kLanes<float>);
  }
  for (int64_t k = 0; k < count; ++k, b += kPanel, a.words += a.depth_stride) {
    Floats right[kTileVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) right[v] = load(b + v * kLanes<float>);
#pragma GCC unroll 4
    for (int r = 0; r < kTileRows; ++r) {
      uint32_t bits;
      std::memcpy(&bits, a.words + r * a.row_stride, sizeof bits);
      const auto left = Floats(Vector<uint32_t>{} + bits);
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v)
        sums[r][v] = Precision::add_product(sums[r][v], left, right[v]);
    }
  }
#pragma GCC unroll 16
  for (int index = 0; index < kTileRows * kTileVectors; ++index) {
    const int r = index / kTileVectors, v = index % kTileVectors;
    store(out + r * out_stride + v * kLanes<float>, sums[r][v]);
  }
}

}  // namespace dclmdb
