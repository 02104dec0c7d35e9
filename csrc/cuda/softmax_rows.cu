// One warp per row. The second and third passes read the row from cache.
#include "common/softmax_rows.h"
#include "cuda/launch.cuh"

namespace dclmdb {
namespace {

__global__ void __launch_bounds__(kBlock) normalize_rows_kernel(SoftmaxRows op) {
  const int64_t row = get_thread_index() / kWarp;
  if (row >= op.rows) return;
  float* x = op.logits + row * op.columns;

  float max_logit = -INFINITY, sum = 0;
#pragma unroll 8
  for (int64_t index = get_lane_index(); index < op.columns; index += kWarp) {
    max_logit = fmaxf(max_logit, x[index] + op.offsets[index]);
  }
#pragma unroll
  for (int offset = kWarp / 2; offset > 0; offset /= 2) {
    max_logit = fmaxf(max_logit, __shfl_xor_sync(kAllLanes, max_logit, offset));
  }
#pragma unroll 8
  for (int64_t index = get_lane_index(); index < op.columns; index += kWarp) {
    sum += expf(x[index] + op.offsets[index] - max_logit);
  }
  sum = reduce_warp_sum(sum);
  const float scale = op.weights[row] / sum;
#pragma unroll 8
  for (int64_t index = get_lane_index(); index < op.columns; index += kWarp) {
    x[index] = scale * expf(x[index] + op.offsets[index] - max_logit);
  }
  if (get_lane_index() == 0) op.log_sums[row] = max_logit + logf(sum);
}

}  // namespace

void run_op(const SoftmaxRows& op, Device& device) {
  launch(device, make_grid(op.rows * kWarp), normalize_rows_kernel, op);
}

}  // namespace dclmdb
