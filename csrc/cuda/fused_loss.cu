// One warp per example. Its lanes stride over the columns, N at a time.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/fused_loss.h"
#include "cuda/launch.cuh"

namespace dclmdb {
namespace {

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

constexpr int kNegativesPerStep = 4;

// N columns of one row, in the accumulation type.
template <class T, int N>
struct Columns {
  Accumulator<T> values[N] = {};

  __device__ static Columns load(const Rows& rows, int64_t example, int64_t k, int64_t column) {
    Columns out;
    if (!rows.data) return out;
    const auto pack = *reinterpret_cast<const Pack<T, N>*>(rows.get_row<T>(example, k) + column);
    for (int j = 0; j < N; ++j) out.values[j] = static_cast<Accumulator<T>>(pack.values[j]);
    return out;
  }

  __device__ void store(const Rows& rows, int64_t example, int64_t k, int64_t column) const {
    if (!rows.data) return;
    Pack<T, N> pack;
    for (int j = 0; j < N; ++j) pack.values[j] = static_cast<T>(values[j]);
    *reinterpret_cast<Pack<T, N>*>(rows.get_row<T>(example, k) + column) = pack;
  }

  __device__ Accumulator<T> compute_dot(const Columns& other) const {
    Accumulator<T> sum = 0;
    for (int j = 0; j < N; ++j) sum += values[j] * other.values[j];
    return sum;
  }

