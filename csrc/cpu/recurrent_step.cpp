// One thread takes a window of rows through the forward pass, the softmax and the backward pass, so
// its activations stay in cache. Each window writes its own parameter gradients, which are summed
// in order, so the result is identical for any thread count.
#include "cpu/recurrent_step.h"

#include <bit>
#include <numeric>

#include "cpu/activations.h"
#include "cpu/exponentiate.h"
#include "cpu/matrix.h"

namespace dclmdb {
namespace {

constexpr int64_t kWidth = kLanes<float>;

// Replaces the gradient of y = normalize_row(x) with that of x.
void backpropagate_normalization(float* gradient, const float* y, float factor, float length,
                                 int64_t d) {
  combine_rows(gradient, factor, gradient,
               -factor * compute_dot(gradient, y, d) / (length * length), y, d);
}

void add_row(float* out, const float* row, int64_t d) {
  combine_rows(out, 1.0f, out, 1.0f, row, d);
}

// A matrix as the right operand of the forward product, and of the backward one.
struct PackedPair {
  PackedMatrix matrix, transpose;
};

struct Layer {
  LayerShape shape;
  int64_t parameter_offset, noise_offset;
  float *bias, *decays;
  PackedPair input_weight, output_weight;
};

// The activations that a layer's forward pass saves for its backward pass.
struct Activations {
  // `hidden` contains the values, then the gates.
  Matrix normalized, hidden, sigmoids, counts, gated;
  float* factors;
};

// The operands that all windows read.
struct SharedOperands {
  std::vector<Layer> layers;
  Matrix candidates;  // normalised
  float* candidate_factors;
  PackedPair packed_candidates;
  int64_t parameter_count, noise_width;
};

template <class Precision>
class WindowPass {
  using Products = MatrixProducts<Precision>;

 public:
  // `gradient` receives the gradient of the parameters, followed by the gradient of the normalised
  // candidates.
  WindowPass(const RecurrentStep& op, const SharedOperands& shared, int64_t first, float* gradient,
             Arena& arena)
      : op_(op),
        shared_(shared),
        first_(first),
        rows_(op.window),
        d_(op.d),
        length_(std::sqrt(static_cast<float>(op.d))),
        gradient_(gradient),
        arena_(arena),
        x_(arena.allocate_matrix(rows_, d_)),
        x_gradient_(arena.allocate_matrix(rows_, d_)),
        dropout_factors_(arena.allocate(shared.noise_width)),
        unit_row_(arena.allocate(d_)) {}

  double compute_loss_and_gradients() {
    embed_inputs();
    std::vector<Activations> activations;
    for (const Layer& layer : shared_.layers) activations.push_back(run_forward(layer));
    const double loss = compute_softmax_loss();
    for (int64_t index = op_.layer_count; index-- > 0;)
      run_backward(shared_.layers[index], activations[index]);
    backpropagate_inputs();
    return loss;
  }

 private:
  bool is_start(int64_t row) const { return row == 0 || op_.is_start[first_ + row]; }

  const float* get_item(int64_t index) const { return op_.item_table + op_.items[index] * d_; }

  const float* expand_dropout(int64_t row, int64_t offset, int64_t count) const {
    float* __restrict factors = dropout_factors_;
    if (!op_.noise) return std::fill_n(factors, count, 1.0f) - count;
    const uint8_t* __restrict noise = op_.noise + (first_ + row) * shared_.noise_width + offset;
    const int threshold = op_.dropout_threshold;
    // A bit mask, because GCC does not vectorise the comparison.
    const auto scale = std::bit_cast<int32_t>(256.0f / (256 - threshold));
    for (int64_t j = 0; j < count; ++j)
      factors[j] = std::bit_cast<float>(scale & (threshold - 1 - noise[j]) >> 31);
    return factors;
  }

  void embed_inputs() {
    for (int64_t r = 0; r < rows_; ++r) {
      prefetch_row(get_item(first_ + r + 4), d_);
      normalize_row(x_[r], get_item(first_ + r), length_, d_);
      const int64_t* contexts = op_.contexts + 2 * (first_ + r);
      const float *gap = op_.parameters + contexts[0] * d_,
                  *type = op_.parameters + contexts[1] * d_;
      const float* keep = expand_dropout(r, 0, d_);
      for (int64_t j = 0; j < d_; j += kWidth)
        store(x_[r] + j, (load(x_[r] + j) + load(gap + j) + load(type + j)) * load(keep + j));
    }
  }

