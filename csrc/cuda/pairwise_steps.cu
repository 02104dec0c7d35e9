// One persistent kernel runs all steps, with a grid-wide barrier after each of the two phases of
// common/pairwise_steps.h. Each row is owned by one warp.
#include <cooperative_groups.h>

#include "common/pairwise_steps.h"
#include "cuda/grouping.cuh"
#include "cuda/warp_row.cuh"

namespace dclmdb {
namespace {

constexpr int kStepThreads = 512;  // more threads would spill a 128-column row from registers

struct OccurrenceLists {
  Occurrences users, items;  // an item's position is example << slot_bits | slot
  int slot_bits;
};

__global__ void list_occurrences_kernel(PairwiseSteps op, OccurrenceLists lists) {
  const int64_t index = get_thread_index(), example = index / op.get_slot_count();
  if (example >= op.examples) return;
  const int slot = index - example * op.get_slot_count();
  const int64_t step = example / op.batch_size;
  const uint32_t position = example - step * op.batch_size;
  lists.items.set_occurrence(index, step, op.get_item(example, slot),
                             position << lists.slot_bits | slot);
  if (slot == 0) lists.users.set_occurrence(example, step, op.users[example], position);
}

template <class Row>
struct Step {
  const PairwiseSteps& op;
  const OccurrenceLists& lists;
  const StepBuffers& buffers;
  const LossScales<float>& scales;
  int64_t first;
  Rates rates;
  int d;

  __device__ void update_user(int64_t user, int64_t begin, int64_t end) const {
    RowUpdater<Row> w(op.w, user, d), u(op.u, user, d);
    Row dw, du;
    int hinges = 0;
    for (int64_t index = begin; index < end; ++index) {
      hinges += score_example(lists.users.positions[index], w.x, u.x, dw, du);
    }
    w.apply_gradient(op.w, user, dw, end - begin, d, rates);
    if (hinges) u.apply_gradient(op.u, user, du, hinges, d, rates);
  }

  // Adds the example's gradients to dw and du. Returns whether L_u is active.
  __device__ bool score_example(uint32_t position, const Row& w, const Row& u, Row& dw,
                                Row& du) const {
    constexpr int kLoadsInFlight = Row::kRowsInFlight < 4 ? Row::kRowsInFlight : 4;
    const int64_t example = first + position, positive = op.positives[example];
    const int negatives = op.negatives;
    const bool is_first_lane = get_lane_index() == 0;
    float* score_gradients = buffers.get_score_gradients(position);

    Row z_neg[kLoadsInFlight];
    auto load_negatives = [&](int k) {
#pragma unroll
      for (int j = 0; j < kLoadsInFlight; ++j) {
        if (k + j < negatives)
          z_neg[j] = Row::load(op.z.values, op.get_item(example, 1 + k + j), d);
      }
    };
    load_negatives(0);
    const Row z = Row::load(op.z.values, positive, d);
    const Row i = op.i.values ? Row::load(op.i.values, positive, d) : Row();

    ExampleLoss<float> loss(scales, op.weights ? op.weights[example] : 1, w.compute_dot(z));
    const float uz = u.compute_dot(z), wi = w.compute_dot(i);
    const float u_gradient = op.u.values ? loss.add_hinge(uz) : 0;
    const float i_gradient = op.i.values ? loss.add_hinge(wi) : 0;
    for (int k = 0; k < negatives; k += kLoadsInFlight) {
      if (k > 0) load_negatives(k);
      float scores[kLoadsInFlight];
#pragma unroll
      for (int j = 0; j < kLoadsInFlight; ++j) scores[j] = w.compute_dot(z_neg[j]);
#pragma unroll
      for (int j = 0; j < kLoadsInFlight; ++j) {
        if (k + j >= negatives) break;
        const float score_gradient = loss.add_negative(scores[j]);
        dw.add(score_gradient, z_neg[j]);
        if (is_first_lane) score_gradients[kScoreNegatives + k + j] = score_gradient;
      }
    }
    dw.add(loss.get_positive_gradient(), z).add(i_gradient, i);
    du.add(u_gradient, z);

    w.store(buffers.old_w, position, d);
    if (u_gradient != 0) u.store(buffers.old_u, position, d);
    if (is_first_lane) {
      score_gradients[kScoreU] = u_gradient;
      score_gradients[kScoreI] = i_gradient;
      score_gradients[kScorePositive] = loss.get_positive_gradient();
      op.record_metrics(example, loss.get_value(), u_gradient, i_gradient);
    }
    return u_gradient != 0;
  }

