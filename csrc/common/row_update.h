// The sparse row-wise optimiser: one second moment per row, updating only the rows in the batch.
#pragma once

#include <cmath>

#include "common/device.h"

namespace dclmdb {

struct RowState {
  float moment;
  float bias_correction;  // 1 - 0.99^steps
};

// An embedding table. Its rows are either updated in place (`state` is set) or have their gradients
// written out for a dense optimiser (`gradient` is set). Absent when `values` is null.
struct Table {
  float* values;    // [rows, d]
  RowState* state;  // [rows] or null
  float* gradient;  // [rows, d] or null
  int64_t rows;
};

struct Rates {
  float lr;
  float l2;  // applied once per occurrence of a row in the batch
};

// The updated row is value_scale * x + gradient_scale * g.
struct RowStep {
  float value_scale, gradient_scale;
};

DCLMDB_HOST_DEVICE RowStep advance_state(RowState& state, float mean_square, int occurrences,
                                         Rates rates) {
  state.moment = 0.99f * state.moment + 0.01f * mean_square;
  state.bias_correction = 0.99f * state.bias_correction + 0.01f;
  // x = (x - c g) / (1 + c n l2) with c = lr / rms. The division is the implicit (proximal) form of
  // L2 regularisation, which cannot overshoot zero.
  const float rms = std::sqrt(state.moment * (1 / state.bias_correction)) + 1e-8f;
  const float inverse_denominator = 1 / (rms + rates.lr * occurrences * rates.l2);
  return {rms * inverse_denominator, -rates.lr * inverse_denominator};
}

struct RowUpdate {
  Table table;
  const int64_t* rows;     // [occurrences]; an out-of-range index is skipped
  const float* gradients;  // [occurrences, d]
  int64_t occurrences, d;
  Rates rates;
};

void run_op(const RowUpdate& op, Device& device);

}  // namespace dclmdb