  void backpropagate_inputs() {
    std::fill_n(gradient_, op_.context_count * d_, 0.0f);
    for (int64_t r = 0; r < rows_; ++r) {
      float* out = op_.item_gradients + (first_ + r) * d_;
      const float* keep = expand_dropout(r, 0, d_);
      for (int64_t j = 0; j < d_; j += kWidth)
        store(out + j, load(x_gradient_[r] + j) * load(keep + j));
      for (int side : {0, 1})
        add_row(gradient_ + op_.contexts[2 * (first_ + r) + side] * d_, out, d_);
      const float factor = normalize_row(unit_row_, get_item(first_ + r), length_, d_);
      backpropagate_normalization(out, unit_row_, factor, length_, d_);
    }
  }

  Activations run_forward(const Layer& layer) {
    const int64_t hidden = layer.shape.hidden, recurrent = layer.shape.recurrent;
    const Activations saved{.normalized = arena_.allocate_matrix(rows_, d_),
                            .hidden = arena_.allocate_matrix(rows_, 2 * hidden),
                            .sigmoids = arena_.allocate_matrix(rows_, hidden),
                            .counts = arena_.allocate_matrix(rows_, recurrent),
                            .gated = arena_.allocate_matrix(rows_, hidden),
                            .factors = arena_.allocate(rows_)};
    for (int64_t r = 0; r < rows_; ++r)
      saved.factors[r] = normalize_row(saved.normalized[r], x_[r], length_, d_);
    Products::multiply(saved.hidden, saved.normalized, layer.input_weight.matrix, {layer.bias});
    for (int64_t r = 0; r < rows_; ++r) {
      float *values = saved.hidden[r], *counts = saved.counts[r];
      if (is_start(r)) {
        std::fill_n(counts, recurrent, 1.0f);
      } else {
        for (int64_t j = 0; j < recurrent; j += kWidth) {
          const Floats count = load(layer.decays + j) * load(saved.counts[r - 1] + j) + 1.0f;
          const Floats mean = load(saved.hidden[r - 1] + j);
          store(counts + j, count);
          store(values + j, mean + (load(values + j) - mean) / count);
        }
      }
      const float* keep = expand_dropout(r, layer.noise_offset, hidden);
      float *sigmoids = saved.sigmoids[r], *gated = saved.gated[r];
      for (int64_t j = 0; j < hidden; j += kWidth) {
        const Floats gate = load(values + hidden + j), sigmoid = compute_sigmoid(gate);
        store(sigmoids + j, sigmoid);
        store(gated + j, load(values + j) * gate * sigmoid * load(keep + j));
      }
    }
    Products::multiply(x_, saved.gated, layer.output_weight.matrix, x_);
    return saved;
  }

