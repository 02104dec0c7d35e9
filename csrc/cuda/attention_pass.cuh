// For each row a_r, computes the sum over rows b_c of exp(<a_r, b_c> + shift_c) * factor_c * b_c,
// with the logits held only in registers, as in FlashAttention.
//
// An operand is one bfloat16 term, or two: the rounded value and its residual. Three products of
// terms then give 16 significand bits, much faster than float32 arithmetic.
#pragma once

#include <cuda_pipeline.h>

#include <cfloat>

#include "cuda/tensor_cores.cuh"

namespace dclmdb {

constexpr int kPassThreads = 128;
constexpr int kStageColumns = 32;  // columns per shared-memory stage
constexpr int kRowPadding = 128;   // row counts are zero-padded to a multiple of this

struct SplitMatrix {
  Pair* pairs;  // [padded rows, terms, width / 2]
  int64_t rows;
};

// The columns are divided into `splits` to fill the GPU. Each split writes partial sums per row.
struct AttentionPass {
  SplitMatrix a, b;
  const float *shifts, *factors;  // [b.rows]; factors may be null
  int splits;
  float *max_logit, *exp_sums;  // [a.rows, splits]; exp_sums is relative to max_logit
  float* sums;                  // [a.rows, splits, width], relative to max_logit; may be null
};

// A warp handles kTiles tiles of 16 rows. Each lane holds part of two rows of a tile, indexed by
// `half`.
template <int kWidth, int kTerms, int kTiles>
struct WarpTile {
  static constexpr int kPaddedDim = kWidth, kTermCount = kTerms;
  static constexpr int kRows = kPassThreads / kWarp * kTiles * 16;
  static constexpr int kRowPairs = kTerms * kWidth / 2;
  using Stage = Pair[kStageColumns][kRowPairs + 4];  // + 4 avoids bank conflicts
  using Logits = float[kTiles][kStageColumns / 8][4];

  const AttentionPass& op;
  const int64_t first_row;
  const int lane_row = get_lane_index() / 4, lane_column = get_lane_index() % 4 * 2;
  Pair rows[kTiles][kWidth / 16][kTerms][4];
  float sums[kTiles][kWidth / 8][4] = {}, max_logit[kTiles][2], exp_sums[kTiles][2] = {};

  __device__ WarpTile(const AttentionPass& op, int64_t first_row) : op(op), first_row(first_row) {
    unroll_loop<kTiles>([&](int t) {
      max_logit[t][0] = max_logit[t][1] = -FLT_MAX;
      unroll_loop<kWidth / 16 * kTerms * 4>([&](int index) {
        const int k = index / 4 / kTerms, term = index / 4 % kTerms, j = index % 4;
        rows[t][k][term][j] = op.a.pairs[get_row(t, j % 2) * kRowPairs + term * kWidth / 2 + k * 8 +
                                         j / 2 * 4 + lane_column / 2];
      });
    });
  }

  __device__ int64_t get_row(int t, int half) const {
    return first_row + t * 16 + half * 8 + lane_row;
  }

  __device__ void fetch_stage(Stage& stage, int64_t first) const {
    const Pair* from = op.b.pairs + first * kRowPairs;
    unroll_loop<kStageColumns * kRowPairs / 4 / kPassThreads>([&](int round) {
      const int index = (round * kPassThreads + threadIdx.x) * 4;
      __pipeline_memcpy_async(&stage[index / kRowPairs][index % kRowPairs], from + index, 16);
    });
    __pipeline_commit();
  }

  // Accumulates the products of terms for two adjacent tiles, except residual * residual.
  __device__ static void multiply(float (*to)[4], const Pair (&a)[kTerms][4],
                                  const Pair (&b)[kTerms][4]) {
    unroll_loop<2 * (2 * kTerms - 1)>([&](int index) {
      multiply_add(to[index % 2], a[index / 2 == 1], b[index / 2 == 2] + index % 2 * 2);
    });
  }

  __device__ void compute_logits(Logits& logits, const Stage& stage) const {
    const int tile = get_lane_index() / 8, row = tile / 2 * 8 + get_lane_index() % 8;
    unroll_loop<kWidth / 16 * kStageColumns / 16>([&](int index) {
      const int k = index / (kStageColumns / 16), c = index % (kStageColumns / 16);
      Pair b[kTerms][4];
      unroll_loop<kTerms>([&](int term) {
        load_tiles<false>(b[term], &stage[c * 16 + row][term * kWidth / 2 + k * 8 + tile % 2 * 4]);
      });
      unroll_loop<kTiles>([&](int t) { multiply(logits[t] + 2 * c, rows[t][k], b); });
    });
  }

