// One thread handles one query.
#include "requests/candidates.h"

namespace dclmdb {
namespace {

void retrieve_row(const RetrieveByHistory& op, int64_t query) {
  const NeighbourMatrix& neighbours = op.neighbours;
  const CsrIndices& excluded = op.eligibility.excluded;
  SparseAccumulator& sums = SparseAccumulator::acquire_thread_local(op.eligibility.item_count);
  for (int64_t i = op.history.indptr[query]; i < op.history.indptr[query + 1]; ++i) {
    const int64_t item = op.history.indices[i];
    const float weight = op.entry_weights[i];
    if (!neighbours.targets) sums.add(item, weight);
    for (int64_t j = item * neighbours.width; j < (item + 1) * neighbours.width; ++j) {
      sums.add(neighbours.targets[j], weight * neighbours.weights[j]);
    }
  }
  for (int64_t i = excluded.indptr[query]; i < excluded.indptr[query + 1]; ++i) {
    sums.exclude_item(excluded.indices[i]);
  }
  const std::vector<ScoredItem> top = sums.select_top(
      op.k, [&](int32_t item, float sum) { return op.eligibility.passes_filter(item) ? sum : 0; });
  for (int64_t rank = 0; rank < op.k; ++rank) {
    op.output[query * op.k + rank] = rank < std::ssize(top) ? top[rank].item : -1;
  }
}

void merge_row(const MergeCandidates& op, int64_t query) {
  const Eligibility& eligibility = op.eligibility;
  thread_local std::vector<uint8_t> is_taken;  // all zero between calls
  if (std::ssize(is_taken) < eligibility.item_count) is_taken.resize(eligibility.item_count);
  auto mark_excluded = [&](bool value) {
    const CsrIndices& excluded = eligibility.excluded;
    for (int64_t i = excluded.indptr[query]; i < excluded.indptr[query + 1]; ++i) {
      is_taken[excluded.indices[i]] = value;
    }
  };
  mark_excluded(true);
  int32_t *const begin = op.output + query * op.width, *end = begin;
  for (const Proposals& source : op.sources) {
    const int64_t* items = source.items + query * source.row_stride;
    const int32_t* limit = end + source.count;
    for (int64_t i = 0; i < source.width && end < limit; ++i) {
      const int64_t item = items[i];
      if (is_in_range(item, eligibility.item_count) && !is_taken[item] &&
          eligibility.passes_filter(item)) {
        is_taken[*end++ = item] = true;
      }
    }
  }
  mark_excluded(false);
  for (const int32_t* item = begin; item < end; ++item) is_taken[*item] = false;
  std::sort(begin, end);
  std::fill(end, begin + op.width, -1);
}

}  // namespace

void run_op(const RetrieveByHistory& op, Device& device) {
  device.for_each_chunk(op.eligibility.query_count, 32, [&](int64_t query, int64_t end) {
    for (; query < end; ++query) retrieve_row(op, query);
  });
}

void run_op(const MergeCandidates& op, Device& device) {
  device.for_each_chunk(op.eligibility.query_count, 64, [&](int64_t query, int64_t end) {
    for (; query < end; ++query) merge_row(op, query);
  });
}

}  // namespace dclmdb
