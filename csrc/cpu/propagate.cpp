// Small chunks of rows are scheduled dynamically, which balances very different degrees.
#include "common/propagate.h"

#include "cpu/simd.h"

namespace dclmdb {
namespace {

constexpr int64_t kPrefetchDistance = 12, kCacheBytes = 48 << 20;

template <class T, bool kPrefetches>
void run_layer(const PropagateLayer& op, Device& device) {
  const T *values = static_cast<const T*>(op.values), *h = static_cast<const T*>(op.h);
  const T scale = op.scale;
  const int64_t d = op.d;
  device.for_each_chunk(op.nodes, 64, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      T* out = static_cast<T*>(op.out) + row * d;
      const int64_t first = op.indptr[row], degree = op.indptr[row + 1] - first;
      compute_weighted_sum(out, d, degree, [&](int64_t j, int64_t column, int64_t width) {
        if constexpr (kPrefetches) {
          const int64_t prefetch_edge = std::min(first + j + kPrefetchDistance, op.edges - 1);
          prefetch_row<kReadLater>(h + op.indices[prefetch_edge] * d + column, width);
        }
        return Term<T>{values[first + j], h + op.indices[first + j] * d};
      });
      combine_rows(out, scale, out, scale, static_cast<const T*>(op.x) + row * d, d);
    }
  });
}

}  // namespace

void run_op(const PropagateLayer& op, Device& device) {
  if (op.dtype == Dtype::kFloat64) return run_layer<double, true>(op, device);
  // When a row takes few instructions, out-of-order execution already hides last-level cache
  // latency, and prefetches only compete for load slots.
  const bool prefetches = op.d > 32 && kVectorBytes < 64;
  prefetches || op.nodes* op.d * 4 > kCacheBytes ? run_layer<float, true>(op, device)
                                                 : run_layer<float, false>(op, device);
}

}  // namespace dclmdb
