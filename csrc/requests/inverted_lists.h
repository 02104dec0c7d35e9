// Approximate top-k search in an inverted file (IVF) index, with per-item biases and filters.
//
// Each cluster's items are stored in blocks of similar bias. A query scans the blocks with the
// highest estimated score, and returns the exact top k of the items that it has scanned.
#pragma once

#include <vector>

#include "common/device.h"
#include "requests/neighbours.h"

namespace dclmdb {

constexpr int kBlockSize = 32;  // the slots of a block, whose bit masks are uint32_t

// Row-major 8-bit vectors. Each has its own scale, and is stored as its entries plus 128.
struct QuantizedRows {
  QuantizedRows(int64_t count, int64_t d);

  // Stores `factor * row` at `index`.
  void set_row(int64_t index, const float* row, float factor);

  int64_t d, quads;  // `quads` groups of four entries fill a whole number of SIMD vectors
  std::vector<int32_t> codes;
  std::vector<float> scales;
  float max_norm = 0, max_error = 0;
};

// The vector of an item is a row of `vectors`, times that row's scale.
struct ItemVectors {
  const float* vectors;      // [rows, d]
  const float* row_scales;   // [rows], or null for 1
  const int32_t* item_rows;  // [item_count], or null if row i belongs to item i
  int64_t item_count, d;

  int64_t get_row_index(int64_t item) const { return item_rows ? item_rows[item] : item; }
  const float* get_row(int64_t item) const { return vectors + get_row_index(item) * d; }
  float get_scale(int64_t item) const { return row_scales ? row_scales[get_row_index(item)] : 1; }
};

struct InvertedLists : ItemVectors {
  // `slot_items` is [block_count, kBlockSize], padded with -1, and may omit items.
  InvertedLists(const ItemVectors& items, const int32_t* slot_items, const int32_t* block_clusters,
                int64_t block_count, int64_t cluster_count);

  int64_t block_count;
  std::vector<int32_t> slot_items, block_clusters;
  std::vector<int32_t> item_slots;    // -1 for an omitted item
  std::vector<uint32_t> block_masks;  // the slots that hold an item
  std::vector<float> block_norms;     // the largest norm in each block
  QuantizedRows quantized;            // by slot
  QuantizedRows centroids;            // the mean unit vector of each cluster
};

// A per-item term in slot order, which many searches share.
struct BiasColumn {
  BiasColumn(const InvertedLists& lists, const float* item_values);

  std::vector<float> values, block_minima, block_maxima;  // the bounds ignore -inf
  std::vector<uint32_t> block_masks;                      // the slots whose value is not -inf
};

// A per-item term of one search. Exactly one of `values` and `mask` is set.
struct ItemTerm {
  float weight;
  const float* values;
  const bool* mask;
};

// A set of items that is searched with its own budget.
struct SearchRegion {
  const bool* mask;  // [item_count], or null for all items
  int64_t size;      // the number of items in `mask`
};

struct SearchLists {
  const InvertedLists& lists;
  const float* queries;  // [query_count, d]
  std::vector<const BiasColumn*> columns;
  const float* column_weights;  // [bias_count, columns]
  std::vector<ItemTerm> terms;
  std::vector<SearchRegion> regions;  // the first one is the filter, and contains the others
  CsrIndices excluded;
  // Items that each query always scans, and an addition to their scores. `indptr` may be null.
  CsrIndices seeds;
  const float* seed_scores;
  int64_t query_count, bias_count, k;
  int64_t budget;  // the initial number of eligible items to scan for each bias, without a filter
  // Replaces `budget` for a region that excludes the items nearest to the query, such as another
  // category. Centroids predict the best items of such a region poorly.
  int64_t distant_budget;
  int64_t min_count;  // a lower limit of that number under a filter, at least k
  float* best_scores;
  int64_t* best_items;  // [bias_count, query_count, k], padded with -1
};

void run_op(const SearchLists& op, Device& device);

// For each item, the rows that it is linked to, by descending positive weight.
struct SimilarityTable {
  const int64_t* indptr;
  const int32_t* rows;
  const uint16_t* weights;
  int64_t row_count;
};

// Sums the weights of the first `max_links` links of each of `items`, by row. The sums give the
// seeds of a search for cold-start items.
std::vector<ScoredItem> sum_similarities(const SimilarityTable& links, const int32_t* items,
                                         int64_t item_count, int64_t max_links);

}  // namespace dclmdb
