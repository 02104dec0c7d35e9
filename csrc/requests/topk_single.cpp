// One query reads every item once, so it is memory-bound, and 8-bit items cut the traffic by four.
// The approximate scores have a known error bound. Items that could be in the top k are rescored in
// float32, as in topk_screened.cpp. One thread handles one query.
#include "requests/topk_single.h"

#include <bit>

#include "cpu/shortlist.h"

namespace dclmdb {
namespace {

constexpr int kVectors = 4, kPanel = kVectors * kLanes<int32_t>, kChunkSize = 8192;

void search_row(const TopkScreened& op, const QuantizedItems& items, int64_t row) {
  const TopkSelect& select = op.select;
  const QuantizedQuery query(op.users + row * op.d, op.d, items);
  thread_local std::vector<float> scores(kChunkSize);
  std::vector<Shortlist> lists(op.biases, Shortlist(select));
  for (int64_t b = 0; b < op.biases; ++b)
    lists[b].start_row(select.bias + b * select.items, query.error);
  for (int64_t first = 0; first < select.items; first += kChunkSize) {
    const int64_t count = std::min<int64_t>(kChunkSize, select.items - first);
    query.compute_scores(first, count, scores.data());
    update_shortlists(op, row, lists.data(), scores.data(), first, count);
  }
}

}  // namespace

Quantization quantize_row(const float* row, int64_t d, float levels, int offset,
                          uint8_t* __restrict out) {
  std::fill(out, out + ceil_div(d, 4) * 4, offset);
  const float squared_norm = compute_dot(row, row, d);
  if (!std::isfinite(squared_norm)) return {0, INFINITY, INFINITY};
  int32_t max_bits = 0;  // magnitudes are ordered like their bits, whose maximum vectorises
  for (int64_t i = 0; i < d; ++i) {
    max_bits = std::max(max_bits, std::bit_cast<int32_t>(std::fabs(row[i])));
  }
  const float scale = std::bit_cast<float>(max_bits) / levels;
  const float inverse = scale > 1e-30f ? 1 / scale : 0;
  float squared_error = 0, errors[256];
  for (int64_t first = 0; first < d; first += std::ssize(errors)) {
    const int64_t count = std::min(std::ssize(errors), d - first);
    for (int64_t i = 0; i < count; ++i) {
      const float value = row[first + i];
      const int level = value * inverse + std::copysign(0.5f, value);
      out[first + i] = level + offset, errors[i] = value - level * scale;
    }
    squared_error += compute_dot(errors, errors, count);
  }
  return {scale, std::sqrt(squared_norm + 1e-24f), std::sqrt(squared_error + 1e-24f)};
}

float bound_score_error(const Quantization& query, float max_norm, float max_error, int64_t d) {
  const float max_score = query.norm * max_norm;
  const float error = query.error * (max_norm + max_error) + query.norm * max_error;
  return max_score < 1e37f ? 1.001f * error + max_score * (d + 8) * 0x1p-23f : INFINITY;
}

QuantizedItems::QuantizedItems(const float* items, int64_t count, int64_t d)
    : quads(ceil_div(d, 4)),
      panels(ceil_div(count, kPanel) * kPanel * quads),
      scales(ceil_div(count, kPanel) * kPanel) {
  std::vector<int32_t> row(quads);
  for (int64_t item = 0; item < count; ++item) {
    const Quantization quantization =
        quantize_row(items + item * d, d, kItemLevels, 128, reinterpret_cast<uint8_t*>(row.data()));
    int32_t* column = panels.data() + (item - item % kPanel) * quads + item % kPanel;
    for (int64_t quad = 0; quad < quads; ++quad) column[quad * kPanel] = row[quad];
    scales[item] = quantization.scale;
    max_norm = std::max(max_norm, quantization.norm);
    max_error = std::max(max_error, quantization.error);
  }
}

QuantizedQuery::QuantizedQuery(const float* query, int64_t d, const QuantizedItems& items)
    : items_(items), quads_(items.quads) {
  auto* bytes = reinterpret_cast<uint8_t*>(quads_.data());
  const Quantization quantization = quantize_row(query, d, kQueryLevels, 0, bytes);
  for (int64_t i = 0; i < d; ++i) zero_point_sum_ += 128 * static_cast<int8_t>(bytes[i]);
  error = bound_score_error(quantization, items.max_norm, items.max_error, d);
  scale_ = std::isfinite(error) ? quantization.scale : 0;
}

void QuantizedQuery::compute_scores(int64_t first, int64_t count, float* scores) const {
  const int32_t* panel = items_.panels.data() + first * items_.quads;
  for (int64_t i = 0; i < count; i += kPanel) {
    Vector<int32_t> sums[kVectors] = {};
    for (int64_t quad = 0; quad < items_.quads; ++quad, panel += kPanel) {
      const Vector<int32_t> entries = Vector<int32_t>{} + quads_[quad];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        add_byte_products(sums[v], load(panel + v * kLanes<int32_t>), entries);
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      const int64_t index = i + v * kLanes<int32_t>;
      const auto sum = __builtin_convertvector(sums[v] - zero_point_sum_, Vector<float>);
      store(scores + index, sum * scale_ * load(items_.scales.data() + first + index));
    }
  }
}

void run_op(const TopkScreened& op, const QuantizedItems& items, Device& device) {
  const int64_t chunk = ceil_div(1 << 23, op.select.items * op.d + 1);
  device.for_each_chunk(op.select.rows, chunk, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) search_row(op, items, row);
  });
}

}  // namespace dclmdb
