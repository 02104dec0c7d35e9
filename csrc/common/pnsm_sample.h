// Popularity-based negative sampling with margin (PNSM), exact and without rejection.
//
// Items are ranked by popularity, and each user's history is a sorted list of ranks. With a user's
// unseen items numbered in rank order, the low pool is a prefix and the high pool a suffix.
#pragma once

#include "common/random.h"

namespace dclmdb {

constexpr int64_t kAllItemsSeen = -1;
constexpr int64_t kInvalidIndex = -2;  // possible only during CUDA graph capture

// For each limit, counts the sorted keys get_key(0) .. get_key(n - 1) that are below it. The N
// binary searches are interleaved and branchless, so that their loads overlap.
template <int N, class GetKey>
DCLMDB_HOST_DEVICE void count_below(int n, GetKey get_key, const int (&limit)[N], int (&count)[N]) {
  for (int j = 0; j < N; ++j) count[j] = 0;
  if (n == 0) return;
  for (; n > 1; n -= n / 2) {
    for (int j = 0; j < N; ++j)
      count[j] += (n / 2) & -int{get_key(count[j] + n / 2 - 1) < limit[j]};
  }
  for (int j = 0; j < N; ++j) count[j] += get_key(count[j]) < limit[j];
}

struct PnsmSample {
  const int64_t *users, *positives;  // [examples]
  const int64_t* indptr;             // [n_users + 1]
  const int32_t* seen_ranks;         // [n_seen]
  const int32_t* item_at_rank;       // [n_items]
  const int32_t* pool_bounds;  // [n_items, 2]: the low pool's end rank and the high pool's start
  const int64_t* stream;       // in device memory, so that each graph replay gets new samples
  int64_t examples, n_users, n_items, n_seen, draws, min_pool, first_example;
  uint64_t seed;
  int64_t* negatives;  // [examples, draws]
  int8_t* pools;       // [examples, draws]: 1 high, -1 low, 0 neither

  DCLMDB_HOST_DEVICE uint64_t get_key() const {
    return generate_random_bits(generate_random_bits(seed, 0), *stream);
  }

  // Samples kUnrollCount negatives at a time. kSkipEmptyPools adds a branch that would diverge
  // within a warp, so only the CPU sets it.
  template <int kUnrollCount = 4, bool kSkipEmptyPools = false>
  DCLMDB_HOST_DEVICE void sample_example(int64_t example, uint64_t call_key) const {
    const int64_t user = users[example], positive = positives[example];
    if (!is_in_range(user, n_users) || !is_in_range(positive, n_items))
      return fill_with_marker(example, kInvalidIndex);
    const int64_t begin = indptr[user], length = indptr[user + 1] - begin;
    if (!is_in_range(begin, n_seen + 1) ||
        !is_in_range(length, select_min(n_seen - begin, n_items) + 1)) {
      return fill_with_marker(example, kInvalidIndex);
    }
    const int32_t* seen = seen_ranks + begin;
    const int history = length, unseen = n_items - length;
    if (unseen == 0) return fill_with_marker(example, kAllItemsSeen);

    const int bounds[2] = {pool_bounds[2 * positive], pool_bounds[2 * positive + 1]};
    int seen_below[2] = {0, history};
    if (!kSkipEmptyPools || bounds[0] > 0 || bounds[1] < n_items) {
      count_below(history, [&](int index) { return seen[index]; }, bounds, seen_below);
    }
    const int low_size = bounds[0] - seen_below[0], high_start = bounds[1] - seen_below[1];
    const int high_size = unseen - high_start;
    const int has_low = low_size >= min_pool, has_high = high_size >= min_pool;

    const uint64_t example_key = generate_random_bits(call_key, first_example + example);
    for (int64_t draw = 0; draw < draws; draw += kUnrollCount) {
      int nth[kUnrollCount], pool[kUnrollCount], skipped[kUnrollCount];  // nth is 1-based
      for (int j = 0; j < kUnrollCount; ++j) {
        const uint64_t bits = generate_random_bits(example_key, draw + j);
        const int prefers_high = bits >> 63;
        const int high = has_high & (prefers_high | !has_low), low = has_low & !high;
        const int size = unseen - high * high_start - low * (unseen - low_size);
        nth[j] = high * high_start + scale_random_bits(bits, size) + 1;
        pool[j] = high - low;
      }
      count_below(history, [&](int index) { return seen[index] - index; }, nth, skipped);
      for (int j = 0; j < kUnrollCount && draw + j < draws; ++j) {
        const int64_t rank = int64_t{nth[j]} - 1 + skipped[j], index = example * draws + draw + j;
        negatives[index] = is_in_range(rank, n_items) ? item_at_rank[rank] : kInvalidIndex;
        pools[index] = pool[j];
      }
    }
  }

 private:
  DCLMDB_HOST_DEVICE void fill_with_marker(int64_t example, int64_t marker) const {
    for (int64_t index = example * draws; index < (example + 1) * draws; ++index) {
      negatives[index] = marker;
      pools[index] = 0;
    }
  }
};

void run_op(const PnsmSample& op, Device& device);

}  // namespace dclmdb
