// Rows are processed in fixed-size blocks. In a block, threads first take groups of rows, to
// compute their logits, probabilities and w_gradient, and then panels of columns, to compute
// z_gradient. No sum is split between threads, so the result is identical for any thread count.
#include <vector>

#include "common/softmax.h"
#include "cpu/exponentiate.h"
#include "cpu/products.h"

namespace dclmdb {
namespace {

constexpr int64_t kWidth = kLanes<float>, kGroupRows = 32;
constexpr int64_t kMaxDepthWords = 128;  // keeps the right operand in L1 cache
constexpr int64_t kLogitsPerBlock = 1 << 20, kMinBlockRows = 256;

int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

// Returns a zeroed, vector-aligned, thread-local buffer of `count` floats.
float* get_zeroed_buffer(int64_t count) {
  thread_local std::vector<Floats> buffer;
  buffer.resize(std::max<int64_t>(buffer.size(), ceil_div(count, kWidth)));
  return static_cast<float*>(std::memset(buffer.data(), 0, count * sizeof(float)));
}

template <class Precision>
class BlockedLogPartition {
  static constexpr int64_t kDepth = Precision::kDepth;

 public:
  BlockedLogPartition(const LogPartition& op, Device& device)
      : op_(op),
        device_(device),
        columns_(round_up(op.columns, kPanel)),
        width_(round_up(op.d, kPanel)),
        words_(round_up(op.d, kDepth * kWidth) / kDepth),
        block_(round_up(std::min(std::max(kLogitsPerBlock / columns_, kMinBlockRows), op.rows),
                        kGroupRows)),
        offsets_(device.allocate_scratch<float>(columns_)),
        z_transposed_(device.allocate_scratch<float>(columns_ * words_)),
        z_panels_(device.allocate_scratch<float>(columns_ / kDepth * width_)),
        w_panels_(device.allocate_scratch<float>(block_ / kDepth * width_)),
        probabilities_(
            device.allocate_scratch<float>(op.z_gradient ? block_ / kDepth * columns_ : 0)) {}

  void process_blocks() {
    std::fill(std::copy_n(op_.offsets, op_.columns, offsets_), offsets_ + columns_, -INFINITY);
    device_.for_each_chunk(columns_, kPanel, [&](int64_t first, int64_t) { pack_columns(first); });
    for (int64_t first = 0; first < op_.rows; first += block_) {
      const int64_t count = std::min(block_, op_.rows - first);
      device_.for_each_chunk(count, kGroupRows, [&](int64_t index, int64_t end) {
        process_rows(first, index, end - index);
      });
      if (!op_.z_gradient) continue;
      device_.for_each_chunk(columns_, kPanel, [&](int64_t column, int64_t) {
        process_columns(column, round_up(count, kGroupRows) / kDepth, first == 0);
      });
    }
  }

 private:
  // Packs a row into words. A bfloat16 word pairs two elements that are one vector width apart.
  static void pack_row(float* out, const float* row, int64_t words) {
    for (int64_t index = 0; index < words; index += kWidth) {
      store(out + index, Precision::load_words(row + index * kDepth, kWidth));
    }
  }

  // Writes depth index k of [panels, depth, kPanel], from `row` and the row at `row + row_stride`.
  static void pack_into_panels(float* panels, int64_t depth, int64_t k, const float* row,
                               int64_t row_stride, int64_t length) {
    for (int64_t index = 0; index < length; index += kWidth) {
      store(panels + (index - index % kPanel) * depth + k * kPanel + index % kPanel,
            Precision::load_words(row + index, row_stride));
    }
  }

