// Bindings of the kernels that exist for both devices. This file is compiled once for each.
#include <array>
#include <functional>
#include <tuple>

#include "bindings/tensors.h"
#include "common/fused_loss.h"
#include "common/linear_scan.h"
#include "common/pairwise_steps.h"
#include "common/pnsm_sample.h"
#include "common/shuffle.h"
#include "common/softmax.h"
#include "common/softmax_rows.h"
#include "common/topk.h"

namespace dclmdb {
namespace {

Rows get_rows(const Tensor& tensor) {
  return {tensor.data_ptr(), tensor.stride(0), tensor.dim() == 3 ? tensor.stride(1) : 0};
}

Rows get_rows(const OptionalTensor& tensor) { return tensor ? get_rows(*tensor) : Rows{}; }

LossInput make_loss_input(const Tensor& w, const Tensor& z_pos, const Tensor& z_neg,
                          const OptionalTensor& u, const OptionalTensor& i_pos) {
  return {.rows = {get_rows(w), get_rows(z_pos), get_rows(z_neg), get_rows(u), get_rows(i_pos)},
          .dtype = get_dtype(w),
          .examples = w.size(0),
          .negatives = z_neg.dim() == 3 ? z_neg.size(1) : 1,
          .d = w.size(1)};
}

enum Reduction { kNone, kMean, kSum };

double get_reduction_scale(int64_t reduction, const Tensor& w) {
  return reduction == kMean ? 1.0 / std::max<int64_t>(w.size(0), 1) : 1.0;
}

// Allocates a gradient for each row argument that is present, and appends it to `out`.
LossRows allocate_gradients(std::vector<Tensor>& out, const TorchDevice& device,
                            const std::array<OptionalTensor, 5>& rows) {
  auto allocate_gradient = [&](int index) {
    return rows[index] ? get_rows(out.emplace_back(device.allocate_like(*rows[index]))) : Rows{};
  };
  return {allocate_gradient(0), allocate_gradient(1), allocate_gradient(2), allocate_gradient(3),
          allocate_gradient(4)};
}

// Returns the loss, the score gradients and, if `with_gradients`, the row gradients.
std::vector<Tensor> run_fused_loss(Tensor w, Tensor z_pos, Tensor z_neg, OptionalTensor u,
                                   OptionalTensor i_pos, OptionalTensor weight, double alpha,
                                   double beta, double margin, double triplet_sign,
                                   int64_t reduction, bool with_gradients) {
  TorchDevice device(w);
  const LossInput input = make_loss_input(w, z_pos, z_neg, u, i_pos);
  const ScalarType accumulation_dtype =
      input.dtype == Dtype::kFloat64 ? ScalarType::Double : ScalarType::Float;
  Tensor losses = device.allocate_tensor({input.examples}, accumulation_dtype);
  Tensor score_gradients = device.allocate_tensor(
      {input.examples, kScoreNegatives + input.negatives}, accumulation_dtype);
  Tensor result = reduction == kNone ? losses : device.allocate_tensor({}, accumulation_dtype);
  std::vector<Tensor> out{result, score_gradients};
  run_op(FusedLoss{input,
                   {alpha, beta, margin, triplet_sign},
                   weight ? weight->data_ptr() : nullptr,
                   losses.data_ptr(),
                   score_gradients.data_ptr(),
                   reduction == kNone ? nullptr : result.data_ptr(),
                   get_reduction_scale(reduction, w),
                   with_gradients ? allocate_gradients(out, device, {w, z_pos, z_neg, u, i_pos})
                                  : LossRows{}},
         device);
  return out;
}

std::vector<Tensor> run_fused_loss_backward(Tensor w, Tensor z_pos, Tensor z_neg, OptionalTensor u,
                                            OptionalTensor i_pos, Tensor score_gradients,
                                            Tensor loss_gradient, int64_t reduction) {
  TorchDevice device(w);
  std::vector<Tensor> gradients;
  run_op(
      FusedLossBackward{make_loss_input(w, z_pos, z_neg, u, i_pos), score_gradients.data_ptr(),
                        loss_gradient.data_ptr(), loss_gradient.dim() ? loss_gradient.stride(0) : 0,
                        get_reduction_scale(reduction, w),
                        allocate_gradients(gradients, device, {w, z_pos, z_neg, u, i_pos})},
      device);
  return gradients;
}

Tensor propagate_layer(Tensor h, Tensor x, Tensor indptr, Tensor indices, Tensor values,
                       double scale) {
  TorchDevice device(x);
  Tensor out = device.allocate_like(x);
  run_op(make_layer(h, x, indptr, indices, values, scale, out), device);
  return out;
}

// Returns the scan and the gradient of `decay`, which is empty without `states`.
std::tuple<Tensor, Tensor> run_linear_scan(Tensor decay, Tensor x, Tensor is_start,
                                           bool is_transposed, OptionalTensor states) {
  TorchDevice device(x);
  Tensor out = device.allocate_like(x);
  Tensor decay_gradient =
      states ? device.allocate_like(x) : device.allocate_tensor({0}, x.scalar_type());
  auto run_as = [&]<class T>(T) {
    run_op(LinearScan<T>{.decay = get_data<T>(decay),
                         .decay_stride = decay.size(0) == 1 ? 0 : x.size(1),
                         .x = get_data<T>(x),
                         .is_start = get_data<bool>(is_start),
                         .rows = x.size(0),
                         .d = x.size(1),
                         .is_transposed = is_transposed,
                         .out = get_data<T>(out),
                         .states = get_data<T>(states),
                         .decay_gradient = states ? get_data<T>(decay_gradient) : nullptr},
           device);
  };
  get_dtype(x) == Dtype::kFloat64 ? run_as(double{}) : run_as(float{});
  return {out, decay_gradient};
}

std::tuple<Tensor, Tensor> run_pnsm_sample(Tensor users, Tensor positives, Tensor indptr,
                                           Tensor seen_ranks, Tensor item_at_rank,
                                           Tensor pool_bounds, Tensor stream, int64_t draws,
                                           int64_t min_pool, int64_t seed, int64_t first_example) {
  TorchDevice device(users);
  Tensor negatives = device.allocate_tensor({users.numel(), draws}, ScalarType::Long);
  Tensor pools = device.allocate_tensor({users.numel(), draws}, ScalarType::Char);
  run_op(PnsmSample{.users = get_data<int64_t>(users),
                    .positives = get_data<int64_t>(positives),
                    .indptr = get_data<int64_t>(indptr),
                    .seen_ranks = get_data<int32_t>(seen_ranks),
                    .item_at_rank = get_data<int32_t>(item_at_rank),
                    .pool_bounds = get_data<int32_t>(pool_bounds),
                    .stream = get_data<int64_t>(stream),
                    .examples = users.numel(),
                    .n_users = indptr.numel() - 1,
                    .n_items = item_at_rank.numel(),
                    .n_seen = seen_ranks.numel(),
                    .draws = draws,
                    .min_pool = min_pool,
                    .first_example = first_example,
                    .seed = static_cast<uint64_t>(seed),
                    .negatives = get_data<int64_t>(negatives),
                    .pools = get_data<int8_t>(pools)},
         device);
  return {negatives, pools};
}

void run_topk_select(Tensor scores, Tensor bias, Tensor indptr, Tensor seen, Tensor best_scores,
                     Tensor best_items) {
  TorchDevice device(scores);
  run_op(make_selection(get_data<float>(scores), bias, indptr, seen, best_scores, best_items),
         device);
}

void run_softmax_rows(Tensor logits, Tensor offsets, Tensor weights, Tensor log_sums) {
  TorchDevice device(logits);
  run_op(SoftmaxRows{get_data<float>(logits), get_data<float>(offsets), get_data<float>(weights),
                     get_data<float>(log_sums), logits.size(0), logits.size(1)},
         device);
}

void run_shuffle(Tensor out, int64_t n, int64_t first, int64_t key) {
  TorchDevice device(out);
  run_op(Shuffle{n, first, out.numel(), count_index_bits(n), static_cast<uint64_t>(key),
                 get_data<int64_t>(out)},
         device);
}

void run_row_update(Tensor values, Tensor buffer, bool update, Tensor rows, Tensor gradients,
                    double lr, double l2) {
  TorchDevice device(values);
  run_op(RowUpdate{.table = make_table(values, buffer, update),
                   .rows = get_data<int64_t>(rows),
                   .gradients = get_data<float>(gradients),
                   .occurrences = rows.numel(),
                   .d = values.size(1),
                   .rates = {static_cast<float>(lr), static_cast<float>(l2)}},
         device);
}

Tensor run_pairwise_steps(Tensor w, Tensor w_buffer, Tensor z, Tensor z_buffer, OptionalTensor u,
                          OptionalTensor u_buffer, OptionalTensor i, OptionalTensor i_buffer,
                          bool update_users, bool update_items, Tensor users, Tensor positives,
                          Tensor negatives, OptionalTensor weights, int64_t batch_size,
                          double alpha, double beta, double margin, double triplet_sign,
                          double first_lr, double lr_change, double l2) {
  TorchDevice device(w);
  Tensor metrics = device.allocate_tensor({users.numel(), kMetricCount}, ScalarType::Float);
  run_op(PairwiseSteps{.w = make_table(w, w_buffer, update_users),
                       .z = make_table(z, z_buffer, update_items),
                       .u = make_table(u, u_buffer, update_users),
                       .i = make_table(i, i_buffer, update_items),
                       .users = get_data<int64_t>(users),
                       .positives = get_data<int64_t>(positives),
                       .negative_items = get_data<int64_t>(negatives),
                       .weights = get_data<float>(weights),
                       .examples = users.numel(),
                       .negatives = negatives.size(1),
                       .d = w.size(1),
                       .batch_size = batch_size,
                       .settings = {alpha, beta, margin, triplet_sign},
                       .first_lr = first_lr,
                       .lr_change = lr_change,
                       .l2 = l2,
                       .metrics = get_data<float>(metrics)},
         device);
  return metrics;
}

using SoftmaxOutputs = std::tuple<Tensor, Tensor, Tensor>;  // log_sums, w_gradient, z_gradient

// Allocates the outputs, builds the LogPartition op that writes them, and runs the op that make_op
// derives from it.
template <class MakeOp>
SoftmaxOutputs compute_partition(const Tensor& w, const Tensor& z, const OptionalTensor& offsets,
                                 const Tensor& weights, bool allow_bfloat16, bool with_gradients,
                                 const MakeOp& make_op) {
  TorchDevice device(w);
  auto allocate_gradient = [&](const Tensor& x) {
    return with_gradients ? device.allocate_like(x)
                          : device.allocate_tensor({0}, ScalarType::Float);
  };
  Tensor log_sums = device.allocate_like(weights), w_gradient = allocate_gradient(w),
         z_gradient = allocate_gradient(z);
  run_op(
      make_op(LogPartition{.w = get_data<float>(w),
                           .z = get_data<float>(z),
                           .offsets = get_data<float>(offsets),
                           .weights = get_data<float>(weights),
                           .rows = w.size(0),
                           .columns = z.size(0),
                           .d = w.size(1),
                           .allow_bfloat16 = allow_bfloat16,
                           .log_sums = get_data<float>(log_sums),
                           .w_gradient = with_gradients ? get_data<float>(w_gradient) : nullptr,
                           .z_gradient = with_gradients ? get_data<float>(z_gradient) : nullptr}),
      device);
  return {log_sums, w_gradient, z_gradient};
}

SoftmaxOutputs run_log_partition(Tensor w, Tensor z, Tensor offsets, Tensor weights,
                                 bool allow_bfloat16, bool with_gradients) {
  return compute_partition(w, z, offsets, weights, allow_bfloat16, with_gradients, std::identity{});
}

SoftmaxOutputs run_softmax_terms(Tensor w, Tensor z, OptionalTensor offsets, Tensor weights,
                                 bool allow_bfloat16, bool with_gradients, Tensor targets,
                                 double temperature) {
  return compute_partition(
      w, z, offsets, weights, allow_bfloat16, with_gradients, [&](LogPartition op) {
        return SoftmaxTerms{op, get_data<int64_t>(targets), static_cast<float>(1 / temperature)};
      });
}

Tensor run_softmax_step(Tensor w, Tensor w_buffer, bool update_users, Tensor z, Tensor z_buffer,
                        bool update_items, Tensor indptr, Tensor positives, OptionalTensor weights,
                        Tensor offsets, Tensor users, int64_t n_positives, Tensor candidates,
                        Tensor candidate_offsets, double temperature, bool allow_bfloat16,
                        double lr, double l2) {
  TorchDevice device(w);
  Tensor metrics = device.allocate_tensor({2}, ScalarType::Float);
  run_op(SoftmaxStep{.user_table = make_table(w, w_buffer, update_users),
                     .item_table = make_table(z, z_buffer, update_items),
                     .indptr = get_data<int64_t>(indptr),
                     .positives = get_data<int32_t>(positives),
                     .weights = get_data<float>(weights),
                     .offsets = get_data<float>(offsets),
                     .users = get_data<int64_t>(users),
                     .candidates = get_data<int64_t>(candidates),
                     .candidate_offsets = get_data<float>(candidate_offsets),
                     .n_users = users.numel(),
                     .n_positives = n_positives,
                     .n_candidates = candidates.numel(),
                     .d = w.size(1),
                     .temperature = static_cast<float>(temperature),
                     .allow_bfloat16 = allow_bfloat16,
                     .rates = {static_cast<float>(lr), static_cast<float>(l2)},
                     .metrics = get_data<float>(metrics)},
         device);
  return metrics;
}

DCLMDB_REGISTER_KERNELS(m) {
  m.impl("fused_loss", TORCH_BOX(&run_fused_loss));
  m.impl("fused_loss_backward", TORCH_BOX(&run_fused_loss_backward));
  m.impl("propagate_layer", TORCH_BOX(&propagate_layer));
  m.impl("linear_scan", TORCH_BOX(&run_linear_scan));
  m.impl("pnsm_sample", TORCH_BOX(&run_pnsm_sample));
  m.impl("topk_select", TORCH_BOX(&run_topk_select));
  m.impl("softmax_rows", TORCH_BOX(&run_softmax_rows));
  m.impl("log_partition", TORCH_BOX(&run_log_partition));
  m.impl("softmax_terms", TORCH_BOX(&run_softmax_terms));
  m.impl("softmax_step", TORCH_BOX(&run_softmax_step));
  m.impl("shuffle", TORCH_BOX(&run_shuffle));
  m.impl("row_update", TORCH_BOX(&run_row_update));
  m.impl("pairwise_steps", TORCH_BOX(&run_pairwise_steps));
}

}  // namespace
}  // namespace dclmdb
