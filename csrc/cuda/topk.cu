// One block per row. The strided columns of each thread form one group of common/topk.h.
#include "cuda/launch.cuh"
#include "cuda/topk.cuh"

namespace dclmdb {
namespace {

constexpr int kShortlistCapacity = 1024;

struct Shortlist {
  uint64_t entries[kShortlistCapacity];
  uint64_t kth;
  int size;  // may exceed kShortlistCapacity
};

// A thread reads N scores at a time.
template <int N>
struct Selector {
  const TopkSelect& op;
  Shortlist& list;
  const int64_t row = blockIdx.x;
  float* const scores = op.scores + row * op.items;

  // Indices cannot be validated during CUDA graph capture, so out-of-range ones are skipped.
  __device__ void mask_seen_items() const {
    const int64_t end = min(op.indptr[row + 1], op.n_seen);
    for (int64_t index = max(op.indptr[row], int64_t{0}) + threadIdx.x; index < end;
         index += kBlock) {
      if (is_in_range(op.seen[index], op.items)) scores[op.seen[index]] = -INFINITY;
    }
    __syncthreads();
  }

  template <class Body>
  __device__ void for_each_thread_score(const Body& body) const {
    constexpr int kLoadsInFlight = N == 1 ? 8 : 4;
    const auto* packs = reinterpret_cast<const Pack<float, N>*>(scores);
    const auto* biases = reinterpret_cast<const Pack<float, N>*>(op.bias);
    const int count = op.items / N;
    for (int first = threadIdx.x; first < count; first += kLoadsInFlight * kBlock) {
      Pack<float, N> score[kLoadsInFlight], bias[kLoadsInFlight];
      unroll_loop<kLoadsInFlight>([&](int j) {
        const int index = first + j * kBlock;
        if (index < count) score[j] = packs[index], bias[j] = biases[index];
      });
      unroll_loop<kLoadsInFlight>([&](int j) {
        const int index = first + j * kBlock;
        if (index < count)
          unroll_loop<N>(
              [&](int c) { body(index * N + c, score[j].values[c], bias[j].values[c]); });
      });
    }
  }

  __device__ static float find_threshold(float best, int64_t k) {
    const uint32_t bits = encode_ordered_bits(best);
    return find_score_threshold(k,
                                [&](uint32_t trial) { return __syncthreads_count(bits >= trial); });
  }

  // Shortlists the candidates that are at least `lowest`, and returns whether they all fit. `best`
  // is this thread's maximum score.
  template <class GetValue>
  __device__ bool gather_candidates(uint64_t lowest, float best, const GetValue& get_value) const {
    const float threshold = decode_ordered_bits(lowest >> 32);
    if (threadIdx.x == 0) list.size = 0;
    __syncthreads();
    if (best >= threshold) {
      for_each_thread_score([&](int item, float score, float bias) {
        const float x = get_value(score, bias);
        if (!(x >= threshold) || pack_candidate(x, item) < lowest) return;
        const int index = atomicAdd(&list.size, 1);
        if (index < kShortlistCapacity) list.entries[index] = pack_candidate(x, item);
      });
    }
    __syncthreads();
    return list.size <= kShortlistCapacity;
  }

  // Writes the result if the shortlist did not overflow. Always records its k-th entry.
  __device__ void rank_shortlist() const {
    const int size = list.size, kept = min(size, kShortlistCapacity);
    for (int index = threadIdx.x; index < kept; index += kBlock) {
      const uint64_t entry = list.entries[index];
      int rank = 0;
      for (int other = 0; other < kept; ++other) rank += list.entries[other] > entry;
      if (size == kept && rank < op.k) op.write_candidate(row, rank, entry);
      if (rank == op.k - 1) list.kth = entry;
    }
    for (int rank = size + threadIdx.x; rank < op.k; rank += kBlock) op.write_padding(row, rank);
  }