  __device__ void exponentiate_logits(Logits& logits, int t, int half) {
    auto get_logit = [&](int index) -> float& {
      return logits[t][index / 2][half * 2 + index % 2];
    };
    float new_max = max_logit[t][half];
    unroll_loop<kStageColumns / 4>([&](int index) { new_max = fmaxf(new_max, get_logit(index)); });
    // A row's running maximum rarely changes after the first stages, so rescaling is conditional.
    if (__ballot_sync(kAllLanes, new_max > max_logit[t][half])) {
      new_max = fmaxf(new_max, __shfl_xor_sync(kAllLanes, new_max, 1));
      new_max = fmaxf(new_max, __shfl_xor_sync(kAllLanes, new_max, 2));
      const float rescale = __expf(max_logit[t][half] - new_max);
      max_logit[t][half] = new_max, exp_sums[t][half] *= rescale;
      unroll_loop<kWidth / 4>(
          [&](int index) { sums[t][index / 2][half * 2 + index % 2] *= rescale; });
    }
    unroll_loop<kStageColumns / 4>([&](int index) {
      exp_sums[t][half] += get_logit(index) = __expf(get_logit(index) - new_max);
    });
  }

  __device__ void accumulate_rows(const Logits& exponentials, const float* factors,
                                  const Stage& stage) {
    unroll_loop<kStageColumns / 16>([&](int c) {
      Pair a[kTiles][kTerms][4];
      unroll_loop<kTiles * 4>([&](int index) {
        const int t = index / 4, j = index % 4, tile = 2 * c + j / 2;
        const float x = exponentials[t][tile][j % 2 * 2] * factors[2 * tile];
        const float y = exponentials[t][tile][j % 2 * 2 + 1] * factors[2 * tile + 1];
        a[t][0][j] = round_to_pair(x, y);
        if constexpr (kTerms == 2) a[t][1][j] = compute_residual(a[t][0][j], x, y);
      });
      unroll_loop<kWidth / 16>([&](int k) {
        const Pair* row = stage[c * 16 + get_lane_index() % 16] + k * 8 + get_lane_index() / 16 * 4;
        Pair b[kTerms][4];
        unroll_loop<kTerms>([&](int term) { load_tiles<true>(b[term], row + term * kWidth / 2); });
        unroll_loop<kTiles>([&](int t) { multiply(sums[t] + 2 * k, a[t], b); });
      });
    });
  }

  __device__ void process_stage(const Stage& stage, int64_t first) {
    Logits logits = {};
    float shifts[kStageColumns / 4], factors[kStageColumns / 4];
    const int remaining = select_min<int64_t>(op.b.rows - first, kStageColumns) - lane_column;
    unroll_loop<kStageColumns / 4>([&](int index) {
      const int c = index / 2 * 8 + index % 2;
      shifts[index] = c < remaining ? op.shifts[first + lane_column + c] : -INFINITY;
      factors[index] = c < remaining && op.factors ? op.factors[first + lane_column + c] : 1;
    });
    compute_logits(logits, stage);
    unroll_loop<kTiles * kStageColumns / 2>([&](int index) {
      const int t = index / (kStageColumns / 2), tile = index / 4 % (kStageColumns / 8);
      logits[t][tile][index % 4] += shifts[2 * tile + index % 2];
    });
    unroll_loop<kTiles * 2>([&](int index) { exponentiate_logits(logits, index / 2, index % 2); });
    if (op.sums) accumulate_rows(logits, factors, stage);
  }

  __device__ void write_partial_sums(int split) {
    unroll_loop<kTiles * 2>([&](int index) {
      const int t = index / 2, half = index % 2;
      float exp_sum = exp_sums[t][half];
      exp_sum += __shfl_xor_sync(kAllLanes, exp_sum, 1);
      exp_sum += __shfl_xor_sync(kAllLanes, exp_sum, 2);
      if (get_row(t, half) >= op.a.rows) return;
      const int64_t partial_index = get_row(t, half) * op.splits + split;
      if (lane_column == 0)
        op.max_logit[partial_index] = max_logit[t][half], op.exp_sums[partial_index] = exp_sum;
      if (!op.sums) return;
      auto* to = reinterpret_cast<Pack<float, 2>*>(op.sums + partial_index * kWidth + lane_column);
      unroll_loop<kWidth / 8>(
          [&](int k) { to[k * 4] = {sums[t][k][half * 2], sums[t][k][half * 2 + 1]}; });
    });
  }
};

template <class S>
__global__ void __launch_bounds__(kPassThreads, 2)
    run_pass_kernel(const __grid_constant__ AttentionPass op) {
  alignas(16) __shared__ typename S::Stage stages[2];
  const int split = blockIdx.x % op.splits;
  const int64_t steps = ceil_div(op.b.rows, kStageColumns);
  const int begin = steps * split / op.splits, end = steps * (split + 1) / op.splits;
  S warp(op, int64_t{blockIdx.x / op.splits} * S::kRows +
                 threadIdx.x / kWarp * (S::kRows * kWarp / kPassThreads));
  warp.fetch_stage(stages[begin % 2], int64_t{begin} * kStageColumns);
  for (int step = begin; step < end; ++step) {
    __pipeline_wait_prior(0);
    __syncthreads();
    const int64_t first = int64_t{step} * kStageColumns;
    if (step + 1 < end) warp.fetch_stage(stages[(step + 1) % 2], first + kStageColumns);
    warp.process_stage(stages[step % 2], first);
  }
  warp.write_partial_sums(split);
}

}  // namespace dclmdb
