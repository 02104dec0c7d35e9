// x86 multiplies int16 at twice the rate of float32. All items are therefore scored with vectors
// quantised to int16, which has a known error bound, and only the possible top-k items are rescored
// in float32. A thread takes a block of users through the items in chunks that stay in cache.
#include "cpu/topk_screened.h"

#include "cpu/shortlist.h"

namespace dclmdb {
namespace {

using Pairs = Vector<int32_t>;  // two int16 values per lane

// A tile of six users by two vectors of items keeps twelve accumulators in registers.
constexpr int kUsersPerTile = 6, kPanel = 2 * kLanes<int32_t>;
constexpr int kUsersPerBlock = 4 * kUsersPerTile, kChunkSize = 4096, kScoreStride = kChunkSize + 16;
// The norm of a quantised vector, at which elements fit in int16 and dot products in int32.
constexpr float kQuantizedNorm = 32000;

// Returns an upper bound on the row's norm, even if the squares underflow.
float compute_norm_bound(const float* row, int64_t d) {
  const float square = compute_dot(row, row, d);
  return std::isfinite(square) ? std::sqrt(square + 1e-24f) : INFINITY;
}

// Writes int16 pairs `stride` words apart. A row whose norm_bound is infinite becomes zeros.
void quantize_row(const float* row, int64_t d, float norm_bound, int32_t* out, int64_t stride) {
  thread_local std::vector<int16_t> buffer;
  buffer.assign(d + 1, 0);
  int16_t* quantized = buffer.data();
  if (const float scale = kQuantizedNorm / norm_bound; scale > 0) {
    for (int64_t index = 0; index < d; ++index) {
      quantized[index] = static_cast<int32_t>(row[index] * scale + std::copysign(0.5f, row[index]));
    }
  }
  for (int64_t index = 0; index < d; index += 2)
    std::memcpy(out + index / 2 * stride, quantized + index, 4);
}

// All items, quantised with one scale, as [panels, pairs, kPanel].
struct Int16Items {
  int64_t pairs;
  int32_t* panels;
  float norm_bound = 0;

  Int16Items(const TopkScreened& op, Device& device)
      : pairs(ceil_div(op.d, 2)),
        panels(
            device.allocate_scratch<int32_t>(ceil_div(op.select.items, kPanel) * kPanel * pairs)) {
    const int64_t items = op.select.items;
    for (int64_t item = 0; item < items; ++item) {
      norm_bound = std::max(norm_bound, compute_norm_bound(op.items + item * op.d, op.d));
    }
    device.for_each_chunk(ceil_div(items, kPanel) * kPanel, 1024, [&](int64_t item, int64_t end) {
      for (; item < end; ++item) {
        int32_t* column = panels + (item - item % kPanel) * pairs + item % kPanel;
        quantize_row(op.items + std::min(item, items - 1) * op.d, op.d, norm_bound, column, kPanel);
      }
    });
  }
};

// `users` is [pairs, kUsersPerTile].
template <bool kFused>
__attribute__((noinline)) void score_panel(const int32_t* users, const int32_t* panel,
                                           int64_t pairs, const float* scales, float* scores) {
  Pairs sums[kUsersPerTile][2] = {};
  for (int64_t pair = 0; pair < pairs; ++pair, users += kUsersPerTile, panel += kPanel) {
    const Pairs left = load(panel), right = load(panel + kPanel / 2);
#pragma GCC unroll 6
    for (int u = 0; u < kUsersPerTile; ++u) {
      const Pairs user = Pairs{} + users[u];
      add_pair_products<kFused>(sums[u][0], user, left);
      add_pair_products<kFused>(sums[u][1], user, right);
    }
  }
#pragma GCC unroll 12
  for (int index = 0; index < 2 * kUsersPerTile; ++index) {
    const auto sum = __builtin_convertvector(sums[index / 2][index % 2], Vector<float>);
    store(scores + index / 2 * kScoreStride + index % 2 * kPanel / 2, sum * scales[index / 2]);
  }
}

class BlockRanker {
 public:
  BlockRanker(const TopkScreened& op, const Int16Items& items)
      : op_(op),
        items_(items),
        users_(kUsersPerBlock * items.pairs),
        lists_(kUsersPerBlock * op.biases, Shortlist(op.select)) {}