  void run_backward(const Layer& layer, const Activations& saved) {
    const int64_t hidden = layer.shape.hidden, recurrent = layer.shape.recurrent;
    const LayerParameters out(gradient_ + layer.parameter_offset, d_, layer.shape);
    Products::multiply_transpose({out.output_weight, hidden, d_, d_}, saved.gated, x_gradient_);
    Products::multiply(saved.gated, x_gradient_, layer.output_weight.transpose);

    // A moving average is sum / count. These buffers propagate the gradients of sum and count from
    // each row to the previous row.
    float *sum_carry = arena_.allocate(recurrent), *count_carry = arena_.allocate(recurrent);
    std::fill_n(sum_carry, recurrent, 0.0f);
    std::fill_n(count_carry, recurrent, 0.0f);
    std::fill_n(out.bias, 2 * hidden + recurrent, 0.0f);
    // Each row of `hidden` is overwritten with its gradient, after its last use.
    for (int64_t r = rows_; r-- > 0;) {
      const float *keep = expand_dropout(r, layer.noise_offset, hidden), *upstream = saved.gated[r],
                  *sigmoids = saved.sigmoids[r];
      float *values = saved.hidden[r], *gates = values + hidden;
      auto backpropagate_gate = [&](int64_t j) {
        const Floats gate = load(gates + j), sigmoid = load(sigmoids + j);
        const Floats scaled = load(upstream + j) * load(keep + j) * sigmoid;
        store(gates + j, scaled * load(values + j) * (1.0f + gate - gate * sigmoid));
        return scaled * gate;
      };
      const int64_t previous = is_start(r) ? r : r - 1;
      const float *counts = saved.counts[r], *previous_counts = saved.counts[previous],
                  *previous_means = saved.hidden[previous];
      for (int64_t j = 0; j < recurrent; j += kWidth) {
        const Floats scaled = backpropagate_gate(j) / load(counts + j);
        const Floats sum = load(sum_carry + j) + scaled;
        const Floats count = load(count_carry + j) - scaled * load(values + j);
        const Floats decay = previous == r ? Floats{} : load(layer.decays + j);
        const Floats decay_gradient =
            load(previous_counts + j) * (sum * load(previous_means + j) + count);
        store(out.decay_logits + j,
              load(out.decay_logits + j) + decay_gradient * decay * (1.0f - decay));
        store(sum_carry + j, decay * sum);
        store(count_carry + j, decay * count);
        store(values + j, sum);
      }
      for (int64_t j = recurrent; j < hidden; j += kWidth) store(values + j, backpropagate_gate(j));
      add_row(out.bias, values, 2 * hidden);
    }
    Products::multiply_transpose({out.input_weight, d_, 2 * hidden, 2 * hidden}, saved.normalized,
                                 saved.hidden);
    Products::multiply(x_, saved.hidden, layer.input_weight.transpose);
    for (int64_t r = 0; r < rows_; ++r) {
      backpropagate_normalization(x_[r], saved.normalized[r], saved.factors[r], length_, d_);
      add_row(x_gradient_[r], x_[r], d_);
    }
  }

  // Overwrites x_ with the queries, and sets x_gradient_.
  double compute_softmax_loss() {
    const int64_t columns = op_.candidate_count;
    const float length = 1 / op_.temperature;
    float* factors = arena_.allocate(rows_);
    for (int64_t r = 0; r < rows_; ++r) factors[r] = normalize_row(x_[r], x_[r], length, d_);
    const Matrix logits = arena_.allocate_matrix(rows_, columns);
    Products::multiply(logits, x_, shared_.packed_candidates.transpose,
                       {const_cast<float*>(op_.offsets) + op_.rows});
    const CandidateMask* const masks_end = op_.masks + op_.mask_count;
    for (auto mask = std::partition_point(op_.masks, masks_end,
                                          [&](CandidateMask x) { return x.begin < first_; });
         mask < masks_end && mask->begin < first_ + rows_; ++mask) {
      for (int64_t r = mask->begin; r < mask->end; ++r) logits[r - first_][mask->column] = -1e4f;
    }

    double loss = 0;
    for (int64_t r = 0; r < rows_; ++r) {
      const int64_t target = op_.rows + first_ + r;
      prefetch_row(get_item(target + 4), d_);
      const float factor = normalize_row(unit_row_, get_item(target), 1, d_);
      const float logit = compute_dot(x_[r], unit_row_, d_) + op_.offsets[first_ + r];
      // The target is masked among the candidates, and its term is added to the denominator
      // separately.
      const Exponentials negatives = exponentiate_logits(logits[r], columns);
      const float max_logit = std::max(logit, negatives.max_logit),
                  weight = op_.weights[first_ + r];
      const float scale = std::exp(negatives.max_logit - max_logit);
      const float total = std::exp(logit - max_logit) + scale * negatives.sum;
      loss += weight * (std::log(total) + max_logit - logit);
      scale_row(logits[r], weight * scale / total, logits[r], columns);
      const float logit_gradient = -weight * scale * negatives.sum / total;
      scale_row(x_gradient_[r], logit_gradient, unit_row_, d_);
      float* out = op_.item_gradients + target * d_;
      scale_row(out, logit_gradient, x_[r], d_);
      backpropagate_normalization(out, unit_row_, factor, 1, d_);
    }
    Products::multiply(x_gradient_, logits, shared_.packed_candidates.matrix, x_gradient_);
    Products::multiply_transpose({gradient_ + shared_.parameter_count, columns, d_, d_}, logits,
                                 x_);
    for (int64_t r = 0; r < rows_; ++r)
      backpropagate_normalization(x_gradient_[r], x_[r], factors[r], length, d_);
    return loss;
  }

