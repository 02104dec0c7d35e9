// One pass over the items for each user gives the log sums and the user gradients. A second pass,
// with users and items swapped, gives the item gradients, so no sum needs atomics.
#include "common/softmax.h"
#include "cuda/attention_pass.cuh"

namespace dclmdb {
namespace {

constexpr int kMaxSoftmaxDim = 128;  // a warp's rows and sums must fit in registers

// Each lane holds columns lane, lane + 32 and so on of a row.
template <int kWidth>
using Columns = float[kWidth / kWarp];

template <class S>
__global__ void split_operands_kernel(SoftmaxTerms op, SplitMatrix w, SplitMatrix z,
                                      int64_t w_padded) {
  constexpr int kPairs = S::kPaddedDim / 2;
  const bool is_user = get_thread_index() / kPairs < w_padded;
  const int64_t row = get_thread_index() / kPairs - (is_user ? 0 : w_padded);
  const int pair = get_thread_index() % kPairs;
  const SplitMatrix matrix = is_user ? w : z;
  auto load_value = [&](int c) {
    if (row >= matrix.rows || c >= op.d) return 0.0f;
    return is_user ? op.inverse_temperature * op.w[row * op.d + c] : op.z[row * op.d + c];
  };
  const float x = load_value(2 * pair), y = load_value(2 * pair + 1);
  Pair* to = matrix.pairs + row * S::kRowPairs + pair;
  to[0] = round_to_pair(x, y);
  if (S::kTermCount == 2) to[kPairs] = compute_residual(to[0], x, y);
}

// A row's partial sums from all splits, rescaled to their common maximum logit.
template <int kWidth>
struct MergedSplits {
  float max_logit = -FLT_MAX, exp_sum = 0;
  Columns<kWidth> sum = {};