  // If ties overflow the shortlist, its k-th entry becomes the threshold for another pass.
  __device__ void select_top_k() const {
    auto add_bias = [](float score, float bias) { return score + bias; };
    float best = -INFINITY;
    for_each_thread_score([&](int, float score, float bias) { best = fmaxf(best, score + bias); });
    for (uint64_t lowest = pack_candidate(find_threshold(best, op.k), ~0u);; lowest = list.kth) {
      const bool is_complete = gather_candidates(lowest, best, add_bias);
      rank_shortlist();
      if (is_complete) return;
      __syncthreads();
    }
  }
};

__global__ void __launch_bounds__(kBlock) select_kernel(const __grid_constant__ TopkSelect op) {
  __shared__ Shortlist list;
  const Selector<1> selector{op, list};
  selector.mask_seen_items();
  selector.select_top_k();
}

// Calls store_score(index, item, product) for each index below `count` for which get_item(index) is
// a valid item. Eight lanes share a dot product. Only the first of them calls get_item and
// store_score, so store_score may overwrite what get_item read without a barrier between the two.
template <int N, class GetItem, class StoreScore>
__device__ void compute_dot_products(const TopkRescored& op, int count, const GetItem& get_item,
                                     const StoreScore& store_score) {
  constexpr int kLanes = 8;
  const bool is_first_lane = threadIdx.x % kLanes == 0;
  const auto* user = reinterpret_cast<const Pack<float, N>*>(op.users + blockIdx.x * op.d);
  for (int first = 0; first < count; first += kBlock / kLanes) {
    const int index = first + threadIdx.x / kLanes;
    const int item = __shfl_sync(kAllLanes, is_first_lane && index < count ? get_item(index) : -1,
                                 get_lane_index() & -kLanes);
    const bool is_valid = is_in_range(item, op.select.items);
    float sum = 0;
    if (is_valid) {
      const auto* row = reinterpret_cast<const Pack<float, N>*>(op.items + item * op.d);
#pragma unroll 4
      for (int p = threadIdx.x % kLanes; p < int(op.d) / N; p += kLanes) {
        const Pack<float, N> x = user[p], y = row[p];
        unroll_loop<N>([&](int c) { sum += x.values[c] * y.values[c]; });
      }
    }
    for (int offset = kLanes / 2; offset > 0; offset /= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, offset);
    if (is_valid && is_first_lane) store_score(index, item, sum);
  }
  __syncthreads();
}

template <int N>
__global__ void __launch_bounds__(kBlock, 4)
    rescore_kernel(const __grid_constant__ TopkRescored op) {
  __shared__ Shortlist list;
  const Selector<4> selector{op.select, list};
  const float scale = op.scales[blockIdx.x], *bias = op.select.bias;
  selector.mask_seen_items();

  // Outside this range of scales, the error bounds could overflow or underflow.
  if (scale > 1e-30f && scale < 1e30f) {
    auto get_upper_bound = [&](float score, float bias) {
      return (score + op.error_bound) * scale + bias;
    };
    float lower_bound = -INFINITY, upper_bound = -INFINITY;
    selector.for_each_thread_score([&](int, float score, float bias) {
      lower_bound = fmaxf(lower_bound, (score - op.error_bound) * scale + bias);
      upper_bound = fmaxf(upper_bound, get_upper_bound(score, bias));
    });
    const float threshold = selector.find_threshold(lower_bound, op.select.k);
    if (selector.gather_candidates(pack_candidate(threshold, ~0u), upper_bound, get_upper_bound)) {
      compute_dot_products<N>(
          op, list.size, [&](int index) { return int(~list.entries[index]); },
          [&](int index, int item, float x) {
            list.entries[index] = pack_candidate(x + bias[item], item);
          });
      return selector.rank_shortlist();
    }
  }
  float* scores = selector.scores;
  compute_dot_products<N>(
      op, op.select.items,
      [&](int item) { return scores[item] == -INFINITY || bias[item] == -INFINITY ? -1 : item; },
      [&](int, int item, float product) { scores[item] = product; });
  selector.select_top_k();
}

void check_k(int64_t k) {
  if (k > kBlock) {
    throw std::invalid_argument("k must be at most 256 for the CUDA kernel, got " +
                                std::to_string(k));
  }
}

}  // namespace

void run_op(const TopkSelect& op, Device& device) {
  check_k(op.k);
  launch(device, make_grid(op.rows * kBlock), select_kernel, op);
}

void run_op(const TopkRescored& op, Device& device) {
  check_k(op.select.k);
  const bool is_vectorized = op.d % 4 == 0 && is_aligned(op.users, 16) && is_aligned(op.items, 16);
  launch(device, make_grid(op.select.rows * kBlock),
         is_vectorized ? rescore_kernel<4> : rescore_kernel<1>, op);
}

}  // namespace dclmdb