  const RecurrentStep& op_;
  const SharedOperands& shared_;
  const int64_t first_, rows_, d_;
  const float length_;  // sqrt(d), the L2 norm of a row with a root mean square of 1
  float* const gradient_;
  Arena& arena_;
  const Matrix x_, x_gradient_;
  float *const dropout_factors_, *const unit_row_;
};

template <class Precision>
SharedOperands prepare_operands(const RecurrentStep& op, Device& device, Arena& arena) {
  const int64_t d = op.d;
  SharedOperands shared{.layers = std::vector<Layer>(op.layer_count),
                        .candidates = arena.allocate_matrix(op.candidate_count, d),
                        .candidate_factors = arena.allocate(op.candidate_count),
                        .parameter_count = op.context_count * d,
                        .noise_width = d};
  for (int64_t j = 0; j < op.candidate_count; ++j) {
    const float* item = op.item_table + op.items[2 * op.rows + j] * d;
    shared.candidate_factors[j] = normalize_row(shared.candidates[j], item, 1, d);
  }
  std::vector<std::pair<Matrix, PackedPair*>> pending{
      {shared.candidates, &shared.packed_candidates}};
  for (int64_t index = 0; index < op.layer_count; ++index) {
    const LayerShape shape = op.layers[index];
    const LayerParameters own(op.parameters + shared.parameter_count, d, shape);
    Layer& layer = shared.layers[index] = {shape, shared.parameter_count, shared.noise_width,
                                           own.bias, arena.allocate(shape.recurrent)};
    for (int64_t j = 0; j < shape.recurrent; j += kWidth)
      store(layer.decays + j, compute_sigmoid(load(own.decay_logits + j)));
    pending.emplace_back(Matrix{own.input_weight, d, 2 * shape.hidden, 2 * shape.hidden},
                         &layer.input_weight);
    pending.emplace_back(Matrix{own.output_weight, shape.hidden, d, d}, &layer.output_weight);
    shared.parameter_count += shape.count_parameters(d);
    shared.noise_width += shape.hidden;
  }
  for (auto& [source, packed] : pending) {
    packed->matrix.words = arena.allocate(count_packed_floats(source.rows, source.columns));
    packed->transpose.words = arena.allocate(count_packed_floats(source.columns, source.rows));
  }
  device.for_each_chunk(pending.size(), 1, [&](int64_t index, int64_t) {
    const auto [source, packed] = pending[index];
    *packed = {MatrixProducts<Precision>::pack(packed->matrix.words, source),
               MatrixProducts<Precision>::pack_transpose(packed->transpose.words, source)};
  });
  return shared;
}

template <class Precision>
void run_windows(const RecurrentStep& op, Device& device) {
  thread_local Arena batch_arena;
  batch_arena.reset();
  const SharedOperands shared = prepare_operands<Precision>(op, device, batch_arena);
  const int64_t d = op.d, window_count = op.rows / op.window;
  const Matrix gradients =
      batch_arena.allocate_matrix(window_count, shared.parameter_count + op.candidate_count * d);
  std::vector<double> losses(window_count);
  device.for_each_chunk(window_count, 1, [&](int64_t index, int64_t) {
    thread_local Arena arena;
    arena.reset();
    losses[index] = WindowPass<Precision>(op, shared, index * op.window, gradients[index], arena)
                        .compute_loss_and_gradients();
  });
  *op.loss = std::accumulate(losses.begin(), losses.end(), 0.0);

  auto sum_windows = [&](float* out, int64_t first, int64_t count) {
    compute_weighted_sum(out, count, window_count, [&](int64_t index, int64_t, int64_t) {
      return Term<float>{1, gradients[index] + first};
    });
  };
  device.for_each_chunk(shared.parameter_count, 1 << 14, [&](int64_t first, int64_t end) {
    sum_windows(op.parameter_gradient + first, first, end - first);
  });
  device.for_each_chunk(op.candidate_count, 256, [&](int64_t j, int64_t end) {
    for (; j < end; ++j) {
      float* out = op.item_gradients + (2 * op.rows + j) * d;
      sum_windows(out, shared.parameter_count + j * d, d);
      backpropagate_normalization(out, shared.candidates[j], shared.candidate_factors[j], 1, d);
    }
  });
}

}  // namespace

void run_op(const RecurrentStep& op, Device& device) {
  dispatch_precision(op.allow_bfloat16,
                     [&](auto precision) { run_windows<decltype(precision)>(op, device); });
}

}  // namespace dclmdb
