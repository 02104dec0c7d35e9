// One thread handles one query. The scanned items do not depend on k, so a shorter list is a prefix
// of a longer one with the same budget.
#include "requests/inverted_lists.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

#include "common/topk.h"
#include "cpu/simd.h"
#include "requests/topk_single.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace dclmdb {
namespace {

constexpr int kWidth = kLanes<int32_t>, kSampleSize = 512, kChunkSize = 256, kPrefetchDistance = 12;
// The best items of a cluster score above its mean vector, so a block's estimate scales that score.
constexpr float kCentroidScale = 1.4f;
// A search doubles its scan, up to kMaxGrowth times the budget, while the last half of the scan has
// found one of the best kMonitoredCount items. That happens where the scores are flat.
constexpr int64_t kMonitoredCount = 32, kMaxGrowth = 8;
constexpr int kBestBlockCount = 6;  // the blocks that stand for the neighbourhood of a query
// The cost of converting one item of a mask to block masks, relative to testing one slot.
constexpr int64_t kConversionCost = 2;

class RowQuery {
 public:
  RowQuery(const float* query, const QuantizedRows& rows) : rows_(rows), quads_(rows.quads) {
    auto* bytes = reinterpret_cast<uint8_t*>(quads_.data());
    const Quantization quantization = quantize_row(query, rows.d, kQueryLevels, 0, bytes);
    for (int64_t i = 0; i < rows.d; ++i) zero_point_sum_ += 128 * static_cast<int8_t>(bytes[i]);
    error = bound_score_error(quantization, rows.max_norm, rows.max_error, rows.d);
    scale_ = std::isfinite(error) ? quantization.scale : 0;
  }

  float compute_score(int64_t index) const {
    const int32_t* row = rows_.codes.data() + index * rows_.quads;
    Vector<int32_t> sum = {};
    for (int64_t quad = 0; quad < rows_.quads; quad += kWidth) {
      add_byte_products(sum, load(row + quad), load(quads_.data() + quad));
    }
    return (sum_lanes<int32_t>(sum) - zero_point_sum_) * scale_ * rows_.scales[index];
  }

  float error;  // bounds the absolute error of a score

 private:
  const QuantizedRows& rows_;
  std::vector<int32_t> quads_;
  int32_t zero_point_sum_ = 0;
  float scale_;
};

// The items that can be in the top k, given approximate scores with a known error bound.
class TopCandidates {
 public:
  struct Entry {
    float score, bias;  // `score` is approximate, and includes `bias`
    int32_t item, scan_index;
  };

  TopCandidates(int64_t k, float error)
      : k_(k),
        kept_count_(std::max(k, kMonitoredCount)),
        capacity_(4 * kept_count_ + 64),
        error_(error) {}

  void add_item(float product, float bias, int32_t item, int32_t scan_index) {
    if (!(product + bias >= threshold_)) return;
    entries_.push_back({product + bias, bias, item, scan_index});
    if (std::ssize(entries_) >= capacity_) prune_entries(kept_count_);
  }

  // Returns whether a monitored item has at least this `scan_index`. It does not depend on k.
  bool has_top_item_since(int32_t scan_index) {
    if (std::ssize(entries_) < kMonitoredCount) return true;
    const auto end = entries_.begin() + kMonitoredCount - 1;
    std::ranges::nth_element(entries_, end, std::greater<>(), &Entry::score);
    return std::any_of(entries_.begin(), end, [&](const Entry& entry) {
      return entry.score > end->score && entry.scan_index >= scan_index;
    });
  }

  // Returns the exact top k, best first.
  std::vector<ScoredItem> rescore_entries(const InvertedLists& lists, const float* query) {
    prune_entries(k_);
    std::vector<ScoredItem> top;
    const int64_t d = lists.d;
    for (size_t i = 0; i < entries_.size(); ++i) {
      prefetch_row(lists.get_row(entries_[std::min(i + 4, entries_.size() - 1)].item), d);
      const int32_t item = entries_[i].item;
      float score = compute_dot(query, lists.get_row(item), d) * lists.get_scale(item);
      if ((score += entries_[i].bias) > -INFINITY) top.push_back({score, item});
    }
    keep_top_items(top, k_);
    std::sort(top.begin(), top.end());
    return top;
  }

 private:
  void prune_entries(int64_t count) {
    if (std::ssize(entries_) <= count) return;
    const auto kth = entries_.begin() + (count - 1);
    std::ranges::nth_element(entries_, kth, std::greater<>(), &Entry::score);
    threshold_ = std::max(threshold_, kth->score - 2 * error_ - std::fabs(kth->score) * 0x1p-20f);
    std::erase_if(entries_, [&](const Entry& entry) { return entry.score < threshold_; });
    capacity_ = std::max(capacity_, 2 * std::ssize(entries_));  // tied scores cannot be pruned
  }

