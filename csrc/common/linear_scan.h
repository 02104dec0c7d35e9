// The first-order linear recurrence over packed sequences, and its transpose.
#pragma once

#include "common/device.h"

namespace dclmdb {

// Forward: out[t] = decay[t] * out[t - 1] + x[t], or x[t] where a sequence starts.
// Transposed: out[t] = decay[t + 1] * out[t + 1] + x[t], or x[t] where a sequence ends.
// Row 0 always starts a sequence.
template <class T>
struct LinearScan {
  const T* decay;
  int64_t decay_stride;  // d, or 0 if all rows share one decay
  const T* x;            // [rows, d]
  const bool* is_start;  // [rows]
  int64_t rows, d;
  bool is_transposed;
  T* out;  // [rows, d]
  // Optional, and only if transposed: decay_gradient[t] = out[t] * states[t - 1], or 0 at a start.
  const T* states;
  T* decay_gradient;
};

void run_op(const LinearScan<float>& op, Device& device);
void run_op(const LinearScan<double>& op, Device& device);

}  // namespace dclmdb
