// Each thread sums one pack of columns over a segment of edges. Adjacent threads take adjacent
// packs, so the reads of a row are coalesced.
//
// Degrees differ by a factor of thousands, so the edge list is split at every multiple of
// kSegmentEdges. sum_segments_kernel sums each segment of a long row, and sum_rows_kernel adds
// those partial sums to the row's leading edges, in order. The host does no preprocessing.
#include <cuda_bf16.h>

#include <type_traits>

#include "cuda/launch.cuh"
#include "cuda/propagate.cuh"

namespace dclmdb {
namespace {

// These values were the fastest of four configurations on an H100. More resident blocks leave each
// thread fewer registers for loads in flight.
constexpr int kSegmentEdges = 64, kLoadsInFlight = 4;

template <class To, class From, int N>
__device__ Pack<To, N> convert_pack(const Pack<From, N>& from) {
  Pack<To, N> to;
  for (int c = 0; c < N; ++c) to.values[c] = static_cast<To>(from.values[c]);
  return to;
}

// Gathers packs of N elements of type Stored.
template <class Stored, int N>
struct Layer {
  static constexpr bool kIsBFloat16 = std::is_same_v<Stored, __nv_bfloat16>;
  static constexpr int kPackSize = N, kMinBlocksPerSm = N > 4 ? 4 : 6;
  using Op = std::conditional_t<kIsBFloat16, PropagateLayerBFloat16, PropagateLayer>;
  using T = std::conditional_t<kIsBFloat16, float, Stored>;
  using StoredPack = Pack<Stored, N>;
  using SumPack = Pack<T, N>;

  Op op;
  SumPack* partial_sums;  // [edges / kSegmentEdges, packs_per_row]
  int packs_per_row;

  // Indices cannot be validated during CUDA graph capture, so they are clamped.
  __device__ int64_t get_first_edge(int64_t row) const {
    return min(max(op.indptr[row], int64_t{0}), op.edges);
  }

  __device__ SumPack sum_edges(int64_t begin, int64_t end, int pack) const {
    const StoredPack* __restrict__ h = static_cast<const StoredPack*>(op.h) + pack;
    const int32_t* __restrict__ indices = op.indices + begin;
    const T* __restrict__ values = static_cast<const T*>(op.values) + begin;
    const unsigned last_node = op.nodes - 1;
    const int count = end - begin;
    SumPack sum = {};
    for (int edge = 0; edge < count; edge += kLoadsInFlight) {
      StoredPack rows[kLoadsInFlight];
      T factors[kLoadsInFlight];
#pragma unroll
      for (int j = 0; j < kLoadsInFlight; ++j) {
        const bool in_range = edge + j < count;
        const unsigned node = in_range ? min(unsigned(indices[edge + j]), last_node) : 0;
        factors[j] = in_range ? values[edge + j] : 0;
        rows[j] = in_range ? h[int64_t{node} * packs_per_row] : StoredPack{};
      }
#pragma unroll
      for (int j = 0; j < kLoadsInFlight; ++j) {
        for (int c = 0; c < N; ++c) sum.values[c] += factors[j] * static_cast<T>(rows[j].values[c]);
      }
    }
    return sum;
  }

  __device__ void sum_segment(int64_t segment, int pack) const {
    const int64_t begin = segment * kSegmentEdges;
    int64_t row = 0;
    for (int64_t n = op.nodes; n > 1; n -= n / 2)
      row += op.indptr[row + n / 2] <= begin ? n / 2 : 0;
    const int64_t end = get_first_edge(row + 1);
    if (end - get_first_edge(row) <= kSegmentEdges) return;
    partial_sums[segment * packs_per_row + pack] =
        sum_edges(begin, min(begin + kSegmentEdges, end), pack);
  }

  __device__ SumPack load_x(int64_t index) const {
    if (kIsBFloat16 && op.dtype == Dtype::kBFloat16) {
      return convert_pack<T>(StoredPack(static_cast<const StoredPack*>(op.x)[index]));
    }
    return static_cast<const SumPack*>(op.x)[index];
  }

  __device__ void store_out(int64_t index, const SumPack& sum) const {
    if constexpr (kIsBFloat16) {
      if (op.out_dtype == Dtype::kBFloat16) {
        static_cast<StoredPack*>(op.out)[index] = convert_pack<Stored>(sum);
        return;
      }
    }
    static_cast<SumPack*>(op.out)[index] = sum;
  }

  __device__ void sum_row(int64_t row, int pack) const {
    const int64_t begin = get_first_edge(row), end = get_first_edge(row + 1);
    const int64_t index = row * packs_per_row + pack;
    const int64_t boundary =
        end - begin <= kSegmentEdges ? end : ceil_div(begin, kSegmentEdges) * kSegmentEdges;
    const SumPack x = load_x(index);
    SumPack sum = sum_edges(begin, boundary, pack);
#pragma unroll 4
    for (int64_t edge = boundary; edge < end; edge += kSegmentEdges) {
      const SumPack partial = partial_sums[edge / kSegmentEdges * packs_per_row + pack];
      for (int c = 0; c < N; ++c) sum.values[c] += partial.values[c];
    }
    for (int c = 0; c < N; ++c) sum.values[c] = T(op.scale) * (sum.values[c] + x.values[c]);
    store_out(index, sum);
  }
};

template <class L>
__global__ void __launch_bounds__(kBlock, L::kMinBlocksPerSm)
    sum_segments_kernel(L layer, int64_t segment_count) {
  const int64_t segment = get_thread_index() / layer.packs_per_row;
  if (segment < segment_count) {
    layer.sum_segment(segment, get_thread_index() - segment * layer.packs_per_row);
  }
}

// Rows run in reverse order: item rows come last and are longer, so they should start first.
template <class L>
__global__ void __launch_bounds__(kBlock, L::kMinBlocksPerSm) sum_rows_kernel(L layer) {
  const int64_t row = get_thread_index() / layer.packs_per_row;
  if (row < layer.op.nodes) {
    layer.sum_row(layer.op.nodes - 1 - row, get_thread_index() - row * layer.packs_per_row);
  }
}

template <class L>
void launch_layer(const typename L::Op& op, Device& device) {
  const int64_t segments = ceil_div(op.edges, kSegmentEdges), packs = op.d / L::kPackSize;
  const L layer{op, device.allocate_scratch<typename L::SumPack>(segments * packs),
                static_cast<int>(packs)};
  launch(device, make_grid(segments * packs), sum_segments_kernel<L>, layer, segments);
  launch(device, make_grid(op.nodes * packs), sum_rows_kernel<L>, layer);
}

}  // namespace

void run_op(const PropagateLayer& op, Device& device) {
  if (op.dtype == Dtype::kFloat64) return launch_layer<Layer<double, 1>>(op, device);
  const bool vectorized = op.d % 4 == 0 && is_aligned(op.h, 16) && is_aligned(op.x, 16);
  vectorized ? launch_layer<Layer<float, 4>>(op, device)
             : launch_layer<Layer<float, 1>>(op, device);
}

void run_op(const PropagateLayerBFloat16& op, Device& device) {
  const bool vectorized = op.d % 8 == 0 && is_aligned(op.h, 16) && is_aligned(op.x, 32);
  vectorized ? launch_layer<Layer<__nv_bfloat16, 8>>(op, device)
             : launch_layer<Layer<__nv_bfloat16, 1>>(op, device);
}

}  // namespace dclmdb