  int64_t k_, kept_count_, capacity_;
  float error_, threshold_ = kLowestScore;
  std::vector<Entry> entries_;
};

// The state of a search that does not depend on the query.
struct SearchPlan {
  explicit SearchPlan(const SearchLists& op) : op(op), valid_masks(op.lists.block_masks) {
    const int64_t block_count = op.lists.block_count;
    block_biases.resize(op.bias_count * block_count);
    for (size_t c = 0; c < op.columns.size(); ++c) {
      const BiasColumn& column = *op.columns[c];
      for (int64_t i = 0; i < block_count; ++i) valid_masks[i] &= column.block_masks[i];
      for (int64_t b = 0; b < op.bias_count; ++b) {
        const float weight = get_weight(b, c);
        const float* bounds = (weight > 0 ? column.block_maxima : column.block_minima).data();
        float* biases = block_biases.data() + b * block_count;
        if (weight != 0) combine_rows(biases, 1.0f, biases, weight, bounds, block_count);
      }
    }
  }

  float get_weight(int64_t bias, int64_t column) const {
    return op.column_weights[bias * op.columns.size() + column];
  }

  // Converts an item mask to block masks.
  std::vector<uint32_t> convert_mask(const bool* mask) const {
    static_assert(std::endian::native == std::endian::little);
    std::vector<uint32_t> masks(op.lists.block_count);
    auto add_item = [&](int64_t item) {
      const int32_t slot = op.lists.item_slots[item];
      if (slot >= 0) masks[slot / kBlockSize] |= 1u << slot % kBlockSize;
    };
    int64_t first = 0;
    for (; first + 64 <= op.lists.item_count; first += 64) {
      uint64_t words[8], bits = 0;
      std::memcpy(words, mask + first, sizeof words);
      // The product packs the low bits of eight bytes into the top byte.
      for (int i = 0; i < 8; ++i) bits |= words[i] * 0x0102040810204080 >> 56 << 8 * i;
      for (; bits; bits &= bits - 1) add_item(first + std::countr_zero(bits));
    }
    for (; first < op.lists.item_count; ++first) {
      if (mask[first]) add_item(first);
    }
    return masks;
  }

  const SearchLists& op;
  std::vector<uint32_t> valid_masks;  // the slots that no column excludes
  std::vector<float> block_biases;    // [bias_count, blocks] upper bounds
};

class QuerySearch {
 public:
  QuerySearch(const SearchPlan& plan, int64_t row)
      : plan_(plan),
        op_(plan.op),
        lists_(op_.lists),
        row_(row),
        vector_(op_.queries + row * lists_.d),
        query_(vector_, lists_.quantized),
        candidates_(op_.bias_count, TopCandidates(op_.k, query_.error)),
        eligible_masks_(plan.valid_masks),
        region_masks_(op_.regions.size()) {
    for (int64_t i = op_.excluded.indptr[row]; i < op_.excluded.indptr[row + 1]; ++i) {
      if (const int32_t slot = find_slot(op_.excluded.indices[i]); slot >= 0) {
        eligible_masks_[slot / kBlockSize] &= ~(1u << slot % kBlockSize);
      }
    }
    unscanned_masks_ = eligible_masks_;
  }

  void search() {
    if (op_.seeds.indptr) scan_seeds();
    const RowQuery query(vector_, lists_.centroids);
    std::vector<float> cluster_scores(lists_.centroids.scales.size());
    for (size_t i = 0; i < cluster_scores.size(); ++i) {
      cluster_scores[i] = kCentroidScale * query.compute_score(i);
    }
    const int64_t block_count = lists_.block_count;
    priorities_.resize(ceil_div(block_count, kWidth) * kWidth, -INFINITY);
    for (int64_t b = 0; b < op_.bias_count; ++b) {
      const float* biases = plan_.block_biases.data() + b * block_count;
      for (int64_t i = 0; i < block_count; ++i) {
        const float value =
            cluster_scores[lists_.block_clusters[i]] * lists_.block_norms[i] + biases[i];
        priorities_[i] = value >= kLowestScore ? value : kLowestScore;  // replaces NaN too
      }
      const std::vector<float> thresholds = sample_priorities();
      if (op_.regions.back().mask) find_best_blocks(thresholds[kBestBlockCount]);
      for (size_t region = 0; region < op_.regions.size(); ++region) {
        scan_region(region, thresholds, candidates_[b]);
      }
    }
    for (int64_t b = 0; b < op_.bias_count; ++b) write_results(b);
  }

