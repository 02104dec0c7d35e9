// Counter-based random numbers: a value depends only on its key and counter, not on the thread.
#pragma once

#include "common/device.h"

namespace dclmdb {

// Returns output number `counter` of the SplitMix64 sequence seeded with `key`. An output can be
// used as a key, which is how (seed, stream, example, draw) are combined.
DCLMDB_HOST_DEVICE uint64_t generate_random_bits(uint64_t key, uint64_t counter) {
  uint64_t x = key + (counter + 1) * 0x9E3779B97F4A7C15ull;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
  return x ^ (x >> 31);
}

// Returns a uniform integer in [0, bound), from the low 32 bits of `bits`.
DCLMDB_HOST_DEVICE int scale_random_bits(uint64_t bits, int bound) {
  return static_cast<int>(((bits & 0xFFFFFFFFull) * static_cast<uint64_t>(bound)) >> 32);
}

}  // namespace dclmdb
