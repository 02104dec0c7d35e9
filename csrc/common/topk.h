// Selects the k best unseen items in each row of a block of scores.
//
// A row is split into groups, and the k-th largest group maximum is a threshold: at least k scores
// reach it, and usually few more. Two linear passes therefore leave only a short list to sort.
#pragma once

#include <cmath>
#include <cstring>

#include "common/device.h"

namespace dclmdb {

constexpr float kLowestScore = -3.402823466e38f;  // -inf and NaN are never candidates

// Maps a float to an unsigned integer, preserving order.
DCLMDB_HOST_DEVICE uint32_t encode_ordered_bits(float score) {
  score += 0.0f;  // -0 ties with +0
  uint32_t bits;
  memcpy(&bits, &score, sizeof bits);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

DCLMDB_HOST_DEVICE float decode_ordered_bits(uint32_t bits) {
  bits = bits >> 31 ? bits & 0x7FFFFFFFu : ~bits;
  float score;
  memcpy(&score, &bits, sizeof score);
  return score;
}

// Packs a sort key that orders by score, and then by lower item index.
DCLMDB_HOST_DEVICE uint64_t pack_candidate(float score, uint32_t item) {
  return uint64_t{encode_ordered_bits(score)} << 32 | ~item;
}

// Bisects for a score that at least k group maxima reach. count_at_least(bits) counts the maxima at
// or above a trial value. The low 14 bits are skipped, because they barely shorten the list.
template <class CountAtLeast>
DCLMDB_HOST_DEVICE float find_score_threshold(int64_t k, CountAtLeast count_at_least) {
  uint32_t threshold = 0;
  for (uint32_t bit = 1u << 31; bit >= 1u << 14; bit >>= 1) {
    if (count_at_least(threshold | bit) >= k) threshold |= bit;
  }
  return threshold > encode_ordered_bits(kLowestScore) ? decode_ordered_bits(threshold)
                                                       : kLowestScore;
}

struct TopkSelect {
  float* scores;          // [rows, items]; seen items are overwritten with -inf
  const float* bias;      // [items], added to every row
  const int64_t* indptr;  // [rows + 1] into `seen`
  const int32_t* seen;    // [n_seen]
  int64_t rows, items, n_seen, k;
  float* best_scores;   // [rows, k], padded with -inf
  int64_t* best_items;  // [rows, k], padded with -1

  DCLMDB_HOST_DEVICE void write_candidate(int64_t row, int64_t rank, uint64_t candidate) const {
    best_scores[row * k + rank] = decode_ordered_bits(candidate >> 32);
    best_items[row * k + rank] = ~static_cast<uint32_t>(candidate);
  }

  DCLMDB_HOST_DEVICE void write_padding(int64_t row, int64_t rank) const {
    best_scores[row * k + rank] = -INFINITY;
    best_items[row * k + rank] = -1;
  }
};

void run_op(const TopkSelect& op, Device& device);

}  // namespace dclmdb
