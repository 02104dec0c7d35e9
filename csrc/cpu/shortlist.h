// The top-k candidates of one row, collected from chunks of exact or approximate scores.
//
// The groups of common/topk.h are the columns modulo the group count, so their maxima vectorise.
#pragma once

#include <functional>
#include <vector>

#include "common/topk.h"
#include "cpu/simd.h"

namespace dclmdb {

class Shortlist {
 public:
  explicit Shortlist(const TopkSelect& op)
      : op_(op), maxima_(ceil_div(3 * std::min(op.k, op.items), 64) * 64) {}

  // Starts a new row. Every score added must be within `error` of the exact score.
  void start_row(const float* bias, float error) {
    bias_ = bias, error_ = error;
    std::fill(maxima_.begin(), maxima_.end(), -INFINITY);
    list_.clear();
  }

  // Adds the unbiased scores of items [first, first + count).
  void add_scores(const float* scores, int64_t first, int64_t count) {
    raise_threshold(scores, bias_ + first, count);
    collect_candidates(scores, first, count);
  }

  bool is_over_capacity() const { return static_cast<int64_t>(list_.size()) > 4 * op_.k + 4096; }

  // Drops the entries below the current threshold, and computes exact scores for the rest.
  void rescore_entries(const float* user, const float* items, int64_t d) {
    size_t kept = 0;
    for (const uint64_t entry : list_) {
      list_[kept] = entry;
      kept += decode_ordered_bits(entry >> 32) >= threshold_;
    }
    list_.resize(std::exchange(kept, 0));
    for (size_t index = 0; index < list_.size(); ++index) {
      const uint32_t item = ~static_cast<uint32_t>(list_[index]);
      const uint32_t prefetch_item =
          ~static_cast<uint32_t>(list_[std::min(index + 4, list_.size() - 1)]);
      prefetch_row(items + prefetch_item * d, d);
      const float score = compute_dot(user, items + item * d, d) + bias_[item];
      list_[kept] = pack_candidate(score, item);
      kept += score >= kLowestScore;
    }
    list_.resize(kept);
    keep_best_entries();
  }

  void write_results(int64_t row) {
    keep_best_entries();
    const int64_t result_count = std::min<int64_t>(op_.k, list_.size());
    for (int64_t rank = result_count; rank < op_.k; ++rank) op_.write_padding(row, rank);
    if (list_.size() > kMaxCountingSortSize) {
      std::sort(list_.begin(), list_.end(), std::greater<>());
      for (int64_t rank = 0; rank < result_count; ++rank)
        op_.write_candidate(row, rank, list_[rank]);
      return;
    }
    for (const uint64_t entry : list_) {
      int64_t rank = 0;
      for (const uint64_t other : list_) rank += other > entry;
      if (rank < result_count) op_.write_candidate(row, rank, entry);
    }
  }

 private:
  static constexpr int kWidth = kLanes<float>;
  // Up to this size, ranking by counting vectorises and is faster than std::sort.
  static constexpr size_t kMaxCountingSortSize = 128;

  void raise_threshold(const float* scores, const float* bias, int64_t count) {
    const int64_t groups = maxima_.size();
    float* maxima = maxima_.data();
    for (int64_t base = 0; base + kWidth <= count; base += groups) {
      const int64_t stop = std::min(groups, count - base);
      for (int64_t index = 0; index + kWidth <= stop; index += kWidth) {
        const Vector<float> v = load(scores + base + index) + load(bias + base + index);
        const Vector<float> best = load(maxima + index);
        store(maxima + index, v > best ? v : best);
      }
    }
    const float kth_bound = find_score_threshold(op_.k, [&](uint32_t trial) {
      const float score = decode_ordered_bits(trial);
      int count_above = 0;
      for (int64_t index = 0; index < groups; ++index) count_above += maxima[index] >= score;
      return count_above;
    });
    // The k best scores may be overestimated and others underestimated; adding the bias also
    // rounds.
    const float finite = std::min(kth_bound, -kLowestScore);
    threshold_ = std::max(finite - 2 * error_ - std::fabs(finite) * 0x1p-21f, kLowestScore);
  }

  void collect_candidates(const float* scores, int64_t first, int64_t count) {
    const float *bias = bias_ + first, threshold = threshold_;
    int64_t base = 0;
    for (; base + 64 <= count; base += 64) {
      uint64_t mask = 0;
      for (int index = 0; index < 64; index += kWidth) {
        const Vector<float> v = load(scores + base + index) + load(bias + base + index);
        mask |= uint64_t{find_lanes_at_least(v, threshold)} << index;
      }
      for (; mask; mask &= mask - 1) {
        const int64_t index = base + __builtin_ctzll(mask);
        list_.push_back(pack_candidate(scores[index] + bias[index], first + index));
      }
    }
    for (; base < count; ++base) {
      const float score = scores[base] + bias[base];
      if (score >= threshold) list_.push_back(pack_candidate(score, first + base));
    }
  }

  void keep_best_entries() {
    if (list_.size() <= std::max<size_t>(kMaxCountingSortSize, op_.k)) return;
    std::nth_element(list_.begin(), list_.begin() + op_.k, list_.end(), std::greater<>());
    list_.resize(op_.k);
  }

  const TopkSelect& op_;
  const float* bias_ = nullptr;
  float error_ = 0, threshold_ = kLowestScore;
  std::vector<float> maxima_;
  std::vector<uint64_t> list_;
};

// Sets the row's seen items to -inf in the scores of items [first, first + count).
inline void mask_seen_items(const TopkSelect& op, int64_t row, float* scores, int64_t first,
                            int64_t count) {
  for (int64_t index = op.indptr[row]; index < op.indptr[row + 1]; ++index) {
    if (is_in_range(op.seen[index] - first, count)) scores[op.seen[index] - first] = -INFINITY;
  }
}

}  // namespace dclmdb
