// Row operations that the training and the inference of `recurrent` share.
#pragma once

#include <cmath>

#include "cpu/simd.h"

namespace dclmdb {

inline Vector<float> compute_sigmoid(Vector<float> x) {
  return 1.0f / (1.0f + compute_exp(x > -80.0f ? -x : Vector<float>{} + 80.0f));
}

// Scales x to the given length, into `out`, and returns the factor. A zero row stays zero.
inline float normalize_row(float* out, const float* x, float length, int64_t d) {
  const float factor = length / std::sqrt(compute_dot(x, x, d) + 1e-12f);
  scale_row(out, factor, x, d);
  return factor;
}

}  // namespace dclmdb
