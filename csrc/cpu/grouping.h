// Groups a batch's occurrences by row, so that each row is updated by one thread.
#pragma once

#include <numeric>
#include <span>
#include <vector>

#include "common/device.h"

namespace dclmdb {

struct Occurrence {
  uint32_t row, position;
};

// A stable radix sort by row. `fill(to)` writes the n occurrences in batch order.
template <class Fill>
void group_by_row(Occurrence* out, int64_t n, int64_t rows, const Fill& fill) {
  const int bits = std::max(count_index_bits(rows), 1);
  const int passes = ceil_div(bits, std::clamp(count_index_bits(n), 4, 14));
  const int digit_bits = ceil_div(bits, passes);
  const uint32_t digit_mask = (1u << digit_bits) - 1;

  thread_local std::vector<Occurrence> buffer;
  thread_local std::vector<uint32_t> counts;
  if (static_cast<int64_t>(buffer.size()) < n) buffer.resize(n);
  Occurrence *from = out, *to = buffer.data();
  if (passes % 2) std::swap(from, to);
  fill(from);
  for (int shift = 0; shift < passes * digit_bits; shift += digit_bits) {
    counts.assign(digit_mask + 1, 0);
    uint32_t* next = counts.data();
    for (int64_t index = 0; index < n; ++index) ++next[from[index].row >> shift & digit_mask];
    std::exclusive_scan(next, next + digit_mask + 1, next, 0u);
    for (int64_t index = 0; index < n; ++index)
      to[next[from[index].row >> shift & digit_mask]++] = from[index];
    std::swap(from, to);
  }
}

// Returns one of shard_count nearly equal ranges of n sorted occurrences, split between rows.
inline std::span<const Occurrence> get_shard(const Occurrence* grouped, int64_t n, int64_t shard,
                                             int64_t shard_count) {
  auto find_next_group = [&](int64_t index) {
    if (index == 0 || index == n) return grouped + index;
    return std::upper_bound(grouped + index, grouped + n, grouped[index - 1],
                            [](Occurrence a, Occurrence b) { return a.row < b.row; });
  };
  return {find_next_group(n * shard / shard_count), find_next_group(n * (shard + 1) / shard_count)};
}

}  // namespace dclmdb
