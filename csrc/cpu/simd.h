// SIMD row operations on GCC's vector extensions. cpu/ is compiled into one library per instruction
// set, and Python loads the best one that the CPU supports.
#pragma once

#include <cstring>
#include <initializer_list>
#include <utility>

#include "common/device.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace dclmdb {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int N = kLanes<T>>
using Vector = typename VectorOf<T, N>::type;

template <class T>
inline Vector<T> load(const T* from) {
  Vector<T> v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class T>
inline void store(T* to, Vector<T> v) {
  std::memcpy(to, &v, sizeof v);
}

template <class T, int N = kLanes<T>>
inline T sum_lanes(Vector<T, N> v) {
  if constexpr (N == 2) {
    return v[0] + v[1];
  } else {
    Vector<T, N / 2> halves[2];
    std::memcpy(halves, &v, sizeof v);
    return sum_lanes<T, N / 2>(halves[0] + halves[1]);
  }
}

inline Vector<float> compute_max(Vector<float> a, Vector<float> b) { return a > b ? a : b; }

inline float reduce_max(Vector<float> v) {
  float maximum = v[0];
  for (int lane = 1; lane < kLanes<float>; ++lane) maximum = std::max(maximum, v[lane]);
  return maximum;
}

// exp(x) for x up to 88, accurate to about 2 ULP. Returns 0 below -87.
inline Vector<float> compute_exp(Vector<float> x) {
  // Adding this constant leaves round(x) in the low mantissa bits.
  constexpr float kShifter = 0x1.8p23f;
  const Vector<float> shifted = x * 1.44269504f + kShifter, exponent = shifted - kShifter;
  const Vector<float> r = x - exponent * 0.693359375f + exponent * 2.12194440e-4f;
  Vector<float> series = r * (1.0f / 720) + 1.0f / 120;
  for (const float term : {1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + term;
  const auto power = Vector<float>((Vector<uint32_t>(shifted) + 127) << 23);
  return x < -87.0f ? Vector<float>{} : series * power;
}

// Returns a bit mask of the lanes that are at least `threshold`.
inline uint32_t find_lanes_at_least(Vector<float> v, float threshold) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(v, _mm512_set1_ps(threshold), _CMP_GE_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Vector<float>(v >= threshold));
#elif defined(__SSE2__)
  return _mm_movemask_ps(Vector<float>(v >= threshold));
#else
  uint32_t mask = 0;
  for (int lane = 0; lane < kLanes<float>; ++lane) mask |= uint32_t{v[lane] >= threshold} << lane;
  return mask;
#endif
}

// Returns whether the CPU has VNNI's fused integer multiply-add. It is emitted as inline assembly,
// so that the rest of the library can be compiled for plain AVX-512.
inline bool has_vnni() {
#ifdef __AVX512F__
  return __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

// Each lane of a and b holds two int16 values. Adds both products to that lane of `sum`.
template <bool kFused = false>
inline void add_pair_products(Vector<int32_t>& sum, Vector<int32_t> a, Vector<int32_t> b) {
#if defined(__AVX512F__)
  Vector<int32_t> next = sum;
  if constexpr (kFused) {
    asm("vpdpwssd %2, %1, %0" : "+v"(next) : "v"(a), "v"(b));
  } else {
    next += Vector<int32_t>(_mm512_madd_epi16(__m512i(a), __m512i(b)));
  }
  sum = next;
#elif defined(__AVX2__)
  sum += Vector<int32_t>(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  sum += Vector<int32_t>(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  sum += (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

// Each lane holds four uint8 values of a and four int8 values of b. Adds the four products to that
// lane of `sum`. The sum of two products must fit in int16.
inline void add_byte_products(Vector<int32_t>& sum, Vector<int32_t> a, Vector<int32_t> b) {
#if defined(__AVX512F__)
  const auto pairs = Vector<int32_t>(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
  add_pair_products(sum, pairs, Vector<int32_t>{} + 0x10001);
#elif defined(__AVX2__)
  const auto pairs = Vector<int32_t>(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
  add_pair_products(sum, pairs, Vector<int32_t>{} + 0x10001);
#else
  using Halves = Vector<int16_t>;
  add_pair_products(sum, a & 0xFF00FF, Vector<int32_t>(Halves(b) << 8 >> 8));
  add_pair_products(sum, a >> 8 & 0xFF00FF, Vector<int32_t>(Halves(b) >> 8));
#endif
}

enum PrefetchHint { kRead, kWrite, kReadLater };  // kReadLater prefetches into L2 only

template <PrefetchHint hint = kRead>
inline void prefetch(const void* address) {
  __builtin_prefetch(address, hint == kWrite, hint == kReadLater ? 2 : 3);
  asm volatile("");  // stops GCC from deleting a function that only prefetches
}

template <PrefetchHint hint = kRead, class T>
inline void prefetch_row(const T* row, int64_t d) {
#pragma GCC unroll 4
  for (int64_t index = 0; index < d; index += 64 / sizeof(T)) prefetch<hint>(row + index);
}

// out[j] = <a, rows[j]>. Two accumulators per row hide the latency of the multiply-add.
template <int N, class T>
inline void compute_dots(const T* a, const T* const* rows, int64_t d, T* out) {
  constexpr int kStep = kLanes<T>;
  Vector<T> even[N] = {}, odd[N] = {};
  int64_t index = 0;
  for (; index + 2 * kStep <= d; index += 2 * kStep) {
    const Vector<T> first = load(a + index), second = load(a + index + kStep);
#pragma GCC unroll 8
    for (int j = 0; j < N; ++j) {
      even[j] += first * load(rows[j] + index);
      odd[j] += second * load(rows[j] + index + kStep);
    }
  }
#pragma GCC unroll 8
  for (int j = 0; j < N; ++j) out[j] = sum_lanes<T>(even[j] + odd[j]);
  for (; index < d; ++index) {
    for (int j = 0; j < N; ++j) out[j] += a[index] * rows[j][index];
  }
}

template <class T>
inline T compute_dot(const T* a, const T* b, int64_t d) {
  T out;
  compute_dots<1>(a, &b, d, &out);
  return out;
}

// out = p * x + q * y, where `out` may be x or y.
template <class T>
inline void combine_rows(T* out, T p, const T* x, T q, const T* y, int64_t d) {
  int64_t index = 0;
  for (; index + kLanes<T> <= d; index += kLanes<T>)
    store(out + index, p * load(x + index) + q * load(y + index));
  for (; index < d; ++index) out[index] = p * x[index] + q * y[index];
}

template <class T>
inline void scale_row(T* out, T p, const T* x, int64_t d) {
  int64_t index = 0;
  for (; index + kLanes<T> <= d; index += kLanes<T>) store(out + index, p * load(x + index));
  for (; index < d; ++index) out[index] = p * x[index];
}

template <class T>
struct Term {
  T factor;
  const T* row;
};

// Sums as many tiles of N vectors as fit from column `index`. Returns the first remaining column.
template <int N, class T, class GetTerm>
inline int64_t sum_tiles(T* out, int64_t index, int64_t d, int64_t count, const GetTerm& get_term) {
  for (; index + N * kLanes<T> <= d; index += N * kLanes<T>) {
    Vector<T> sums[N] = {};
    for (int64_t j = 0; j < count; ++j) {
      const Term<T> term = get_term(j, index, N * kLanes<T>);
#pragma GCC unroll 16
      for (int v = 0; v < N; ++v) sums[v] += term.factor * load(term.row + index + v * kLanes<T>);
    }
#pragma GCC unroll 16
    for (int v = 0; v < N; ++v) store(out + index + v * kLanes<T>, sums[v]);
  }
  return index;
}

// out = the sum of factor * row over `count` terms, accumulated in order in registers. get_term(j,
// column, width) receives the columns being read, so that it can prefetch them.
template <class T, class GetTerm>
inline void compute_weighted_sum(T* out, int64_t d, int64_t count, const GetTerm& get_term) {
  int64_t index = sum_tiles<8>(out, 0, d, count, get_term);
  index = sum_tiles<4>(out, index, d, count, get_term);
  index = sum_tiles<2>(out, index, d, count, get_term);
  index = sum_tiles<1>(out, index, d, count, get_term);
  if (index == d) return;
  std::fill(out + index, out + d, T{0});
  for (int64_t j = 0; j < count; ++j) {
    const Term<T> term = get_term(j, index, d - index);
    for (int64_t column = index; column < d; ++column)
      out[column] += term.factor * term.row[column];
  }
}

template <class T>
inline void compute_weighted_sum(T* out, int64_t d, const Term<T>* terms, int64_t count) {
  compute_weighted_sum(out, d, count, [&](int64_t j, int64_t, int64_t) { return terms[j]; });
}

}  // namespace dclmdb