  void pack_columns(int64_t first) {
    float *rows = get_zeroed_buffer((kPanel + 1) * width_), *packed = rows + kPanel * width_;
    for (int64_t j = 0; j < kPanel; ++j) {
      if (first + j < op_.columns)
        std::copy_n(op_.z + (first + j) * op_.d, op_.d, rows + j * width_);
      pack_row(packed, rows + j * width_, words_);
      for (int64_t k = 0; k < words_; ++k)
        z_transposed_[first * words_ + k * kPanel + j] = packed[k];
    }
    for (int64_t k = 0; k < kPanel / kDepth; ++k) {
      const int64_t j = (k - k % kWidth) * kDepth + k % kWidth;  // the element order of pack_row
      pack_into_panels(z_panels_, columns_ / kDepth, first / kDepth + k, rows + j * width_,
                       kWidth * width_, width_);
    }
  }

  // out[rows, width_] += a[rows, count] b, where b is [panels, depth, kPanel].
  void add_products(float* out, int64_t rows, Strided a, const float* b, int64_t depth,
                    int64_t count) const {
    for (int64_t k = 0; k < count; k += kMaxDepthWords) {
      for (int64_t column = 0; column < width_; column += kPanel) {
        for (int64_t row = 0; row < rows; row += kTileRows) {
          float* tile = out + row * width_ + column;
          add_tile<Precision>(
              tile, width_, tile, width_,
              {a.words + row * a.row_stride + k * a.depth_stride, a.row_stride, a.depth_stride},
              b + column * depth + k * kPanel, std::min(kMaxDepthWords, count - k));
        }
      }
    }
  }

  void process_rows(int64_t block_start, int64_t row_in_block, int64_t count) {
    const int64_t first = block_start + row_in_block,
                  stride = columns_ + kWidth;  // avoids cache-set conflicts
    thread_local std::vector<Floats> buffer;
    buffer.resize(std::max<int64_t>(buffer.size(), kGroupRows * stride / kWidth));
    float *logits = reinterpret_cast<float*>(buffer.data()),
          *w = get_zeroed_buffer(3 * kGroupRows * width_);
    float *packed = w + kGroupRows * width_, *gradient = packed + kGroupRows * width_;
    for (int64_t r = 0; r < count; ++r) {
      std::copy_n(op_.w + (first + r) * op_.d, op_.d, w + r * width_);
      pack_row(packed + r * words_, w + r * width_, words_);
    }
    for (int64_t column = 0; column < columns_; column += kPanel) {
      for (int64_t r = 0; r < kGroupRows; r += kTileRows) {
        add_tile<Precision>(logits + r * stride + column, stride, offsets_ + column, 0,
                            {packed + r * words_, words_, 1}, z_transposed_ + column * words_,
                            words_);
      }
    }

    float scales[kGroupRows];  // weight / sum, because the probabilities are unnormalised
    for (int64_t pair = 0; pair < kGroupRows; pair += kDepth) {
      for (int64_t r = pair; r < pair + kDepth; ++r) {
        const Exponentials exponentials = exponentiate_logits(logits + r * stride, columns_);
        if (r >= count) continue;
        op_.log_sums[first + r] = exponentials.compute_log_sum();
        scales[r] = op_.weights[first + r] / exponentials.sum;
        scale_row(w + r * width_, scales[r], w + r * width_, op_.d);
      }
      if (!op_.z_gradient) continue;
      const int64_t depth = block_ / kDepth, k = (row_in_block + pair) / kDepth;
      pack_into_panels(w_panels_, depth, k, w + pair * width_, width_, width_);
      pack_into_panels(probabilities_, depth, k, logits + pair * stride, stride, columns_);
      for (int64_t r = pair; kDepth > 1 && r < pair + kDepth; ++r) {
        pack_row(logits + r * stride, logits + r * stride, columns_ / kDepth);
      }
    }
    if (!op_.w_gradient) return;
    add_products(gradient, kGroupRows, {logits, stride, 1}, z_panels_, columns_ / kDepth,
                 columns_ / kDepth);
    for (int64_t r = 0; r < count; ++r) {
      scale_row(op_.w_gradient + (first + r) * op_.d, scales[r], gradient + r * width_, op_.d);
    }
  }

