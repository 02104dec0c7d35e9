// One example's loss and score gradients, shared by the loss op and the training step.
#pragma once

#include "common/loss.h"
#include "cpu/simd.h"

namespace dclmdb {

template <class T>
struct ExampleRows {
  const T *w, *z_pos;
  const T *u, *i_pos;  // either may be null
  const T* const* z_neg;
  int64_t negatives, d;

  // Fills `score_gradients` and returns the loss.
  T compute_loss(const LossScales<T>& scales, T weight, T* score_gradients) const {
    T* scores = score_gradients + kScoreNegatives;
    int64_t k = 0;
    for (; k + 4 <= negatives; k += 4) compute_dots<4>(w, z_neg + k, d, scores + k);
    for (; k < negatives; ++k) scores[k] = compute_dot(w, z_neg[k], d);

    ExampleLoss<T> loss(scales, weight, compute_dot(w, z_pos, d));
    score_gradients[kScoreU] = u ? loss.add_hinge(compute_dot(u, z_pos, d)) : 0;
    score_gradients[kScoreI] = i_pos ? loss.add_hinge(compute_dot(w, i_pos, d)) : 0;
    for (k = 0; k < negatives; ++k) scores[k] = loss.add_negative(scores[k]);
    score_gradients[kScorePositive] = loss.get_positive_gradient();
    return loss.get_value();
  }

  // Writes the terms (at most K + 2) whose sum is the gradient of w. Returns the end pointer.
  Term<T>* write_user_terms(const T* score_gradients, Term<T>* terms) const {
    *terms++ = {score_gradients[kScorePositive], z_pos};
    for (int64_t k = 0; k < negatives; ++k)
      *terms++ = {score_gradients[kScoreNegatives + k], z_neg[k]};
    if (score_gradients[kScoreI] != 0) *terms++ = {score_gradients[kScoreI], i_pos};
    return terms;
  }
};

}  // namespace dclmdb
