// Bindings of the CPU-only kernels. On other devices, Python uses torch ops instead.
#include "bindings/tensors.h"
#include "cpu/recurrent_step.h"
#include "cpu/slots.h"
#include "cpu/topk_screened.h"

namespace dclmdb {
namespace {

void run_topk_screened(Tensor users, Tensor items, Tensor biases, Tensor indptr, Tensor seen,
                       Tensor best_scores, Tensor best_items) {
  TorchDevice device(users);
  run_op(
      TopkScreened{.select = make_selection(nullptr, biases, indptr, seen, best_scores, best_items),
                   .users = get_data<float>(users),
                   .items = get_data<float>(items),
                   .d = users.size(1),
                   .biases = biases.size(0)},
      device);
}

Slots make_slots(const Tensor& users, const Tensor& items, int64_t parts) {
  return {get_data<float>(users), get_data<int64_t>(items), items.size(0), items.size(1), parts,
          users.size(1)};
}

Tensor run_slot_scores(Tensor table, Tensor items, Tensor users, int64_t parts) {
  TorchDevice device(table);
  Tensor scores = device.allocate_tensor({items.size(0), items.size(1), parts}, ScalarType::Float);
  run_op(
      SlotScores{make_slots(users, items, parts), get_data<float>(table), get_data<float>(scores)},
      device);
  return scores;
}

void run_slot_update(Tensor values, Tensor buffer, bool update, Tensor items, Tensor users,
                     Tensor score_gradients, OptionalTensor positive_gradient, double lr,
                     double l2) {
  TorchDevice device(values);
  run_op(SlotUpdate{make_slots(users, items, score_gradients.size(2)),
                    make_table(values, buffer, update),
                    get_data<float>(score_gradients),
                    get_data<float>(positive_gradient),
                    {static_cast<float>(lr), static_cast<float>(l2)}},
         device);
}

void run_recurrent_step(Tensor item_table, Tensor parameters, Tensor layers, Tensor items,
                        Tensor offsets, Tensor contexts, Tensor is_start, Tensor weights,
                        Tensor masks, OptionalTensor noise, int64_t context_count, int64_t window,
                        int64_t dropout_threshold, double temperature, bool allow_bfloat16,
                        Tensor loss, Tensor parameter_gradient, Tensor item_gradients) {
  TorchDevice device(item_table);
  run_op(RecurrentStep{.item_table = get_data<float>(item_table),
                       .parameters = get_data<float>(parameters),
                       .layers = reinterpret_cast<const LayerShape*>(get_data<int64_t>(layers)),
                       .items = get_data<int64_t>(items),
                       .offsets = get_data<float>(offsets),
                       .contexts = get_data<int64_t>(contexts),
                       .is_start = get_data<bool>(is_start),
                       .weights = get_data<float>(weights),
                       .masks = reinterpret_cast<const CandidateMask*>(get_data<int64_t>(masks)),
                       .noise = get_data<uint8_t>(noise),
                       .d = item_table.size(1),
                       .context_count = context_count,
                       .layer_count = layers.size(0),
                       .rows = weights.numel(),
                       .window = window,
                       .candidate_count = items.numel() - 2 * weights.numel(),
                       .mask_count = masks.size(0),
                       .dropout_threshold = static_cast<int>(dropout_threshold),
                       .temperature = static_cast<float>(temperature),
                       .allow_bfloat16 = allow_bfloat16,
                       .loss = get_data<float>(loss),
                       .parameter_gradient = get_data<float>(parameter_gradient),
                       .item_gradients = get_data<float>(item_gradients)},
         device);
}

DCLMDB_REGISTER_KERNELS(m) {
  m.impl("recurrent_step", TORCH_BOX(&run_recurrent_step));
  m.impl("topk_screened", TORCH_BOX(&run_topk_screened));
  m.impl("slot_scores", TORCH_BOX(&run_slot_scores));
  m.impl("slot_update", TORCH_BOX(&run_slot_update));
}

}  // namespace
}  // namespace dclmdb
