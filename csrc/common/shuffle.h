// A random permutation of [0, n), any range of which can be computed independently.
#pragma once

#include "common/random.h"

namespace dclmdb {

struct Shuffle {
  int64_t n, first, count;
  int bits;  // count_index_bits(n)
  uint64_t key;
  int64_t* out;  // [count]

  // A Feistel network permutes [0, 2^bits). Cycle walking restricts it to [0, n), in under two
  // iterations on average.
  DCLMDB_HOST_DEVICE void compute_entry(int64_t index) const {
    const int low_bits = bits / 2;
    const uint64_t low_mask = (1ull << low_bits) - 1, high_mask = (1ull << (bits - low_bits)) - 1;
    uint64_t x = first + index;
    do {
      uint64_t low = x & low_mask, high = x >> low_bits;
      for (int round = 0; round < 4; round += 2) {
        high ^= generate_random_bits(key + round, low) & high_mask;
        low ^= generate_random_bits(key + round + 1, high) & low_mask;
      }
      x = high << low_bits | low;
    } while (x >= static_cast<uint64_t>(n));
    out[index] = x;
  }
};

void run_op(const Shuffle& op, Device& device);

}  // namespace dclmdb