  __device__ Columns& add(Accumulator<T> factor, const Columns& other) {
    for (int j = 0; j < N; ++j) values[j] += factor * other.values[j];
    return *this;
  }
};

template <class T, int N>
__global__ void compute_loss_kernel(FusedLoss op, LossScales<Accumulator<T>> scales) {
  using C = Columns<T, N>;
  using W = Accumulator<T>;
  const int64_t e = get_thread_index() / kWarp;
  if (e >= op.examples) return;
  const LossRows& rows = op.rows;
  const bool is_first_lane = get_lane_index() == 0;
  W* score_gradients = static_cast<W*>(op.score_gradients) + op.get_gradient_offset(e);

  W wz = 0, uz = 0, wi = 0;
  for (int64_t c = get_lane_index() * N; c < op.d; c += kWarp * N) {
    const C w = C::load(rows.w, e, 0, c), z = C::load(rows.z_pos, e, 0, c);
    const C u = C::load(rows.u, e, 0, c), i = C::load(rows.i_pos, e, 0, c);
    wz += w.compute_dot(z), uz += u.compute_dot(z), wi += w.compute_dot(i);
  }
  ExampleLoss<W> loss(scales, op.weights ? static_cast<const W*>(op.weights)[e] : 1,
                      reduce_warp_sum(wz));
  const W u_gradient = rows.u.data ? loss.add_hinge(reduce_warp_sum(uz)) : 0;
  const W i_gradient = rows.i_pos.data ? loss.add_hinge(reduce_warp_sum(wi)) : 0;

  for (int64_t k = 0; k < op.negatives; k += kNegativesPerStep) {
    W scores[kNegativesPerStep] = {};
    for (int64_t c = get_lane_index() * N; c < op.d; c += kWarp * N) {
      const C w = C::load(rows.w, e, 0, c);
#pragma unroll
      for (int j = 0; j < kNegativesPerStep; ++j) {
        scores[j] += w.compute_dot(C::load(rows.z_neg, e, select_min(k + j, op.negatives - 1), c));
      }
    }
#pragma unroll
    for (int j = 0; j < kNegativesPerStep; ++j) {
      if (k + j >= op.negatives) break;
      const W slope = loss.add_negative(reduce_warp_sum(scores[j]));
      if (is_first_lane) score_gradients[kScoreNegatives + k + j] = slope;
    }
  }
  if (is_first_lane) {
    score_gradients[kScoreU] = u_gradient;
    score_gradients[kScoreI] = i_gradient;
    score_gradients[kScorePositive] = loss.get_positive_gradient();
    static_cast<W*>(op.losses)[e] = loss.get_value();
  }
}

// The loss is summed by one block, so that the summation order is fixed.
constexpr int kTotalThreads = kWarp * kWarp;

template <class W>
__global__ void sum_losses_kernel(const W* losses, int64_t examples, W scale, W* total) {
  __shared__ W warp_totals[kWarp];
  W sum = 0;
#pragma unroll 16
  for (int64_t e = threadIdx.x; e < examples; e += kTotalThreads) sum += losses[e];
  sum = reduce_warp_sum(sum);
  if (get_lane_index() == 0) warp_totals[threadIdx.x / kWarp] = sum;
  __syncthreads();
  sum = reduce_warp_sum(warp_totals[get_lane_index()]);
  if (threadIdx.x == 0) *total = scale * sum;
}

template <class T, int N>
__global__ void compute_gradients_kernel(FusedLossBackward op) {
  using C = Columns<T, N>;
  using W = Accumulator<T>;
  const int64_t e = get_thread_index() / kWarp;
  if (e >= op.examples) return;
  const LossRows &rows = op.rows, &out = op.gradients;
  const W* score_gradients = static_cast<const W*>(op.score_gradients) + op.get_gradient_offset(e);
  const W scale = static_cast<const W*>(op.loss_gradient)[e * op.loss_gradient_stride] *
                  W(op.loss_gradient_scale);
  const W positive = scale * score_gradients[kScorePositive];
  const W u_gradient = scale * score_gradients[kScoreU],
          i_gradient = scale * score_gradients[kScoreI];

  for (int64_t c = get_lane_index() * N; c < op.d; c += kWarp * N) {
    const C w = C::load(rows.w, e, 0, c), z = C::load(rows.z_pos, e, 0, c);
    // The row of an inactive hinge contributes to no gradient, so it is not loaded.
    const C u = u_gradient != 0 ? C::load(rows.u, e, 0, c) : C();
    const C i = i_gradient != 0 ? C::load(rows.i_pos, e, 0, c) : C();
    C dw;
#pragma unroll 4
    for (int64_t k = 0; k < op.negatives; ++k) {
      dw.add(scale * score_gradients[kScoreNegatives + k], C::load(rows.z_neg, e, k, c));
    }
    dw.add(positive, z).add(i_gradient, i).store(out.w, e, 0, c);
    C().add(positive, w).add(u_gradient, u).store(out.z_pos, e, 0, c);
    C().add(u_gradient, z).store(out.u, e, 0, c);
    C().add(i_gradient, w).store(out.i_pos, e, 0, c);
    for (int64_t k = 0; k < op.negatives; ++k) {
      C().add(scale * score_gradients[kScoreNegatives + k], w).store(out.z_neg, e, k, c);
    }
  }
}

// Calls body(T{}, N) with the element type and the largest pack size that alignment allows.
template <class T, class Body>
void dispatch_pack_size(const LossInput& op, const Body& body) {
  constexpr int kPackSize = std::is_same_v<T, double> ? 2 : 4;
  bool is_vectorized = op.d % kPackSize == 0;
  for (const Rows& r : {op.rows.w, op.rows.z_pos, op.rows.z_neg, op.rows.u, op.rows.i_pos}) {
    is_vectorized &= is_aligned(r.data, kPackSize * sizeof(T)) &&
                     r.example_stride % kPackSize == 0 && r.negative_stride % kPackSize == 0;
  }
  is_vectorized ? body(T{}, std::integral_constant<int, kPackSize>{})
                : body(T{}, std::integral_constant<int, 1>{});
}

template <class Body>
void dispatch_layout(const LossInput& op, const Body& body) {
  if (op.dtype == Dtype::kFloat32) dispatch_pack_size<float>(op, body);
  if (op.dtype == Dtype::kFloat64) dispatch_pack_size<double>(op, body);
  if (op.dtype == Dtype::kFloat16) dispatch_pack_size<__half>(op, body);
  if (op.dtype == Dtype::kBFloat16) dispatch_pack_size<__nv_bfloat16>(op, body);
}

}  // namespace

void run_op(const FusedLoss& op, Device& device) {
  dispatch_layout(op, [&](auto type, auto width) {
    using W = Accumulator<decltype(type)>;
    launch(device, make_grid(op.examples * kWarp),
           compute_loss_kernel<decltype(type), decltype(width)::value>, op,
           LossScales<W>(op.settings, op.negatives));
    if (!op.total) return;
    launch(device, {1, kTotalThreads}, sum_losses_kernel<W>, static_cast<const W*>(op.losses),
           op.examples, op.total_scale, static_cast<W*>(op.total));
  });
}

void run_op(const FusedLossBackward& op, Device& device) {
  dispatch_layout(op, [&](auto type, auto width) {
    launch(device, make_grid(op.examples * kWarp),
           compute_gradients_kernel<decltype(type), decltype(width)::value>, op);
  });
}

}  // namespace dclmdb
