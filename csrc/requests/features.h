// Features of (query, candidate) pairs. features/reference_kernels.py has the NumPy versions.
#pragma once

#include "requests/neighbours.h"

namespace dclmdb {

struct Candidates {
  const int32_t* items;  // [query_count, width], padded with -1
  int64_t query_count, width;

  // Clamps padding and columns past the end to a valid item, so that rows can be read in tiles.
  int64_t get_item(int64_t query, int64_t column) const {
    return std::max(items[query * width + std::min(column, width - 1)], 0);
  }

  // Returns the number of columns before the trailing padding.
  int64_t count_columns(int64_t query) const {
    int64_t count = width;
    while (count > 0 && items[query * width + count - 1] < 0) --count;
    return count;
  }
};

// The inner product with the user, and the largest cosine with a sample of the history.
struct EmbeddingFeatures {
  CsrIndices history;
  const float *users, *items, *inverse_norms;
  Candidates candidates;
  int64_t d, max_compared;
  float* output;  // [query_count, width, 2]
};

// log(1 + x) of the summed history-to-candidate similarities: one sum for each of the two history
// weightings, and one over two-hop paths.
struct NeighbourFeatures {
  CsrIndices history;
  const float *uniform_weights, *recent_weights;
  NeighbourMatrix neighbours;
  Candidates candidates;
  float* output;  // [query_count, width, 3]
};

// The index of each candidate among the entries of its query's row, or -1.
struct FindEntries {
  CsrIndices matrix;
  Candidates candidates;
  int64_t* output;
};

struct FeatureBlock {
  const float* values;
  int64_t query_stride, candidate_stride;  // 0 for a broadcast dimension
  int64_t width;
};

// Padding candidates get zeros.
struct ConcatenateFeatures {
  std::vector<FeatureBlock> blocks;
  Candidates candidates;
  int64_t feature_count;
  float* output;  // [query_count, width, feature_count]
};

void run_op(const EmbeddingFeatures& op, Device& device);
void run_op(const NeighbourFeatures& op, Device& device);
void run_op(const FindEntries& op, Device& device);
void run_op(const ConcatenateFeatures& op, Device& device);

}  // namespace dclmdb