 private:
  int32_t find_slot(int64_t item) const {
    return is_in_range(item, lists_.item_count) ? lists_.item_slots[item] : -1;
  }

  void scan_seeds() {
    std::vector<float> additions;
    const bool* filter = op_.regions[0].mask;
    for (int64_t i = op_.seeds.indptr[row_]; i < op_.seeds.indptr[row_ + 1]; ++i) {
      const int32_t item = op_.seeds.indices[i], slot = find_slot(item);
      if (slot < 0 || (filter && !filter[item])) continue;
      uint32_t& unscanned = unscanned_masks_[slot / kBlockSize];
      if (!(unscanned >> slot % kBlockSize & 1)) continue;
      unscanned &= ~(1u << slot % kBlockSize);
      slots_.push_back(slot), additions.push_back(op_.seed_scores[i]);
    }
    score_slots(additions.data());
  }

  // Returns evenly spaced quantiles of the priorities, descending.
  std::vector<float> sample_priorities() const {
    std::vector<float> sample(kSampleSize);
    for (uint64_t i = 0; i < kSampleSize; ++i) {
      // A golden-ratio sequence, because a fixed stride could alias with the clusters' lengths.
      sample[i] = priorities_[(i * 0x9e3779b9 & 0xffffffff) * lists_.block_count >> 32];
    }
    std::ranges::sort(sample, std::greater<>());
    sample.back() = kLowestScore;
    return sample;
  }

  // Returns whether the best blocks have under half of the mask's `share` of all items.
  bool is_distant(const bool* mask, double share) const {
    int allowed_count = 0, count = 0;
    for (const ScoredItem& block : best_blocks_) {
      const int32_t* items = lists_.slot_items.data() + block.item * kBlockSize;
      for (int i = 0; i < kBlockSize && items[i] >= 0; ++i)
        allowed_count += mask[items[i]], ++count;
    }
    return 2 * allowed_count < share * count;
  }

  // Sets `best_blocks_`, which is chosen among the blocks with a priority of at least `threshold`.
  void find_best_blocks(float threshold) {
    best_blocks_.clear();
    for (size_t first = 0; first < priorities_.size(); first += kWidth) {
      uint32_t lanes = find_lanes_at_least(load(priorities_.data() + first), threshold);
      for (; lanes; lanes &= lanes - 1) {
        const int32_t block = first + std::countr_zero(lanes);
        best_blocks_.push_back({priorities_[block], block});
      }
    }
    keep_top_items(best_blocks_, kBestBlockCount);
  }

  // Scans blocks in rounds of descending priority, until the region's best items are found.
  void scan_region(size_t region, const std::vector<float>& thresholds, TopCandidates& candidates) {
    const auto [mask, size] = op_.regions[region];
    // A narrow region is scanned completely. In a wider one, a smaller scan reaches as far.
    const double share = double(size) / lists_.item_count;
    const int64_t budget = mask && is_distant(mask, share) ? op_.distant_budget : op_.budget;
    const int64_t scaled = std::max<int64_t>(budget * std::sqrt(share), op_.min_count);
    int64_t target = size <= budget ? lists_.item_count + 1 : scaled, count = 0, rank = -1;
    const double items_per_rank = std::max<double>(size, 1) / kSampleSize;
    if (mask && region_masks_[region].empty() && target > kConversionCost * size * share) {
      region_masks_[region] = plan_.convert_mask(mask);
    }
    tested_count_ = 0;
    int64_t midpoint = -1;  // `scanned_count_` when half of the target was reached
    for (float previous = NAN; rank + 1 < kSampleSize;) {
      // A round aims at half of the remainder, as the sampled quantiles are imprecise.
      rank += std::max<int64_t>((target - count) / items_per_rank / 2, 1 + rank / 8);
      const float threshold = thresholds[std::min<int64_t>(rank, kSampleSize - 1)];
      const int64_t round_start = scanned_count_;
      for (size_t first = 0; first < priorities_.size(); first += kWidth) {
        const Vector<float> values = load(priorities_.data() + first);
        uint32_t lanes = find_lanes_at_least(values, threshold);
        for (lanes &= ~find_lanes_at_least(values, previous); lanes; lanes &= lanes - 1) {
          count += collect_block(region, first + std::countr_zero(lanes));
        }
      }
      score_slots(nullptr);
      previous = threshold;
      if (midpoint < 0 && 2 * count >= target) {
        midpoint = count < target ? scanned_count_ : round_start;
      }
      if (count < target) continue;
      if (count >= std::max(kMaxGrowth * op_.budget, budget) ||
          !candidates.has_top_item_since(midpoint))
        return;
      midpoint = scanned_count_, target = 2 * count;
    }
  }

