// A table row held in the registers of one warp, and the optimiser step on it.
#pragma once

#include <type_traits>

#include "common/row_update.h"
#include "cuda/launch.cuh"

namespace dclmdb {

// Each lane holds `Packs` packs of `N` columns. Columns from d on are zero.
template <int Packs, int N>
struct WarpRow {
  static constexpr int kColumns = Packs * N * kWarp;
  // The number of row loads that a warp can have in flight without spilling registers.
  static constexpr int kRowsInFlight = Packs * N <= 4 ? 8 : Packs * N <= 8 ? 4 : 1;
  // The widest rows are in local memory, where unrolling only slows compilation.
  static constexpr int kUnroll = Packs * N <= 16 ? 16 : 1;

  Pack<float, N> packs[Packs] = {};

  __device__ static WarpRow load(const float* table, int64_t row, int d) {
    const auto* from = reinterpret_cast<const Pack<float, N>*>(table + row * d);
    WarpRow out;
#pragma unroll kUnroll
    for (int p = 0; p < Packs; ++p) {
      if ((p * kWarp + get_lane_index()) * N < d) out.packs[p] = from[p * kWarp + get_lane_index()];
    }
    return out;
  }

  __device__ void store(float* table, int64_t row, int d) const {
    auto* to = reinterpret_cast<Pack<float, N>*>(table + row * d);
#pragma unroll kUnroll
    for (int p = 0; p < Packs; ++p) {
      if ((p * kWarp + get_lane_index()) * N < d) to[p * kWarp + get_lane_index()] = packs[p];
    }
  }

  __device__ float compute_dot(const WarpRow& other) const {
    float sum = 0;
#pragma unroll kUnroll
    for (int p = 0; p < Packs; ++p) {
      for (int j = 0; j < N; ++j) sum += packs[p].values[j] * other.packs[p].values[j];
    }
    return reduce_warp_sum(sum);
  }

  __device__ WarpRow& add(float factor, const WarpRow& other) {
#pragma unroll kUnroll
    for (int p = 0; p < Packs; ++p) {
      for (int j = 0; j < N; ++j) packs[p].values[j] += factor * other.packs[p].values[j];
    }
    return *this;
  }

  __device__ float compute_inverse_norm() const { return 1 / sqrtf(compute_dot(*this) + 1e-20f); }

  __device__ WarpRow normalize(float norm) const {
    return WarpRow().add(norm * compute_inverse_norm(), *this);
  }

  // Converts the gradient with respect to x.normalize(norm) into the gradient with respect to x.
  __device__ WarpRow backpropagate_normalization(const WarpRow& x, float norm) const {
    const float inverse = x.compute_inverse_norm(), projection = compute_dot(x) * inverse * inverse;
    return WarpRow().add(norm * inverse, *this).add(-norm * inverse * projection, x);
  }

  // Adds factor * table[row] for each of the first `count` lanes, in lane order.
  template <bool kNormalize = false>
  __device__ void add_lanes(int count, float factor, const float* table, uint32_t row, int d) {
    for (int first = 0; first < count; first += kRowsInFlight) {
      WarpRow rows[kRowsInFlight];
#pragma unroll
      for (int j = 0; j < kRowsInFlight; ++j) {
        const uint32_t source_row = __shfl_sync(kAllLanes, row, first + j);
        if (first + j < count) rows[j] = load(table, source_row, d);
      }
#pragma unroll
      for (int j = 0; j < kRowsInFlight; ++j) {
        const float scale = kNormalize ? rows[j].compute_inverse_norm() : 1;
        add(scale * __shfl_sync(kAllLanes, factor, first + j), rows[j]);
      }
    }
  }
};

// Loads a row and its optimiser state on construction, so that the loads overlap the summation of
// its gradient.
template <class Row>
struct RowUpdater {
  Row x;
  RowState state = {};

  __device__ RowUpdater(const Table& table, int64_t row, int d) {
    if (table.values) x = Row::load(table.values, row, d);
    if (table.state) state = table.state[row];
  }

  // Updates the row in place from its summed gradient, or writes that gradient to table.gradient.
  __device__ void apply_gradient(const Table& table, int64_t row, Row gradient, int occurrences,
                                 int d, Rates rates) {
    if (table.gradient)
      return gradient.add(occurrences * rates.l2, x).store(table.gradient, row, d);
    const RowStep step =
        advance_state(state, gradient.compute_dot(gradient) / d, occurrences, rates);
    Row().add(step.value_scale, x).add(step.gradient_scale, gradient).store(table.values, row, d);
    __syncwarp();  // every lane has read the old state
    if (get_lane_index() == 0) table.state[row] = state;
  }
};

inline bool is_aligned(const Table& table) {
  return is_aligned(table.values, 16) && is_aligned(table.gradient, 16);
}

template <class T>
struct TypeTag {
  using type = T;
};

// Calls body(TypeTag<Row>) with the smallest row type that holds d columns.
template <class Body>
void dispatch_row_type(int64_t d, bool aligned, const Body& body) {
  const bool is_vectorized = aligned && d % 4 == 0;
  if (is_vectorized && d <= 128) return body(TypeTag<WarpRow<1, 4>>{});
  if (is_vectorized && d <= 256) return body(TypeTag<WarpRow<2, 4>>{});
  if (d <= 512) return body(TypeTag<WarpRow<16, 1>>{});
  if (d <= 2048) return body(TypeTag<WarpRow<64, 1>>{});
  throw std::invalid_argument("d must be at most 2048 for the CUDA training kernels, got " +
                              std::to_string(d));
}

}  // namespace dclmdb
