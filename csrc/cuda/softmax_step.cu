// The CUDA version of cpu/softmax_step.cpp, with one warp per user and per candidate.
#include "common/softmax.h"
#include "cuda/row_update.cuh"
#include "cuda/warp_row.cuh"

namespace dclmdb {
namespace {

struct Scratch {
  int64_t *starts, *items;  // `items` is the candidates, then each user's positives
  Term* terms;              // parallel to `items`; `source` is a row offset from z_gradient
  float *z_gradient, *w, *z, *w_gradient, *positive_sums;
  float *user_weights, *positive_logits, *log_sums;

  Scratch(const SoftmaxStep& op, Device& device) {
    const int64_t users = op.n_users, occurrences = op.n_candidates + op.n_positives;
    starts = device.allocate_scratch<int64_t>(users + 2 * occurrences);
    items = starts + users;
    terms = reinterpret_cast<Term*>(items + occurrences);
    z_gradient =
        device.allocate_scratch<float>((2 * op.n_candidates + 3 * users) * op.d + 3 * users);
    w = z_gradient + op.n_candidates * op.d;
    z = w + users * op.d;
    w_gradient = z + op.n_candidates * op.d;
    positive_sums = w_gradient + users * op.d;
    user_weights = positive_sums + users * op.d;
    positive_logits = user_weights + users;
    log_sums = positive_logits + users;
  }
};

// A single-block prefix sum of the positive counts. Each thread takes a range of users.
__global__ void scan_counts_kernel(SoftmaxStep op, int64_t* starts) {
  __shared__ int64_t counts[kBlock];
  const int64_t users_per_thread = ceil_div(op.n_users, kBlock),
                begin = threadIdx.x * users_per_thread;
  const int64_t end = select_min(begin + users_per_thread, op.n_users);
  auto count_positives = [&](int64_t b) {
    return op.indptr[op.users[b] + 1] - op.indptr[op.users[b]];
  };
  int64_t count = 0, start = op.n_candidates;
#pragma unroll 4
  for (int64_t b = begin; b < end; ++b) count += count_positives(b);
  counts[threadIdx.x] = count;
  __syncthreads();
  for (unsigned other = 0; other < threadIdx.x; ++other) start += counts[other];
  for (int64_t b = begin; b < end; start += count_positives(b++)) starts[b] = start;
}

template <class Row>
__device__ void gather_user(const SoftmaxStep& op, const Scratch& to, int64_t b) {
  const int64_t user = op.users[b], first = op.indptr[user], count = op.indptr[user + 1] - first;
  Row positive_sum;
  float user_weight = 0, offsets = 0;
  for (int64_t window = 0; window < count; window += kWarp) {
    const int64_t j = window + get_lane_index();
    const int32_t item = j < count ? op.positives[first + j] : 0;
    const float weight = j >= count ? 0 : op.weights ? op.weights[first + j] : 1;
    if (j < count) {
      to.items[to.starts[b] + j] = item;
      to.terms[to.starts[b] + j] = {-weight, uint32_t(op.n_candidates + b)};
      user_weight += weight, offsets += weight * op.offsets[item];
    }
    positive_sum.template add_lanes<true>(select_min<int64_t>(count - window, kWarp), weight,
                                          op.item_table.values, item, op.d);
  }
  const Row w = Row::load(op.user_table.values, user, op.d).normalize(1 / op.temperature);
  w.store(to.w, b, op.d);
  positive_sum.store(to.positive_sums, b, op.d);
  const float positive_logit = reduce_warp_sum(offsets) + w.compute_dot(positive_sum);
  user_weight = reduce_warp_sum(user_weight);
  if (get_lane_index() == 0)
    to.user_weights[b] = user_weight, to.positive_logits[b] = positive_logit;
}

template <class Row>
__global__ void __launch_bounds__(kBlock) gather_kernel(SoftmaxStep op, Scratch to) {
  const int64_t b = get_thread_index() / kWarp, j = b - op.n_users;
  if (j < 0) return gather_user<Row>(op, to, b);
  if (j >= op.n_candidates) return;
  Row::load(op.item_table.values, op.candidates[j], op.d).normalize(1).store(to.z, j, op.d);
  if (get_lane_index() == 0) to.items[j] = op.candidates[j], to.terms[j] = {1, uint32_t(j)};
}

// One warp updates each user, and one extra warp writes `metrics`.
template <class Row>
__global__ void __launch_bounds__(kBlock) update_users_kernel(SoftmaxStep op, Scratch from) {
  const int64_t b = get_thread_index() / kWarp;
  if (b < op.n_users) {
    RowUpdater<Row> user(op.user_table, op.users[b], op.d);
    Row gradient =
        Row::load(from.w_gradient, b, op.d).add(-1, Row::load(from.positive_sums, b, op.d));
    user.apply_gradient(op.user_table, op.users[b],
                        gradient.backpropagate_normalization(user.x, 1 / op.temperature), 1, op.d,
                        op.rates);
  } else if (b == op.n_users) {
    float loss = 0, weight = 0;
#pragma unroll 8
    for (int64_t index = get_lane_index(); index < op.n_users; index += kWarp) {
      loss += from.user_weights[index] * from.log_sums[index] - from.positive_logits[index],
          weight += from.user_weights[index];
    }
    loss = reduce_warp_sum(loss), weight = reduce_warp_sum(weight);
    if (get_lane_index() == 0) op.metrics[0] = loss, op.metrics[1] = weight;
  }
}

template <class Row>
void run_step(const SoftmaxStep& op, Device& device) {
  const Scratch s(op, device);
  launch(device, {1, kBlock}, scan_counts_kernel, op, s.starts);
  launch(device, make_grid((op.n_users + op.n_candidates) * kWarp), gather_kernel<Row>, op, s);
  run_op(LogPartition{s.w, s.z, op.candidate_offsets, s.user_weights, op.n_users, op.n_candidates,
                      op.d, op.allow_bfloat16, s.log_sums, s.w_gradient, s.z_gradient},
         device);
  launch(device, make_grid((op.n_users + 1) * kWarp), update_users_kernel<Row>, op, s);
  update_rows(
      {op.item_table, s.items, s.z_gradient, op.n_candidates + op.n_positives, op.d, op.rates},
      s.terms, device);
}

}  // namespace

// Requires d <= 128.
void run_op(const SoftmaxStep& op, Device& device) {
  const bool is_vectorized =
      op.d % 4 == 0 && is_aligned(op.user_table) && is_aligned(op.item_table);
  is_vectorized ? run_step<WarpRow<1, 4>>(op, device) : run_step<WarpRow<4, 1>>(op, device);
}

}  // namespace dclmdb
