// One warp sums and updates each distinct row.
#include "cuda/grouping.cuh"
#include "cuda/row_update.cuh"
#include "cuda/warp_row.cuh"

namespace dclmdb {
namespace {

__global__ void list_occurrences_kernel(RowUpdate op, Occurrences list) {
  const int64_t index = get_thread_index();
  if (index >= op.occurrences) return;
  list.set_occurrence(
      index, 0, is_in_range(op.rows[index], op.table.rows) ? op.rows[index] : op.table.rows, index);
}

template <class Row>
__global__ void __launch_bounds__(kBlock)
    update_kernel(RowUpdate op, const Term* terms, Occurrences grouped) {
  for_each_group(grouped, 0, op.occurrences, [&](int64_t row, int64_t begin, int64_t end) {
    if (row == op.table.rows) return;
    RowUpdater<Row> updater(op.table, row, op.d);
    Row gradient;
    for (int64_t first = begin; first < end; first += kWarp) {
      const uint32_t position = grouped.positions[min(first + get_lane_index(), end - 1)];
      const Term term = terms ? terms[position] : Term{1, position};
      gradient.add_lanes(select_min<int64_t>(end - first, kWarp), term.factor, op.gradients,
                         term.source, op.d);
    }
    if (terms) gradient = gradient.backpropagate_normalization(updater.x, 1);
    updater.apply_gradient(op.table, row, gradient, end - begin, op.d, op.rates);
  });
}

}  // namespace

void run_op(const RowUpdate& op, Device& device) { update_rows(op, nullptr, device); }

void update_rows(const RowUpdate& op, const Term* terms, Device& device) {
  if (op.occurrences == 0) return;
  const Occurrences list(device, op.occurrences, count_index_bits(op.table.rows + 1));
  launch(device, make_grid(op.occurrences), list_occurrences_kernel, op, list);
  const Occurrences grouped = list.sort_by_row(device, op.occurrences, 1);
  const bool aligned = is_aligned(op.table) && is_aligned(op.gradients, 16);
  dispatch_row_type(op.d, aligned, [&](auto tag) {
    constexpr int kSlice = 4;  // occurrences for each warp
    launch(device, make_grid(ceil_div(op.occurrences, kSlice) * kWarp),
           update_kernel<typename decltype(tag)::type>, op, terms, grouped);
  });
}

}  // namespace dclmdb
