// One quantized pass over the pool samples the negatives, so the gradient steps stay in cache.
// One thread handles one user.
#include "requests/fold_in.h"

#include "cpu/exponentiate.h"

namespace dclmdb {
namespace {

constexpr int kWidth = kLanes<float>;

void normalize_row(float* x, int64_t d) {
  scale_row(x, 1 / std::sqrt(compute_dot(x, x, d) + 1e-24f), x, d);
}

// Systematic sampling from unnormalised probabilities. An item's factor is its number of draws.
void sample_negatives(const FoldIn& op, const float* probabilities, float total,
                      std::vector<Term<float>>& out) {
  const double spacing = double{total} / op.negative_count;
  double cumulative = 0, next = spacing / 2;
  for (int64_t first = 0; first < op.pool_size; first += kWidth) {
    if (const float sum = sum_lanes<float>(load(probabilities + first)); cumulative + sum < next) {
      cumulative += sum;
      continue;
    }
    for (int64_t item = first; item < std::min(first + kWidth, op.pool_size); ++item) {
      int draw_count = 0;
      for (cumulative += probabilities[item]; next <= cumulative && draw_count < op.negative_count;
           next += spacing)
        ++draw_count;
      if (draw_count == 0) continue;
      out.push_back({float(draw_count), op.pool + item * op.d});
      prefetch_row(out.back().row, op.d);
    }
  }
}

void fold_in_user(const FoldIn& op, const QuantizedItems& pool, int64_t user) {
  const int64_t d = op.d, first = op.indptr[user], count = op.indptr[user + 1] - first;
  float* w = op.output + user * d;
  if (count == 0) return std::fill(w, w + d, 0.0f);
  std::vector<float> buffer(3 * d);
  float *mean = buffer.data(), *start = mean + d, *gradient = start + d, total_weight = 0;
  auto get_weight = [&](int64_t j) { return op.weights ? op.weights[first + j] : 1.0f; };
  for (int64_t j = 0; j < count; ++j) total_weight += get_weight(j);
  for (const auto& [out, table] : {std::pair{w, op.table}, std::pair{mean, op.items}}) {
    compute_weighted_sum(out, d, count, [&, rows = table](int64_t j, int64_t, int64_t) {
      return Term<float>{get_weight(j) / total_weight, rows + op.positives[first + j] * d};
    });
  }
  normalize_row(w, d);
  const float norm = op.norms[std::min(count, op.norm_count - 1)];
  scale_row(start, norm, w, d);

  thread_local std::vector<float> probabilities;
  probabilities.resize(pool.scales.size());
  QuantizedQuery(start, d, pool).compute_scores(0, op.pool_size, probabilities.data());
  for (int64_t item = 0; item < op.pool_size; ++item) probabilities[item] += op.offsets[item];
  std::fill(probabilities.begin() + op.pool_size, probabilities.end(), -INFINITY);
  std::vector<Term<float>> negatives;
  negatives.reserve(op.negative_count + 1);
  if (const float total = exponentiate_logits(probabilities.data(), probabilities.size()).sum;
      std::isfinite(total)) {
    sample_negatives(op, probabilities.data(), total, negatives);
  }

  const int64_t sample_size = negatives.size();
  std::vector<float> importance(ceil_div(sample_size, kWidth) * kWidth);
  for (int64_t step = 0; sample_size && step < op.step_count; ++step) {
    // The negatives were sampled for the initial vector, so each gets an importance weight.
    combine_rows(gradient, norm, w, -1.0f, start, d);
    std::fill(importance.begin(), importance.end(), -INFINITY);
    for (int64_t j = 0; j < sample_size; ++j)
      importance[j] = step ? compute_dot(gradient, negatives[j].row, d) : 0;
    exponentiate_logits(importance.data(), importance.size());
    float total = 0;
    for (int64_t j = 0; j < sample_size; ++j) total += importance[j] *= negatives[j].factor;
    compute_weighted_sum(gradient, d, sample_size, [&](int64_t j, int64_t, int64_t) {
      return Term<float>{importance[j], negatives[j].row};
    });
    combine_rows(gradient, 1.0f, mean, -1 / total, gradient, d);
    combine_rows(gradient, 1.0f, gradient, -compute_dot(gradient, w, d), w, d);
    normalize_row(gradient, d);
    combine_rows(w, 1.0f, w, op.step_sizes[step], gradient, d);
    normalize_row(w, d);
  }
  normalize_row(mean, d);
  combine_rows(w, 1.0f, w, -op.history_penalty, mean, d);
  normalize_row(w, d);
  scale_row(w, norm, w, d);
}

}  // namespace

void run_op(const FoldIn& op, const QuantizedItems& pool, Device& device) {
  device.for_each_chunk(op.user_count, 16, [&](int64_t user, int64_t end) {
    for (; user < end; ++user) fold_in_user(op, pool, user);
  });
}

}  // namespace dclmdb
