// Top-k for one query at a time, over items that were quantized to 8 bits beforehand.
#pragma once

#include <vector>

#include "cpu/topk_screened.h"

namespace dclmdb {

// The sum of two products of an item byte and a query element must fit in int16.
constexpr float kItemLevels = 127, kQueryLevels = 63;

struct Quantization {
  float scale, norm, error;
};

// Writes 4 * ceil(d / 4) bytes.
Quantization quantize_row(const float* row, int64_t d, float levels, int offset, uint8_t* out);

// Bounds the absolute error of a query's quantized scores. The bound is infinite if they could
// overflow, in which case every item must be rescored.
float bound_score_error(const Quantization& query, float max_norm, float max_error, int64_t d);

// Each item has its own scale, and is stored as its quantized entries plus 128.
struct QuantizedItems {
  QuantizedItems(const float* items, int64_t count, int64_t d);

  int64_t quads;                // groups of four entries in a vector
  std::vector<int32_t> panels;  // [panels, quads, items in a panel]
  std::vector<float> scales;
  float max_norm = 0, max_error = 0;  // maximum norms of the items and of their quantization errors
};

class QuantizedQuery {
 public:
  QuantizedQuery(const float* query, int64_t d, const QuantizedItems& items);

  // Writes approximate scores in whole panels. `first` must be the start of a panel.
  void compute_scores(int64_t first, int64_t count, float* scores) const;

  float error;  // bounds the absolute error of a score

 private:
  const QuantizedItems& items_;
  std::vector<int32_t> quads_;
  int32_t zero_point_sum_ = 0;  // the offset that the items' zero point, 128, adds to each sum
  float scale_;
};

void run_op(const TopkScreened& op, const QuantizedItems& items, Device& device);

}  // namespace dclmdb
