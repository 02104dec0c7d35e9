#pragma once

#include <cmath>

#include "cpu/simd.h"

namespace dclmdb {

struct Exponentials {
  float max_logit, sum;

  float compute_log_sum() const { return max_logit + std::log(sum); }
};

// Overwrites `logits` with exp(logit - max_logit). `count` is a multiple of the vector width.
inline Exponentials exponentiate_logits(float* logits, int64_t count) {
  Vector<float> maxima = load(logits), sum{};
  for (int64_t index = 0; index < count; index += kLanes<float>)
    maxima = compute_max(maxima, load(logits + index));
  const float max_logit = reduce_max(maxima);
  for (int64_t index = 0; index < count; index += kLanes<float>) {
    const Vector<float> term = compute_exp(load(logits + index) - max_logit);
    store(logits + index, term);
    sum += term;
  }
  return {max_logit, sum_lanes<float>(sum)};
}

}  // namespace dclmdb
