// Rows are normalised as they are read, and gradients are applied directly, so only an index and a
// Term are stored per positive. methods/softmax/trainer.py has the torch version.
#include "common/softmax.h"
#include "cpu/row_update.h"

namespace dclmdb {
namespace {

float compute_inverse_norm(const float* x, int64_t d) {
  return 1 / std::sqrt(compute_dot(x, x, d) + 1e-20f);
}

// Converts the gradient with respect to scale * x / |x| into the gradient with respect to x.
void backpropagate_normalization(float* gradient, const float* x, float scale, int64_t d) {
  const float inverse = compute_inverse_norm(x, d),
              projection = compute_dot(gradient, x, d) * inverse * inverse;
  combine_rows(gradient, scale * inverse, gradient, -scale * inverse * projection, x, d);
}

}  // namespace

void run_op(const SoftmaxStep& op, Device& device) {
  const int64_t d = op.d, users = op.n_users, candidates = op.n_candidates;
  const float inverse_temperature = 1 / op.temperature;
  auto get_user_row = [&](int64_t b) { return op.user_table.values + op.users[b] * d; };
  auto get_item_row = [&](int64_t item) { return op.item_table.values + item * d; };

  // The item occurrences are the candidates, followed by each user's positives.
  std::vector<int64_t> starts(users + 1, candidates);
  for (int64_t b = 0; b < users; ++b) {
    starts[b + 1] = starts[b] + op.indptr[op.users[b] + 1] - op.indptr[op.users[b]];
  }
  int64_t* items = device.allocate_scratch<int64_t>(starts[users]);
  auto* terms = device.allocate_scratch<Term<float>>(starts[users]);
  float *w = device.allocate_scratch<float>(3 * users * d), *positive_sums = w + users * d,
        *w_gradient = positive_sums + users * d;
  float *z = device.allocate_scratch<float>(2 * candidates * d), *z_gradient = z + candidates * d;
  std::vector<float> user_weights(users), positive_logits(users), log_sums(users);

  device.for_each_chunk(candidates, 256, [&](int64_t j, int64_t end) {
    for (; j < end; ++j) {
      prefetch_row(get_item_row(op.candidates[std::min(j + 4, end - 1)]), d);
      const float* row = get_item_row(items[j] = op.candidates[j]);
      scale_row(z + j * d, compute_inverse_norm(row, d), row, d);
      terms[j] = {1, z_gradient + j * d};
    }
  });
  device.for_each_chunk(users, 32, [&](int64_t b, int64_t end) {
    std::vector<Term<float>> positive_terms;
    for (; b < end; ++b) {
      const int64_t next = op.users[std::min(b + 1, end - 1)], first = op.indptr[op.users[b]];
      const int64_t count = starts[b + 1] - starts[b];
      prefetch_row(op.user_table.values + next * d, d);
      prefetch(op.positives + op.indptr[next]);
      positive_terms.resize(count);
      float user_weight = 0, offsets = 0;
      for (int64_t j = 0; j < count; ++j) {
        prefetch_row(get_item_row(op.positives[first + std::min(j + 4, count - 1)]), d);
        const int64_t item = items[starts[b] + j] = op.positives[first + j];
        const float weight = op.weights ? op.weights[first + j] : 1;
        positive_terms[j] = {weight * compute_inverse_norm(get_item_row(item), d),
                             get_item_row(item)};
        terms[starts[b] + j] = {-weight, w + b * d};
        user_weight += weight, offsets += weight * op.offsets[item];
      }
      compute_weighted_sum(positive_sums + b * d, d, positive_terms.data(), count);
      scale_row(w + b * d, inverse_temperature * compute_inverse_norm(get_user_row(b), d),
                get_user_row(b), d);
      user_weights[b] = user_weight,
      positive_logits[b] = offsets + compute_dot(w + b * d, positive_sums + b * d, d);
    }
  });

  run_op(LogPartition{w, z, op.candidate_offsets, user_weights.data(), users, candidates, d,
                      op.allow_bfloat16, log_sums.data(), w_gradient, z_gradient},
         device);

  device.for_each_chunk(users, 128, [&](int64_t b, int64_t end) {
    for (; b < end; ++b) {
      float* gradient = w_gradient + b * d;
      combine_rows(gradient, 1.0f, gradient, -1.0f, positive_sums + b * d, d);
      backpropagate_normalization(gradient, get_user_row(b), inverse_temperature, d);
      apply_row_gradient(op.user_table, op.users[b], gradient, 1, d, op.rates);
    }
  });
  auto accumulate = [&](float* sum, const Occurrence* group, int64_t count,
                        auto get_prefetch_position) {
    compute_weighted_sum(sum, d, count, [&](int64_t j, int64_t, int64_t) {
      prefetch(terms + get_prefetch_position(j));
      return terms[group[j].position];
    });
    backpropagate_normalization(sum, get_item_row(group->row), 1, d);
  };
  update_rows(op.item_table, items, starts[users], d, op.rates, device, accumulate);

  double loss = 0, weight = 0;
  for (int64_t b = 0; b < users; ++b)
    loss += user_weights[b] * log_sums[b] - positive_logits[b], weight += user_weights[b];
  op.metrics[0] = loss, op.metrics[1] = weight;
}

}  // namespace dclmdb