  __device__ MergedSplits(const AttentionPass& pass, int64_t row) {
    const int64_t first = row * pass.splits;
    for (int s = 0; s < pass.splits; ++s) max_logit = fmaxf(max_logit, pass.max_logit[first + s]);
#pragma unroll 4
    for (int64_t index = first; index < first + pass.splits; ++index) {
      const float rescale = expf(pass.max_logit[index] - max_logit);
      exp_sum += rescale * pass.exp_sums[index];
      if (!pass.sums) continue;
      unroll_loop<kWidth / kWarp>([&](int j) {
        sum[j] += rescale * pass.sums[index * kWidth + j * kWarp + get_lane_index()];
      });
    }
  }
};

// Calls body(j, column) for this lane's columns below d.
template <int kWidth, class Body>
__device__ void for_each_lane_column(int d, const Body& body) {
  unroll_loop<kWidth / kWarp>([&](int j) {
    if (j * kWarp + get_lane_index() < d) body(j, j * kWarp + get_lane_index());
  });
}

template <int kWidth>
__global__ void finalize_users_kernel(SoftmaxTerms op, AttentionPass pass, float* shifts) {
  const int64_t row = get_thread_index() / kWarp;
  if (row >= op.rows) return;
  const MergedSplits<kWidth> merged(pass, row);
  // Targets cannot be validated during CUDA graph capture, so an out-of-range one is skipped.
  const bool has_target = op.targets && is_in_range(op.targets[row], op.columns);
  const int64_t target = has_target ? op.targets[row] : 0;
  float target_logit = 0;
  for_each_lane_column<kWidth>(op.d, [&](int j, int c) {
    const float target_value = has_target ? op.z[target * op.d + c] : 0;
    target_logit += target_value * op.w[row * op.d + c];
    if (!op.w_gradient) return;
    op.w_gradient[row * op.d + c] =
        op.weights[row] * op.inverse_temperature * (merged.sum[j] / merged.exp_sum - target_value);
  });
  target_logit =
      has_target ? op.inverse_temperature * reduce_warp_sum(target_logit) + op.offsets[target] : 0;
  if (get_lane_index() != 0) return;
  shifts[row] = -(merged.max_logit + logf(merged.exp_sum));
  op.log_sums[row] = -shifts[row] - target_logit;
}

template <int kWidth>
__global__ void finalize_items_kernel(SoftmaxTerms op, AttentionPass pass) {
  constexpr int kLoadsInFlight = 8;
  const int64_t item = get_thread_index() / kWarp;
  if (item >= op.columns) return;
  MergedSplits<kWidth> merged(pass, item);
  const float scale = expf(merged.max_logit + op.offsets[item]);
  for (float& x : merged.sum) x *= scale;
  // Scanning all targets is much cheaper than the two passes, and cheaper than sorting them.
  for (int64_t first = 0; op.targets && first < op.rows; first += kLoadsInFlight * kWarp) {
    unsigned target_mask = 0;
    unroll_loop<kLoadsInFlight>([&](int j) {
      const int64_t row = first + j * kWarp + get_lane_index();
      target_mask |= (row < op.rows && op.targets[row] == item) << j;
    });
    for (unsigned lanes; (lanes = __ballot_sync(kAllLanes, target_mask));) {
      const int lane = __ffs(lanes) - 1;
      const int64_t row =
          first + (__ffs(__shfl_sync(kAllLanes, target_mask, lane)) - 1) * kWarp + lane;
      if (get_lane_index() == lane) target_mask &= target_mask - 1;
      const float target_scale = op.weights[row] * op.inverse_temperature;
      for_each_lane_column<kWidth>(
          op.d, [&](int j, int c) { merged.sum[j] -= target_scale * op.w[row * op.d + c]; });
    }
  }
  for_each_lane_column<kWidth>(
      op.d, [&](int j, int c) { op.z_gradient[item * op.d + c] = merged.sum[j]; });
}

// Launches a pass with enough splits to fill the GPU, but at least four stages per block.
template <class S>
AttentionPass launch_pass(SplitMatrix a, SplitMatrix b, const float* shifts, const float* factors,
                          bool with_sums, Device& device) {
  const int64_t blocks = ceil_div(a.rows, S::kRows),
                max_splits = ceil_div(b.rows, 4 * kStageColumns);
  const int splits = std::clamp<int64_t>(2 * get_sm_count() / blocks, 1, max_splits);
  const int64_t partial_count = a.rows * splits, width = with_sums ? S::kPaddedDim : 0;
  float* buffer = device.allocate_scratch<float>(partial_count * (width + 2));
  const AttentionPass pass{a,
                           b,
                           shifts,
                           factors,
                           splits,
                           buffer + partial_count * width,
                           buffer + partial_count * (width + 1),
                           with_sums ? buffer : nullptr};
  launch(device, {blocks * splits, kPassThreads}, run_pass_kernel<S>, pass);
  return pass;
}

template <class S>
void run_with_tiling(const SoftmaxTerms& op, Device& device) {
  constexpr int kWidth = S::kPaddedDim;
  const int64_t w_padded = ceil_div(op.rows, kRowPadding) * kRowPadding;
  const int64_t padded = w_padded + ceil_div(op.columns, kRowPadding) * kRowPadding;
  Pair* pairs = device.allocate_scratch<Pair>(padded * S::kRowPairs + op.rows);
  const SplitMatrix w{pairs, op.rows}, z{pairs + w_padded * S::kRowPairs, op.columns};
  float* shifts = reinterpret_cast<float*>(pairs + padded * S::kRowPairs);
  launch(device, make_grid(padded * kWidth / 2), split_operands_kernel<S>, op, w, z, w_padded);

  const AttentionPass user_pass = launch_pass<S>(w, z, op.offsets, nullptr, op.w_gradient, device);
  launch(device, make_grid(op.rows * kWarp), finalize_users_kernel<kWidth>, op, user_pass, shifts);
  if (!op.z_gradient) return;
  const AttentionPass item_pass = launch_pass<S>(z, w, shifts, op.weights, true, device);
  launch(device, make_grid(op.columns * kWarp), finalize_items_kernel<kWidth>, op, item_pass);
}

}  // namespace

void run_op(SoftmaxTerms op, Device& device) {
  if (op.d > kMaxSoftmaxDim) {
    throw std::invalid_argument("d must be at most 128 for the CUDA softmax kernel, got " +
                                std::to_string(op.d));
  }
  if (!op.offsets) {
    float* zeros = device.allocate_scratch<float>(op.columns);
    check_status(cudaMemsetAsync(zeros, 0, op.columns * sizeof(float), get_stream_handle(device)));
    op.offsets = zeros;
  }
  if (op.d <= 64) {
    return op.allow_bfloat16 ? run_with_tiling<WarpTile<64, 1, 2>>(op, device)
                             : run_with_tiling<WarpTile<64, 2, 1>>(op, device);
  }
  op.allow_bfloat16 ? run_with_tiling<WarpTile<128, 1, 2>>(op, device)
                    : run_with_tiling<WarpTile<128, 2, 1>>(op, device);
}

void run_op(const LogPartition& op, Device& device) {
  run_op(SoftmaxTerms{op, nullptr, 1}, device);
}

}  // namespace dclmdb
