// One thread handles one query. The outputs of trailing padding are left unwritten, except by
// ConcatenateFeatures, which does not read them.
#include "requests/features.h"

#include <cmath>

#include "cpu/simd.h"

namespace dclmdb {
namespace {

constexpr int kWidth = kLanes<float>, kTile = 8;

// Returns the unit vectors of an evenly spaced sample of a history as [panels, d, lanes]. The last
// vector is repeated as padding.
std::vector<float> pack_history(const EmbeddingFeatures& op, int64_t query) {
  const int32_t* history = op.history.indices + op.history.indptr[query];
  const int64_t length = op.history.indptr[query + 1] - op.history.indptr[query];
  const int64_t stride = std::max<int64_t>(ceil_div(length, op.max_compared), 1);
  const int64_t count = ceil_div(length, stride), lanes = ceil_div(count, kWidth) * kWidth;
  std::vector<float> panels(lanes * op.d);
  for (int64_t j = 0; j < lanes; ++j) {
    const int64_t item = history[std::min(j, count - 1) * stride];
    float* column = panels.data() + (j - j % kWidth) * op.d + j % kWidth;
    const float scale = op.inverse_norms[item], *row = op.items + item * op.d;
    for (int64_t i = 0; i < op.d; ++i) column[i * kWidth] = row[i] * scale;
  }
  return panels;
}

// Writes each row's maximum dot product with a column of `panels`, clamped below at 0.
void find_max_products(const std::vector<float>& panels, const float* const* rows, int64_t d,
                       float* output) {
  Vector<float> maxima[kTile] = {};
  for (const float* panel = panels.data(); panel < panels.data() + panels.size();) {
    Vector<float> sums[kTile] = {};
    for (int64_t i = 0; i < d; ++i, panel += kWidth) {
#pragma GCC unroll 8
      for (int j = 0; j < kTile; ++j) sums[j] += load(panel) * rows[j][i];
    }
    for (int j = 0; j < kTile; ++j) maxima[j] = compute_max(maxima[j], sums[j]);
  }
  for (int j = 0; j < kTile; ++j) output[j] = reduce_max(maxima[j]);
}

void compute_row(const EmbeddingFeatures& op, int64_t query) {
  const Candidates& candidates = op.candidates;
  const std::vector<float> panels = pack_history(op, query);
  const int64_t count = candidates.count_columns(query);
  for (int64_t tile = 0; tile < count; tile += kTile) {
    const float* rows[kTile];
    float products[kTile], max_products[kTile];
    for (int j = 0; j < kTile; ++j) {
      rows[j] = op.items + candidates.get_item(query, tile + j) * op.d;
      prefetch_row(op.items + candidates.get_item(query, tile + kTile + j) * op.d, op.d);
    }
    compute_dots<kTile>(op.users + query * op.d, rows, op.d, products);
    find_max_products(panels, rows, op.d, max_products);
    for (int j = 0; j < std::min<int64_t>(kTile, count - tile); ++j) {
      float* output = op.output + (query * candidates.width + tile + j) * 2;
      output[0] = products[j];
      output[1] = max_products[j] * op.inverse_norms[candidates.get_item(query, tile + j)];
    }
  }
}

// Scatter-adds the history's neighbour weights into a buffer once, and then gathers each
// candidate's sums from the buffer.
void compute_row(const NeighbourFeatures& op, int64_t query) {
  const NeighbourMatrix& neighbours = op.neighbours;
  const int64_t width = neighbours.width;
  thread_local std::vector<float> buffer;  // [items, 2], all 0 between calls
  if (std::ssize(buffer) < 2 * neighbours.item_count) buffer.resize(2 * neighbours.item_count);
  float* const sums = buffer.data();
  auto visit_neighbours = [&](const auto& visit) {
    for (int64_t i = op.history.indptr[query]; i < op.history.indptr[query + 1]; ++i) {
      const int64_t row = op.history.indices[i] * width;
      const float uniform = op.uniform_weights[i], recent = op.recent_weights[i];
      for (int64_t j = row; j < row + width; ++j) {
        visit(sums + 2 * neighbours.targets[j], neighbours.weights[j], uniform, recent);
      }
    }
  };
  visit_neighbours([](float* sum, float weight, float uniform, float recent) {
    sum[0] += weight * uniform, sum[1] += weight * recent;
  });
  const int64_t count = op.candidates.count_columns(query);
  for (int64_t column = 0; column < count; ++column) {
    const int64_t item = op.candidates.get_item(query, column);
    const int64_t later = op.candidates.get_item(query, column + 4);
    prefetch_row(neighbours.targets + later * width, width);
    prefetch_row(neighbours.weights + later * width, width);
    auto get_term = [&](int64_t j) {
      return neighbours.weights[j] * sums[2 * neighbours.targets[j]];
    };
    float partial[4] = {};
    int64_t j = item * width;
    for (; j + 4 <= (item + 1) * width; j += 4) {
      for (int lane = 0; lane < 4; ++lane) partial[lane] += get_term(j + lane);
    }
    for (; j < (item + 1) * width; ++j) partial[0] += get_term(j);
    float* output = op.output + (query * op.candidates.width + column) * 3;
    output[0] = std::log(1 + sums[2 * item]);
    output[1] = std::log(1 + sums[2 * item + 1]);
    output[2] = std::log(1 + ((partial[0] + partial[1]) + (partial[2] + partial[3])));
  }
  visit_neighbours([](float* sum, float, float, float) { sum[0] = sum[1] = 0; });
}

void compute_row(const FindEntries& op, int64_t query) {
  const int32_t *begin = op.matrix.indices + op.matrix.indptr[query],
                *end = op.matrix.indices + op.matrix.indptr[query + 1];
  const int64_t width = op.candidates.width;
  for (int64_t i = query * width; i < (query + 1) * width; ++i) {
    const int32_t item = op.candidates.items[i], *entry = std::lower_bound(begin, end, item);
    op.output[i] = entry < end && *entry == item ? entry - op.matrix.indices : -1;
  }
}

void compute_row(const ConcatenateFeatures& op, int64_t query) {
  const int64_t width = op.candidates.width, count = op.candidates.count_columns(query);
  float *const output = op.output + query * width * op.feature_count, *first_column = output;
  for (const FeatureBlock& block : op.blocks) {
    const float* values = block.values + query * block.query_stride;
    for (int64_t f = 0; f < block.width; ++f, ++first_column) {
      for (int64_t i = 0; i < count; ++i) {
        first_column[i * op.feature_count] = values[i * block.candidate_stride + f];
      }
    }
  }
  for (int64_t i = 0; i < width; ++i) {
    if (op.candidates.items[query * width + i] >= 0) continue;
    std::fill_n(output + i * op.feature_count, op.feature_count, 0);
  }
}

template <class Op>
void run_rows(const Op& op, int64_t chunk_size, Device& device) {
  device.for_each_chunk(op.candidates.query_count, chunk_size, [&](int64_t query, int64_t end) {
    for (; query < end; ++query) compute_row(op, query);
  });
}

}  // namespace

void run_op(const EmbeddingFeatures& op, Device& device) { run_rows(op, 16, device); }
void run_op(const NeighbourFeatures& op, Device& device) { run_rows(op, 16, device); }
void run_op(const FindEntries& op, Device& device) { run_rows(op, 128, device); }
void run_op(const ConcatenateFeatures& op, Device& device) { run_rows(op, 64, device); }

}  // namespace dclmdb