  // Queues a block's unscanned slots in the region, and returns its number of eligible ones.
  int collect_block(size_t region, int64_t block) {
    uint32_t mask = eligible_masks_[block];
    if (const std::vector<uint32_t>& masks = region_masks_[region]; !masks.empty()) {
      mask &= masks[block];
    } else if (const bool* is_allowed = op_.regions[region].mask) {
      const int32_t* items = lists_.slot_items.data() + block * kBlockSize;
      uint32_t allowed = 0;
      for (int i = 0; i < kBlockSize; ++i) {
        allowed |= uint32_t{is_allowed[std::max(items[i], 0)]} << i;
      }
      mask &= allowed;
      // The region is narrow or far from the query, so converting its mask is now cheaper.
      if ((tested_count_ += kBlockSize) > kConversionCost * op_.regions[region].size) {
        region_masks_[region] = plan_.convert_mask(is_allowed);
      }
    }
    for (uint32_t bits = mask & unscanned_masks_[block]; bits; bits &= bits - 1) {
      slots_.push_back(block * kBlockSize + std::countr_zero(bits));
    }
    unscanned_masks_[block] &= ~mask;
    return std::popcount(mask);
  }

  // Scores the queued slots. `additions` is null, or has a term for each of them.
  void score_slots(const float* additions) {
    const int64_t count = slots_.size(), quads = lists_.quantized.quads;
    for (int64_t first = 0; first < count; first += kChunkSize) {
      const int64_t size = std::min<int64_t>(kChunkSize, count - first);
      const int32_t* slots = slots_.data() + first;
      float products[kChunkSize], shared[kChunkSize], biases[kChunkSize];
      int32_t items[kChunkSize];
      for (int64_t i = 0; i < size; ++i) {
        const int64_t later = slots_[std::min(first + i + kPrefetchDistance, count - 1)];
        prefetch_row(lists_.quantized.codes.data() + later * quads, quads);
        prefetch(lists_.quantized.scales.data() + later),
            prefetch(lists_.slot_items.data() + later);
        for (const BiasColumn* column : op_.columns) prefetch(column->values.data() + later);
        products[i] = query_.compute_score(slots[i]);
        items[i] = lists_.slot_items[slots[i]];
        shared[i] = additions ? additions[first + i] : 0;
      }
      for (const ItemTerm& term : op_.terms) {
        for (int64_t i = 0; i < size; ++i) {
          shared[i] += term.weight * (term.mask ? term.mask[items[i]] : term.values[items[i]]);
        }
      }
      for (int64_t b = 0; b < op_.bias_count; ++b) {
        std::copy_n(shared, size, biases);
        for (size_t c = 0; c < op_.columns.size(); ++c) {
          const float weight = plan_.get_weight(b, c), *values = op_.columns[c]->values.data();
          for (int64_t i = 0; weight != 0 && i < size; ++i) biases[i] += weight * values[slots[i]];
        }
        for (int64_t i = 0; i < size; ++i)
          candidates_[b].add_item(products[i], biases[i], items[i], scanned_count_ + first + i);
      }
    }
    scanned_count_ += count;
    slots_.clear();
  }

  void write_results(int64_t bias) {
    const std::vector<ScoredItem> top = candidates_[bias].rescore_entries(lists_, vector_);
    const int64_t start = (bias * op_.query_count + row_) * op_.k;
    for (int64_t rank = 0; rank < op_.k; ++rank) {
      const ScoredItem entry = rank < std::ssize(top) ? top[rank] : ScoredItem{-INFINITY, -1};
      op_.best_scores[start + rank] = entry.score, op_.best_items[start + rank] = entry.item;
    }
  }

  const SearchPlan& plan_;
  const SearchLists& op_;
  const InvertedLists& lists_;
  const int64_t row_;
  const float* vector_;
  const RowQuery query_;
  std::vector<TopCandidates> candidates_;  // one for each bias
  std::vector<uint32_t> eligible_masks_, unscanned_masks_;
  std::vector<std::vector<uint32_t>> region_masks_;  // empty until a region is converted
  int64_t scanned_count_ = 0, tested_count_ = 0;
  std::vector<float> priorities_;  // each block's estimated score, padded with -inf
  std::vector<ScoredItem> best_blocks_;
  std::vector<int32_t> slots_;  // queued for scoring
};

}  // namespace

