// Each chunk of rows scans the sequences that start in it, with SIMD lanes across the channels.
// The previous row is read back from L1 cache, so every array is streamed once.
#include "common/linear_scan.h"

#include "cpu/simd.h"

namespace dclmdb {
namespace {

constexpr int64_t kElementsPerChunk = 1 << 15;

// out = a * b + c, where a null `c` is treated as zeros.
template <class T>
inline void multiply_add_row(T* out, const T* a, const T* b, const T* c, int64_t d) {
  int64_t index = 0;
  for (; index + kLanes<T> <= d; index += kLanes<T>)
    store(out + index, load(a + index) * load(b + index) + (c ? load(c + index) : Vector<T>{}));
  for (; index < d; ++index) out[index] = a[index] * b[index] + (c ? c[index] : 0);
}

template <class T>
void scan_sequence(const LinearScan<T>& op, int64_t begin, int64_t end) {
  const int64_t d = op.d;
  if (!op.is_transposed) {
    std::copy_n(op.x + begin * d, d, op.out + begin * d);
    for (int64_t t = begin + 1; t < end; ++t) {
      multiply_add_row(op.out + t * d, op.decay + t * op.decay_stride, op.out + (t - 1) * d,
                       op.x + t * d, d);
    }
    return;
  }
  std::copy_n(op.x + (end - 1) * d, d, op.out + (end - 1) * d);
  for (int64_t t = end - 1; t > begin; --t) {
    multiply_add_row(op.out + (t - 1) * d, op.decay + t * op.decay_stride, op.out + t * d,
                     op.x + (t - 1) * d, d);
    if (op.decay_gradient) {
      multiply_add_row<T>(op.decay_gradient + t * d, op.out + t * d, op.states + (t - 1) * d,
                          nullptr, d);
    }
  }
  if (op.decay_gradient) std::fill_n(op.decay_gradient + begin * d, d, T{0});
}

template <class T>
void scan_rows(const LinearScan<T>& op, Device& device) {
  auto find_start = [&](int64_t row, int64_t limit) {
    return std::find(op.is_start + row, op.is_start + limit, true) - op.is_start;
  };
  device.for_each_chunk(op.rows, ceil_div(kElementsPerChunk, op.d), [&](int64_t row, int64_t end) {
    for (int64_t begin = row == 0 ? 0 : find_start(row, end), next; begin < end; begin = next) {
      next = find_start(begin + 1, op.rows);
      scan_sequence(op, begin, next);
    }
  });
}

}  // namespace

void run_op(const LinearScan<float>& op, Device& device) { scan_rows(op, device); }
void run_op(const LinearScan<double>& op, Device& device) { scan_rows(op, device); }

}  // namespace dclmdb