  __device__ void update_item(int64_t item, int64_t begin, int64_t end) const {
    RowUpdater<Row> z(op.z, item, d);
    Row dz, di;
    int hinges = 0;
    // Each lane loads one occurrence, and then the whole warp sums their rows.
    for (int64_t window = begin; window < end; window += kWarp) {
      const int count = select_min<int64_t>(end - window, kWarp);
      const uint32_t packed = lists.items.positions[window + min(get_lane_index(), count - 1)];
      const uint32_t position = packed >> lists.slot_bits,
                     slot = packed - (position << lists.slot_bits);
      const float* score_gradients = buffers.get_score_gradients(position);
      const bool is_positive = slot == 0 && get_lane_index() < count;
      const float u_gradient = is_positive ? score_gradients[kScoreU] : 0;
      const float i_gradient = is_positive ? score_gradients[kScoreI] : 0;
      dz.add_lanes(count, score_gradients[kScorePositive + slot], buffers.old_w, position, d);
      add_active(dz, u_gradient, buffers.old_u, position);
      hinges += add_active(di, i_gradient, buffers.old_w, position);
    }
    z.apply_gradient(op.z, item, dz, end - begin, d, rates);
    if (hinges) RowUpdater<Row>(op.i, item, d).apply_gradient(op.i, item, di, hinges, d, rates);
  }

  // Adds the rows of the lanes whose score_gradient is non-zero. Returns their count.
  __device__ int add_active(Row& sum, float score_gradient, const float* rows,
                            uint32_t position) const {
    const unsigned active = __ballot_sync(kAllLanes, score_gradient != 0);
    if (!active) return 0;
    const int source = __fns(active, 0, get_lane_index() + 1);
    const float packed_gradient = __shfl_sync(kAllLanes, score_gradient, source);
    sum.add_lanes(__popc(active), packed_gradient, rows, __shfl_sync(kAllLanes, position, source),
                  d);
    return __popc(active);
  }
};

template <class Row>
__global__ void __launch_bounds__(kStepThreads, 1)
    run_steps_kernel(const __grid_constant__ PairwiseSteps op,
                     const __grid_constant__ OccurrenceLists lists,
                     const __grid_constant__ StepBuffers buffers,
                     const __grid_constant__ LossScales<float> scales) {
  const auto grid = cooperative_groups::this_grid();
  for (int64_t index = 0, first = 0; first < op.examples; ++index, first += op.batch_size) {
    const Step<Row> step{op, lists, buffers, scales, first, op.get_rates(index), int(op.d)};
    const int size = op.get_batch_size(index);
    for_each_group(lists.users, first, size, [&](int64_t user, int64_t begin, int64_t end) {
      step.update_user(user, begin, end);
    });
    grid.sync();
    for_each_group(
        lists.items, first * op.get_slot_count(), size * op.get_slot_count(),
        [&](int64_t item, int64_t begin, int64_t end) { step.update_item(item, begin, end); });
    grid.sync();
  }
}

}  // namespace

void run_op(const PairwiseSteps& op, Device& device) {
  if (op.examples == 0) return;
  const int64_t entries = op.examples * op.get_slot_count();
  OccurrenceLists lists{Occurrences(device, op.examples, count_index_bits(op.w.rows)),
                        Occurrences(device, entries, count_index_bits(op.z.rows)),
                        count_index_bits(op.get_slot_count())};
  launch(device, make_grid(entries), list_occurrences_kernel, op, lists);
  lists.users = lists.users.sort_by_row(device, op.examples, op.get_step_count());
  lists.items = lists.items.sort_by_row(device, entries, op.get_step_count());

  const bool aligned = is_aligned(op.w) && is_aligned(op.z) && is_aligned(op.u) && is_aligned(op.i);
  // One block per SM, with no more warps than the batch has occurrences.
  const int blocks = get_sm_count();
  const int64_t warps = ceil_div(int64_t{op.get_batch_size(0)} * op.get_slot_count(), blocks);
  const int threads = std::min<int64_t>(warps * kWarp, kStepThreads);
  dispatch_row_type(op.d, aligned, [&](auto tag) {
    launch(device, {blocks, threads, true}, run_steps_kernel<typename decltype(tag)::type>, op,
           lists, StepBuffers(op, device), LossScales<float>(op.settings, op.negatives));
  });
}

}  // namespace dclmdb