  void process_columns(int64_t first, int64_t count, bool is_first_block) {
    const int64_t depth = block_ / kDepth;
    float* gradient = get_zeroed_buffer(kPanel * width_);
    add_products(gradient, kPanel, {probabilities_ + first * depth, 1, kPanel}, w_panels_, depth,
                 count);
    for (int64_t j = 0; j < std::min<int64_t>(kPanel, op_.columns - first); ++j) {
      float *out = op_.z_gradient + (first + j) * op_.d, *partial = gradient + j * width_;
      is_first_block ? scale_row(out, 1.0f, partial, op_.d)
                     : combine_rows(out, 1.0f, out, 1.0f, partial, op_.d);
    }
  }

  const LogPartition& op_;
  Device& device_;
  const int64_t columns_, width_, words_, block_;  // padded sizes
  float* const offsets_;
  float *const z_transposed_, *const z_panels_, *const w_panels_, *const probabilities_;
};

// With fewer rows than one tile, packing `z` would cost more than the products themselves.
void compute_unpacked(const LogPartition& op) {
  std::vector<float> logits(round_up(op.columns, kWidth));
  for (int64_t r = 0; r < op.rows; ++r) {
    const float* w = op.w + r * op.d;
    for (int64_t j = 0; j < op.columns; ++j) {
      logits[j] = compute_dot(w, op.z + j * op.d, op.d) + op.offsets[j];
    }
    std::fill(logits.begin() + op.columns, logits.end(), -INFINITY);
    const Exponentials exponentials = exponentiate_logits(logits.data(), logits.size());
    op.log_sums[r] = exponentials.compute_log_sum();
    if (!op.w_gradient) continue;
    const float scale = op.weights[r] / exponentials.sum;
    compute_weighted_sum(op.w_gradient + r * op.d, op.d, op.columns,
                         [&](int64_t j, int64_t, int64_t) {
                           return Term<float>{scale * logits[j], op.z + j * op.d};
                         });
    for (int64_t j = 0; j < op.columns; ++j) {
      float *out = op.z_gradient + j * op.d, factor = scale * logits[j];
      r == 0 ? scale_row(out, factor, w, op.d) : combine_rows(out, 1.0f, out, factor, w, op.d);
    }
  }
}

}  // namespace

void run_op(SoftmaxTerms op, Device& device) {
  const int64_t d = op.d;
  const std::vector<float> zeros(op.offsets ? 0 : op.columns);
  if (!op.offsets) op.offsets = zeros.data();
  if (op.inverse_temperature != 1) {
    float* scaled = device.allocate_scratch<float>(op.rows * d);
    scale_row(scaled, op.inverse_temperature, op.w, op.rows * d);
    op.w = scaled;
  }
  run_op(static_cast<const LogPartition&>(op), device);
  // Serial, so that rows with the same target add to its gradient in a fixed order.
  for (int64_t r = 0; r < op.rows; ++r) {
    const bool has_target = is_in_range(op.targets[r], op.columns);
    const int64_t target = has_target ? op.targets[r] : 0;
    const float *w = op.w + r * d, *z = op.z + target * d, factor = has_target ? -op.weights[r] : 0;
    if (has_target) op.log_sums[r] -= compute_dot(w, z, d) + op.offsets[target];
    if (!op.w_gradient) continue;
    float *w_gradient = op.w_gradient + r * d, *z_gradient = op.z_gradient + target * d;
    combine_rows(w_gradient, op.inverse_temperature, w_gradient, op.inverse_temperature * factor, z,
                 d);
    combine_rows(z_gradient, 1.0f, z_gradient, factor, w, d);
  }
}

void run_op(const LogPartition& op, Device& device) {
  if (op.rows < kTileRows) return compute_unpacked(op);
  dispatch_precision(op.allow_bfloat16, [&](auto precision) {
    BlockedLogPartition<decltype(precision)>(op, device).process_blocks();
  });
}

}  // namespace dclmdb
