// Bindings of the CUDA-only kernels.
#include "bindings/tensors.h"
#include "cuda/propagate.cuh"
#include "cuda/topk.cuh"

namespace dclmdb {
namespace {

void run_topk_rescored(Tensor scores, Tensor bias, Tensor indptr, Tensor seen, Tensor best_scores,
                       Tensor best_items, Tensor users, Tensor items, Tensor scales,
                       double error_bound) {
  TorchDevice device(scores);
  run_op(TopkRescored{make_selection(get_data<float>(scores), bias, indptr, seen, best_scores,
                                     best_items),
                      get_data<float>(users), get_data<float>(items), get_data<float>(scales),
                      static_cast<float>(error_bound), users.size(1)},
         device);
}

void propagate_layer_bfloat16(Tensor h, Tensor x, Tensor indptr, Tensor indices, Tensor values,
                              double scale, Tensor out) {
  TorchDevice device(x);
  run_op(
      PropagateLayerBFloat16{make_layer(h, x, indptr, indices, values, scale, out), get_dtype(out)},
      device);
}

DCLMDB_REGISTER_KERNELS(m) {
  m.impl("topk_rescored", TORCH_BOX(&run_topk_rescored));
  m.impl("propagate_layer_bfloat16", TORCH_BOX(&propagate_layer_bfloat16));
}

}  // namespace
}  // namespace dclmdb