QuantizedRows::QuantizedRows(int64_t count, int64_t d)
    : d(d), quads(ceil_div(d, 4 * kWidth) * kWidth), scales(count) {
  codes.reserve(count * quads);
#ifdef __linux__
  // A search reads scattered blocks, so small pages would cost a TLB miss for each of them.
  const uintptr_t start = reinterpret_cast<uintptr_t>(codes.data()), page_mask = 4095;
  madvise(reinterpret_cast<void*>(start & ~page_mask), count * quads * 4, MADV_HUGEPAGE);
#endif
  codes.resize(count * quads);
}

void QuantizedRows::set_row(int64_t index, const float* row, float factor) {
  auto* bytes = reinterpret_cast<uint8_t*>(codes.data() + index * quads);
  const Quantization quantization = quantize_row(row, d, kItemLevels, 128, bytes);
  scales[index] = quantization.scale * factor;
  max_norm = std::max(max_norm, quantization.norm * std::fabs(factor));
  max_error = std::max(max_error, quantization.error * std::fabs(factor));
}

InvertedLists::InvertedLists(const ItemVectors& items, const int32_t* slot_items,
                             const int32_t* block_clusters, int64_t block_count,
                             int64_t cluster_count)
    : ItemVectors(items),
      block_count(block_count),
      slot_items(slot_items, slot_items + block_count * kBlockSize),
      block_clusters(block_clusters, block_clusters + block_count),
      item_slots(item_count, -1),
      block_masks(block_count),
      block_norms(block_count),
      quantized(block_count * kBlockSize, d),
      centroids(cluster_count, d) {
  std::vector<float> sums(cluster_count * d), counts(cluster_count);
  const int64_t slot_count = block_count * kBlockSize;
  for (int64_t slot = 0; slot < slot_count; ++slot) {
    const int64_t item = slot_items[slot], block = slot / kBlockSize;
    const int32_t later = slot_items[std::min(slot + 2, slot_count - 1)];
    if (later >= 0) prefetch_row(get_row(later), d);
    if (item < 0) continue;
    const float *row = get_row(item), scale = get_scale(item);
    const float norm = std::sqrt(compute_dot(row, row, d) + 1e-24f);
    quantized.set_row(slot, row, scale);
    item_slots[item] = slot;
    block_masks[block] |= 1u << slot % kBlockSize;
    block_norms[block] = std::max(block_norms[block], std::fabs(scale) * norm);
    float* sum = sums.data() + block_clusters[block] * d;
    combine_rows(sum, 1.0f, sum, std::copysign(1 / norm, scale), row, d);
    ++counts[block_clusters[block]];
  }
  for (int64_t i = 0; i < cluster_count; ++i) {
    centroids.set_row(i, sums.data() + i * d, 1 / std::max(counts[i], 1.0f));
  }
}

BiasColumn::BiasColumn(const InvertedLists& lists, const float* item_values)
    : values(lists.slot_items.size()),
      block_minima(lists.block_count),
      block_maxima(lists.block_count),
      block_masks(lists.block_count) {
  for (size_t slot = 0; slot < values.size(); ++slot) {
    const int64_t item = lists.slot_items[slot], block = slot / kBlockSize;
    if (item < 0 || !(item_values[item] > -INFINITY)) continue;
    const float value = values[slot] = item_values[item];
    const bool is_first = block_masks[block] == 0;
    block_minima[block] = is_first ? value : std::min(block_minima[block], value);
    block_maxima[block] = is_first ? value : std::max(block_maxima[block], value);
    block_masks[block] |= 1u << slot % kBlockSize;
  }
}

std::vector<ScoredItem> sum_similarities(const SimilarityTable& links, const int32_t* items,
                                         int64_t item_count, int64_t max_links) {
  thread_local std::vector<uint32_t> sums;  // all 0 between calls
  if (std::ssize(sums) < links.row_count) sums.resize(links.row_count);
  std::vector<ScoredItem> rows;
  for (const int32_t* item = items; item < items + item_count; ++item) {
    const int64_t first = links.indptr[*item];
    const int64_t stop = std::min(links.indptr[*item + 1], first + max_links);
    for (int64_t i = first; i < stop; ++i) {
      prefetch<kWrite>(&sums[links.rows[std::min(i + 16, stop - 1)]]);
      if (sums[links.rows[i]] == 0) rows.push_back({0, links.rows[i]});
      sums[links.rows[i]] += links.weights[i];
    }
  }
  for (ScoredItem& row : rows) row.score = std::exchange(sums[row.item], 0);
  return rows;
}

void run_op(const SearchLists& op, Device& device) {
  const SearchPlan plan(op);
  device.for_each_chunk(op.query_count, 4, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) QuerySearch(plan, row).search();
  });
}

}  // namespace dclmdb
