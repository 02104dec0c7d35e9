// A reduce-then-scan over chunks of rows, with one thread per chunk and channel. The chunks' totals
// form a shorter recurrence of the same kind, which is solved recursively. The work per thread is
// therefore independent of the sequence lengths, and the summation order is fixed.
#include "common/linear_scan.h"
#include "cuda/launch.cuh"

namespace dclmdb {
namespace {

constexpr int kChunkRows = 32, kRowsInFlight = 8;

// Step number `index` in scan order: state = is_reset ? x : decay * state + x.
template <class T>
struct Step {
  T decay, x;
  bool is_reset;
};

template <class T>
__device__ inline int64_t get_row(const LinearScan<T>& op, int64_t index) {
  return op.is_transposed ? op.rows - 1 - index : index;
}

// Calls body(index, step) for a chunk's steps. Loads are batched, to hide their latency.
template <class T, class Body>
__device__ inline void for_each_step(const LinearScan<T>& op, int64_t chunk, int64_t channel,
                                     const Body& body) {
  const int64_t end = select_min((chunk + 1) * kChunkRows, op.rows);
  for (int64_t first = chunk * kChunkRows; first < end; first += kRowsInFlight) {
    Step<T> steps[kRowsInFlight];
    unroll_loop<kRowsInFlight>([&](int offset) {
      const int64_t index = select_min(first + offset, end - 1), row = get_row(op, index);
      const int64_t decay_row = index == 0 ? row : row + op.is_transposed;
      steps[offset] = {op.decay[decay_row * op.decay_stride + channel], op.x[row * op.d + channel],
                       index == 0 || op.is_start[decay_row]};
    });
    unroll_loop<kRowsInFlight>([&](int offset) {
      if (first + offset < end) body(first + offset, steps[offset]);
    });
  }
}

template <class T>
__global__ void __launch_bounds__(kBlock)
    reduce_chunks_kernel(LinearScan<T> op, T* decays, T* sums, bool* has_reset) {
  const int64_t thread = get_thread_index(), chunk = thread / op.d, channel = thread % op.d;
  if (chunk * kChunkRows >= op.rows) return;
  Step<T> total{1, 0, false};
  for_each_step(op, chunk, channel, [&](int64_t, Step<T> step) {
    total = step.is_reset
                ? step
                : Step<T>{total.decay * step.decay, step.decay * total.x + step.x, total.is_reset};
  });
  decays[thread] = total.decay;
  sums[thread] = total.x;
  if (channel == 0) has_reset[chunk] = total.is_reset;
}

// `chunk_states` holds the state after each chunk.
template <class T>
__global__ void __launch_bounds__(kBlock)
    scan_chunks_kernel(LinearScan<T> op, const T* chunk_states) {
  const int64_t thread = get_thread_index(), chunk = thread / op.d, channel = thread % op.d;
  if (chunk * kChunkRows >= op.rows) return;
  T state = chunk == 0 ? 0 : chunk_states[thread - op.d];
  for_each_step(op, chunk, channel, [&](int64_t index, Step<T> step) {
    const int64_t row = get_row(op, index), element = row * op.d + channel;
    op.out[element] = state = step.is_reset ? step.x : step.decay * state + step.x;
    if (op.decay_gradient) {
      op.decay_gradient[element] =
          row == 0 || op.is_start[row] ? 0 : state * op.states[element - op.d];
    }
  });
}

template <class T>
void scan_rows(const LinearScan<T>& op, Device& device) {
  const int64_t chunk_count = ceil_div(op.rows, kChunkRows), size = chunk_count * op.d;
  T* chunk_states = nullptr;
  if (chunk_count > 1) {
    T *decays = device.allocate_scratch<T>(3 * size), *sums = decays + size;
    bool* has_reset = device.allocate_scratch<bool>(chunk_count);
    chunk_states = sums + size;
    launch(device, make_grid(size), reduce_chunks_kernel<T>, op, decays, sums, has_reset);
    scan_rows(LinearScan<T>{decays, op.d, sums, has_reset, chunk_count, op.d, false, chunk_states},
              device);
  }
  launch(device, make_grid(size), scan_chunks_kernel<T>, op, chunk_states);
}

}  // namespace

void run_op(const LinearScan<float>& op, Device& device) { scan_rows(op, device); }
void run_op(const LinearScan<double>& op, Device& device) { scan_rows(op, device); }

}  // namespace dclmdb
