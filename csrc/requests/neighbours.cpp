// One thread handles one source item, and iterates over the baskets that contain it.
#include "requests/neighbours.h"

#include "cpu/simd.h"

namespace dclmdb {
namespace {

void find_row(const FindNeighbours& op, int64_t row) {
  const int32_t source = op.sources ? op.sources[row] : row;
  const CsrIndices &baskets = op.baskets, &item_baskets = op.item_baskets;
  const NeighbourMatrix& output = op.output;
  SparseAccumulator& sums = SparseAccumulator::acquire_thread_local(op.item_count);
  const int64_t end = item_baskets.indptr[row + 1];
  for (int64_t i = item_baskets.indptr[row]; i < end; ++i) {
    const int32_t basket = item_baskets.indices[i];
    prefetch(baskets.indptr + item_baskets.indices[std::min(i + 4, end - 1)]);
    prefetch(baskets.indices + baskets.indptr[item_baskets.indices[std::min(i + 2, end - 1)]]);
    const float weight = op.basket_weights[basket];
    for (int64_t j = baskets.indptr[basket]; j < baskets.indptr[basket + 1]; ++j) {
      sums.add(baskets.indices[j], weight);
    }
  }
  sums.exclude_item(source);
  std::vector<ScoredItem> top = sums.select_top(
      output.width, [&](int32_t item, float sum) { return sum * op.target_scales[item]; });
  top.resize(output.width, {0, source});
  for (int64_t j = 0; j < output.width; ++j) {
    output.targets[row * output.width + j] = top[j].item;
    output.weights[row * output.width + j] = top[j].score;
  }
}

}  // namespace

void run_op(const FindNeighbours& op, Device& device) {
  device.for_each_chunk(op.output.item_count, 64, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) find_row(op, row);
  });
}

}  // namespace dclmdb
