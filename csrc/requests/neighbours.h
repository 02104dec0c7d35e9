// Each item's nearest neighbours by shared baskets. features/neighbours.py has the formula.
#pragma once

#include <vector>

#include "common/device.h"

namespace dclmdb {

// The index arrays of a CSR matrix.
struct CsrIndices {
  const int64_t* indptr;
  const int32_t* indices;
};

// A short row is padded with weights of 0.
struct NeighbourMatrix {
  int32_t* targets;  // [item_count, width]
  float* weights;
  int64_t item_count, width;
};

struct FindNeighbours {
  CsrIndices baskets, item_baskets;  // each basket's items, and each output row's baskets
  const float *basket_weights, *target_scales;
  NeighbourMatrix output;
  const int32_t* sources;  // each output row's item, or null if there is a row for every item
  int64_t item_count;
};

void run_op(const FindNeighbours& op, Device& device);

// Sorts by descending score, and by ascending item among equal scores.
struct ScoredItem {
  float score;
  int32_t item;

  bool operator<(const ScoredItem& other) const {
    return score > other.score || (score == other.score && item < other.item);
  }
};

inline void keep_top_items(std::vector<ScoredItem>& items, int64_t k) {
  if (std::ssize(items) <= k) return;
  std::nth_element(items.begin(), items.begin() + k, items.end());
  items.resize(k);
}

// A sparse accumulator of positive per-item terms, whose cost is independent of the item count.
class SparseAccumulator {
 public:
  // Returns this thread's accumulator, cleared.
  static SparseAccumulator& acquire_thread_local(int64_t item_count) {
    thread_local SparseAccumulator instance;
    for (int64_t i = 0; i < instance.size_; ++i) instance.sums_[instance.touched_[i]] = 0;
    instance.size_ = 0;
    if (std::ssize(instance.sums_) < item_count) {
      instance.sums_.resize(item_count), instance.touched_.resize(item_count + 1);
    }
    return instance;
  }

  void add(int32_t item, float term) {
    touched_[size_] = item;  // branchless append: size_ advances only for an item's first term
    size_ += (sums_[item] == 0) & (term > 0);
    sums_[item] += term > 0 ? term : 0;
  }

  // Makes select_top skip `item`, if it has a non-zero sum.
  void exclude_item(int32_t item) { sums_[item] = sums_[item] > 0 ? -1 : sums_[item]; }

  // Returns the k items with the highest positive score(item, sum), sorted.
  template <class Score>
  std::vector<ScoredItem> select_top(int64_t k, const Score& score) const {
    std::vector<ScoredItem> top;
    top.reserve(4 * k + 1);
    float threshold = 0x1p-149f;
    for (int64_t i = 0; i < size_; ++i) {
      const float value = score(touched_[i], sums_[touched_[i]]);
      if (!(value >= threshold)) continue;
      top.push_back({value, touched_[i]});
      if (std::ssize(top) <= 4 * k) continue;
      keep_top_items(top, k + 1);
      threshold = std::max_element(top.begin(), top.end())->score;
    }
    keep_top_items(top, k);
    std::sort(top.begin(), top.end());
    return top;
  }

 private:
  std::vector<float> sums_;
  std::vector<int32_t> touched_;
  int64_t size_ = 0;
};

}  // namespace dclmdb
