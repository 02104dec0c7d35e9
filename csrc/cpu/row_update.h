#pragma once

#include "common/row_update.h"
#include "cpu/grouping.h"
#include "cpu/simd.h"

namespace dclmdb {

// Updates the row in place from its summed gradient, or writes that gradient to table.gradient.
inline void apply_row_gradient(const Table& table, int64_t row, const float* gradient,
                               int occurrences, int64_t d, Rates rates) {
  float* x = table.values + row * d;
  if (table.gradient) {
    return combine_rows(table.gradient + row * d, occurrences * rates.l2, x, 1.0f, gradient, d);
  }
  const RowStep step = advance_state(
      table.state[row], compute_dot(gradient, gradient, d) * (1.0f / d), occurrences, rates);
  combine_rows(x, step.value_scale, x, step.gradient_scale, gradient, d);
}

inline void prefetch_for_update(const Table& table, int64_t row, int64_t d) {
  if (table.gradient) prefetch_row(table.values + row * d, d);
  prefetch_row<kWrite>((table.gradient ? table.gradient : table.values) + row * d, d);
  if (table.state) prefetch<kWrite>(table.state + row);
}

// Applies a gradient to each distinct row among the n `rows`. accumulate(sum, group, count,
// get_prefetch_position) sums the gradients of one row's occurrences, and can prefetch the position
// get_prefetch_position(j) while it handles occurrence j.
template <class Accumulate>
void update_rows(const Table& table, const int64_t* rows, int64_t n, int64_t d, Rates rates,
                 Device& device, const Accumulate& accumulate) {
  const uint32_t invalid_row = table.rows;
  Occurrence* grouped = device.allocate_scratch<Occurrence>(n);
  group_by_row(grouped, n, table.rows + 1, [&](Occurrence* to) {
    for (uint32_t position = 0; position < n; ++position) {
      to[position] = {
          is_in_range(rows[position], invalid_row) ? uint32_t(rows[position]) : invalid_row,
          position};
    }
  });
  const int64_t shard_count = ceil_div(n, 512);
  device.for_each_chunk(shard_count, 1, [&](int64_t index, int64_t) {
    const auto shard = get_shard(grouped, n, index, shard_count);
    const int64_t begin = shard.data() - grouped, end = begin + shard.size();
    std::vector<float> sum(d);
    for (int64_t first = begin, last; first < end && grouped[first].row < invalid_row;
         first = last) {
      const uint32_t row = grouped[first].row;
      for (last = first; last < end && grouped[last].row == row;) ++last;
      if (last < end && grouped[last].row < invalid_row)
        prefetch_for_update(table, grouped[last].row, d);
      accumulate(sum.data(), grouped + first, last - first,
                 [&](int64_t j) { return grouped[std::min(first + j + 4, n - 1)].position; });
      apply_row_gradient(table, row, sum.data(), last - first, d, rates);
    }
  });
}

}  // namespace dclmdb
