// DCLMDB's loss for one example, and its gradient with respect to each dot product (score).
#pragma once

#include <cmath>

#include "common/device.h"

namespace dclmdb {

struct LossSettings {
  double alpha, beta, margin;
  double triplet_sign;  // 1 for "distance", -1 for "similarity"
};

// LossSettings in the accumulation type, with alpha divided by the number of negatives.
template <class T>
struct LossScales {
  T alpha, beta, margin, triplet_sign;

  LossScales(const LossSettings& settings, int64_t negatives)
      : alpha(settings.alpha / negatives),
        beta(settings.beta),
        margin(settings.margin),
        triplet_sign(settings.triplet_sign) {}
};

// Computes log(1 + x) as accurately as log1p, but faster: the quotient cancels the rounding error
// of the sum.
template <class T>
DCLMDB_HOST_DEVICE T compute_log1p(T x) {
  const T sum = 1 + x;
  return sum == 1 ? x : std::log(sum) * (x / (sum - 1));
}

// Accumulates one example's loss. Construct it with the positive's score <w, z_p>, add each other
// score, and then read the loss and the positive's gradient.
template <class T>
class ExampleLoss {
 public:
  DCLMDB_HOST_DEVICE ExampleLoss(const LossScales<T>& scales, T weight, T positive)
      : scales_(scales), weight_(weight), positive_(positive) {}

  // Adds softplus(score - positive). Returns the gradient of the loss with respect to `score`.
  DCLMDB_HOST_DEVICE T add_negative(T score) {
    const T difference = score - positive_, e = std::exp(-std::fabs(difference));
    // softplus(x) = max(x, 0) + log(1 + e). Multiplying the (1 + e) factors needs only one log.
    ranking_ += difference > 0 ? difference : 0;
    product_minus_one_ += e + e * product_minus_one_;
    if (product_minus_one_ > T(1e30)) {
      ranking_ += compute_log1p(product_minus_one_);
      product_minus_one_ = 0;
    }
    return accumulate_gradient(scales_.alpha * (difference > 0 ? 1 : e) / (1 + e));
  }

  // Adds the triplet term for <u, z_p> or <w, i_p>. Returns the gradient with respect to `score`.
  DCLMDB_HOST_DEVICE T add_hinge(T score) {
    const T violation = scales_.triplet_sign * (positive_ - score) + scales_.margin;
    if (violation <= 0) return 0;
    hinges_ += violation;
    return accumulate_gradient(-scales_.triplet_sign * scales_.beta);
  }

  // Every term depends only on a difference from the positive's score, so the gradients sum to 0.
  DCLMDB_HOST_DEVICE T get_positive_gradient() const { return -gradient_sum_; }

  DCLMDB_HOST_DEVICE T get_value() const {
    const T ranking = ranking_ + compute_log1p(product_minus_one_);
    return weight_ * (scales_.alpha * ranking + scales_.beta * hinges_);
  }

 private:
  DCLMDB_HOST_DEVICE T accumulate_gradient(T gradient) {
    gradient_sum_ += weight_ * gradient;
    return weight_ * gradient;
  }

  LossScales<T> scales_;
  T weight_, positive_;
  T ranking_ = 0, product_minus_one_ = 0, hinges_ = 0, gradient_sum_ = 0;
};

// Column indices in an example's row of kScoreNegatives + K score gradients.
enum ScoreSlot { kScoreU, kScoreI, kScorePositive, kScoreNegatives };

}  // namespace dclmdb
