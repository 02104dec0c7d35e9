#include "requests/terms.h"

#include <algorithm>
#include <vector>

namespace dclmdb {
namespace {

// Scatter-adds the history's term weights into a buffer once, and then gathers each candidate's
// sums from the buffer.
void compute_row(const SumSharedTerms& op, int64_t query) {
  thread_local std::vector<float> buffer;  // [terms, 2], all 0 between calls
  if (std::ssize(buffer) < 2 * op.term_count) buffer.resize(2 * op.term_count);
  float* const profile = buffer.data();
  const CsrIndices& terms = op.item_terms;
  auto visit_history = [&](const auto& visit) {
    for (int64_t i = op.history.indptr[query]; i < op.history.indptr[query + 1]; ++i) {
      const int64_t item = op.history.indices[i];
      for (int64_t j = terms.indptr[item]; j < terms.indptr[item + 1]; ++j) {
        visit(profile + 2 * int64_t{terms.indices[j]}, op.term_values[j], i);
      }
    }
  };
  visit_history([&](float* sum, float value, int64_t entry) {
    sum[0] += value * op.first_weights[entry], sum[1] += value * op.second_weights[entry];
  });
  const int64_t width = op.candidates.width, stride = 2 * op.attribute_count;
  float* output = op.output + query * width * stride;
  std::fill_n(output, width * stride, 0);
  for (int64_t column = 0; column < width; ++column, output += stride) {
    const int64_t item = op.candidates.items[query * width + column];
    if (item < 0) continue;
    for (int64_t j = terms.indptr[item]; j < terms.indptr[item + 1]; ++j) {
      const int64_t term = terms.indices[j];
      float* sum = output + 2 * op.term_attributes[term];
      sum[0] += op.term_values[j] * profile[2 * term];
      sum[1] += op.term_values[j] * profile[2 * term + 1];
    }
  }
  visit_history([](float* sum, float, int64_t) { sum[0] = sum[1] = 0; });
}

}  // namespace

void run_op(const SumSharedTerms& op, Device& device) {
  device.for_each_chunk(op.candidates.query_count, 16, [&](int64_t query, int64_t end) {
    for (; query < end; ++query) compute_row(op, query);
  });
}

}  // namespace dclmdb
