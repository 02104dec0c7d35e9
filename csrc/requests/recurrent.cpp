// A sequence goes through the layers in blocks of events, so that a weight is loaded once for
// several events. A result does not depend on the other sequences or on the thread count.
#include "requests/recurrent.h"

#include <vector>

#include "cpu/activations.h"

namespace dclmdb {
namespace {

constexpr int64_t kWidth = kLanes<float>, kBlockRows = 32;
constexpr int64_t kMultiplyAddsPerChunk = 1 << 24;  // enough work to amortise starting a thread

// out[rows, columns] += a[rows, depth] b[depth, columns], all without padding.
struct Product {
  float* out;
  const float *a, *b;
  int64_t depth, columns;

  // Handles as many tiles as fit from `column`, and returns the first remaining column.
  template <int kRows, int kVectors>
  int64_t add_tiles(int64_t row, int64_t column) const {
    for (; column + kVectors * kWidth <= columns; column += kVectors * kWidth) {
      Vector<float> sums[kRows * kVectors] = {};
      for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 16
        for (int index = 0; index < kRows * kVectors; ++index) {
          sums[index] += a[(row + index / kVectors) * depth + k] *
                         load(b + k * columns + column + index % kVectors * kWidth);
        }
      }
#pragma GCC unroll 16
      for (int index = 0; index < kRows * kVectors; ++index) {
        float* target =
            out + (row + index / kVectors) * columns + column + index % kVectors * kWidth;
        store(target, load(target) + sums[index]);
      }
    }
    return column;
  }

  template <int kRows>
  int64_t add_rows(int64_t row, int64_t end) const {
    for (; row + kRows <= end; row += kRows) {
      const int64_t tail = add_tiles<kRows, 1>(row, add_tiles<kRows, 8 / kRows>(row, 0));
      for (int64_t r = row; r < row + kRows; ++r) {
        for (int64_t j = tail; j < columns; ++j) {
          for (int64_t k = 0; k < depth; ++k)
            out[r * columns + j] += a[r * depth + k] * b[k * columns + j];
        }
      }
    }
    return row;
  }

  void add(int64_t begin, int64_t end) const {
    add_rows<1>(add_rows<2>(add_rows<4>(begin, end), end), end);
  }
};

class SequenceEncoder {
 public:
  explicit SequenceEncoder(const AdvanceRecurrentStates& op)
      : op_(op), d_(op.d), length_(std::sqrt(static_cast<float>(op.d))) {
    int64_t max_hidden = 0;
    float* next = op.parameters + op.context_count * d_;
    for (int64_t index = 0; index < op.layer_count; ++index) {
      const LayerShape shape = op.layers[index];
      const LayerParameters& layer = layers_.emplace_back(next, d_, shape);
      next += shape.count_parameters(d_);
      for (int64_t j = 0; j < shape.recurrent; ++j)
        decays_.push_back(1 / (1 + std::exp(-layer.decay_logits[j])));
      if (shape.recurrent) last_recurrent_layer_ = index;
      max_hidden = std::max(max_hidden, shape.hidden);
    }
    x_.resize(kBlockRows * d_);
    normalized_.resize(kBlockRows * d_);
    hidden_.resize(kBlockRows * 2 * max_hidden + kWidth);  // the last vector may overrun a row
    gated_.resize(kBlockRows * max_hidden + kWidth);
  }

  void encode_sequence(int64_t sequence) {
    const int64_t end = op_.indptr[sequence + 1];
    for (int64_t first = op_.indptr[sequence]; first < end; first += kBlockRows) {
      const int64_t rows = std::min(kBlockRows, end - first);
      for (int64_t r = 0; r < rows; ++r) {
        float* x = &x_[r * d_];
        combine_rows(x, length_, op_.item_vectors + op_.items[first + r] * d_, 1.0f,
                     op_.parameters + op_.gaps[first + r] * d_, d_);
        combine_rows(x, 1.0f, x, 1.0f, op_.parameters + op_.types[first + r] * d_, d_);
      }
      for (int64_t index = 0, channel = 0; index < op_.layer_count; ++index) {
        run_layer(index, rows, op_.states + sequence * 2 * op_.channel_count, channel);
        channel += op_.layers[index].recurrent;
      }
      normalize_row(op_.vectors + sequence * d_, &x_[(rows - 1) * d_], 1 / op_.temperature, d_);
    }
  }

 private:
  void run_layer(int64_t index, int64_t rows, float* state, int64_t channel) {
    const LayerParameters& layer = layers_[index];
    const int64_t hidden = op_.layers[index].hidden, recurrent = op_.layers[index].recurrent;
    // After the last moving average, only the last event affects the result.
    const int64_t first_input = index > last_recurrent_layer_ ? rows - 1 : 0;
    const int64_t first_output = index >= last_recurrent_layer_ ? rows - 1 : 0;
    for (int64_t r = first_input; r < rows; ++r) {
      normalize_row(&normalized_[r * d_], &x_[r * d_], length_, d_);
      std::copy_n(layer.bias, 2 * hidden, &hidden_[r * 2 * hidden]);
    }
    Product{hidden_.data(), normalized_.data(), layer.input_weight, d_, 2 * hidden}.add(first_input,
                                                                                        rows);
    float* __restrict means = state + channel, * __restrict sums = means + op_.channel_count;
    const float* __restrict decays = decays_.data() + channel;
    for (int64_t r = first_input; r < rows; ++r) {
      float* __restrict values = &hidden_[r * 2 * hidden];
      for (int64_t j = 0; j < recurrent; ++j) {
        sums[j] = decays[j] * sums[j] + 1;
        values[j] = means[j] += (values[j] - means[j]) / sums[j];
      }
      for (int64_t j = 0; r >= first_output && j < hidden; j += kWidth) {
        const Vector<float> gate = load(values + hidden + j);
        store(&gated_[r * hidden + j], load(values + j) * gate * compute_sigmoid(gate));
      }
    }
    Product{x_.data(), gated_.data(), layer.output_weight, hidden, d_}.add(first_output, rows);
  }

  const AdvanceRecurrentStates& op_;
  const int64_t d_;
  const float length_;  // sqrt(d), the L2 norm of a row with a root mean square of 1
  int64_t last_recurrent_layer_ = -1;
  std::vector<LayerParameters> layers_;
  std::vector<float> decays_, x_, normalized_, hidden_, gated_;
};

}  // namespace

void run_op(const AdvanceRecurrentStates& op, Device& device) {
  int64_t work = 1;
  for (int64_t index = 0; index < op.layer_count; ++index)
    work += op.layers[index].count_parameters(op.d) * op.indptr[op.sequence_count];
  const int64_t chunk = ceil_div(op.sequence_count + 1, ceil_div(work, kMultiplyAddsPerChunk));
  device.for_each_chunk(op.sequence_count, chunk, [&](int64_t sequence, int64_t end) {
    for (SequenceEncoder encoder(op); sequence < end; ++sequence) encoder.encode_sequence(sequence);
  });
}

}  // namespace dclmdb