  void rank_users(int64_t first_user, int users) {
    thread_local std::vector<float> scores(kUsersPerBlock * kScoreStride);
    const TopkSelect& select = op_.select;
    const auto score = has_vnni() ? score_panel<true> : score_panel<false>;
    for (int u = 0; u < users; ++u) start_user(first_user + u, u);
    for (int64_t first = 0; first < select.items; first += kChunkSize) {
      const int64_t count = std::min<int64_t>(kChunkSize, select.items - first);
      for (int64_t index = 0; index < count; index += kPanel) {
        for (int u = 0; u < users; u += kUsersPerTile) {
          score(&users_[u * items_.pairs], items_.panels + (first + index) * items_.pairs,
                items_.pairs, scales_ + u, &scores[u * kScoreStride + index]);
        }
      }
      for (int u = 0; u < users; ++u) {
        update_shortlists(op_, first_user + u, &lists_[u * op_.biases], &scores[u * kScoreStride],
                          first, count);
      }
    }
  }

 private:
  void start_user(int64_t user, int u) {
    const float* row = op_.users + user * op_.d;
    const float norm_bound = compute_norm_bound(row, op_.d),
                max_score = norm_bound * items_.norm_bound;
    const int index_in_tile = u % kUsersPerTile;
    quantize_row(row, op_.d, norm_bound,
                 &users_[(u - index_in_tile) * items_.pairs + index_in_tile], kUsersPerTile);
    // Quantisation moves a vector by at most sqrt(d) / 2; the second term is float32 rounding.
    const float error =
        max_score * (1.05f * std::sqrt(float(op_.d)) / kQuantizedNorm + op_.d * 0x1p-23f);
    // If false, the scores could overflow, so every item is rescored.
    const bool is_bounded = max_score < 1e37f;
    scales_[u] = is_bounded ? max_score / (kQuantizedNorm * kQuantizedNorm) : 0;
    for (int64_t b = 0; b < op_.biases; ++b) {
      lists_[u * op_.biases + b].start_row(op_.select.bias + b * op_.select.items,
                                           is_bounded ? error : INFINITY);
    }
  }

  const TopkScreened& op_;
  const Int16Items& items_;
  std::vector<int32_t> users_;  // [groups, pairs, kUsersAtOnce]
  float scales_[kUsersPerBlock] = {};
  std::vector<Shortlist> lists_;  // [users, biases]
};

}  // namespace

void update_shortlists(const TopkScreened& op, int64_t user, Shortlist* lists, float* scores,
                       int64_t first, int64_t count) {
  const bool is_last = first + count == op.select.items;
  mask_seen_items(op.select, user, scores, first, count);
  for (int64_t b = 0; b < op.biases; ++b) {
    lists[b].add_scores(scores, first, count);
    if (is_last || lists[b].is_over_capacity())
      lists[b].rescore_entries(op.users + user * op.d, op.items, op.d);
    if (is_last) lists[b].write_results(b * op.select.rows + user);
  }
}

void run_op(const TopkScreened& op, Device& device) {
  const Int16Items items(op, device);
  const int64_t blocks =
      std::clamp<int64_t>(op.select.rows / (device.get_thread_count() * 256), 1, 8);
  device.for_each_chunk(op.select.rows, blocks * kUsersPerBlock, [&](int64_t user, int64_t end) {
    BlockRanker ranker(op, items);
    for (; user < end; user += kUsersPerBlock) {
      ranker.rank_users(user, std::min<int64_t>(kUsersPerBlock, end - user));
    }
  });
}

}  // namespace dclmdb
