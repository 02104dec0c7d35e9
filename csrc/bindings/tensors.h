// Converts tensors to the raw pointers that the kernels take.
//
// The schemas are in dclmdb_ext/ops/native.py. The kernels do not validate shapes or indices: the
// public ops do that in Python, identically for every backend.
#pragma once

#include <torch/csrc/stable/library.h>

#include <optional>
#include <stdexcept>
#include <string>

#include "bindings/torch_device.h"
#include "common/propagate.h"
#include "common/row_update.h"
#include "common/topk.h"

#ifdef USE_CUDA
#define DCLMDB_REGISTER_KERNELS(m) STABLE_TORCH_LIBRARY_IMPL(dclmdb_native, CUDA, m)
#else
#define DCLMDB_REGISTER_KERNELS(m) STABLE_TORCH_LIBRARY_IMPL(dclmdb_native, CPU, m)
#endif

namespace dclmdb {

using OptionalTensor = std::optional<Tensor>;

template <class T>
T* get_data(const Tensor& tensor) {
  constexpr ScalarType kExpected = torch::headeronly::CppTypeToScalarType<T>::value;
  if (!tensor.is_contiguous() || tensor.scalar_type() != kExpected) {
    throw std::invalid_argument(
        std::string("a dclmdb kernel expected a contiguous tensor of dtype ") +
        torch::headeronly::toString(kExpected) + ", got " +
        (tensor.is_contiguous() ? "" : "non-contiguous ") +
        torch::headeronly::toString(tensor.scalar_type()));
  }
  return static_cast<T*>(tensor.data_ptr());
}

template <class T>
T* get_data(const OptionalTensor& tensor) {
  return tensor ? get_data<T>(*tensor) : nullptr;
}

inline Dtype get_dtype(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Float:
      return Dtype::kFloat32;
    case ScalarType::Double:
      return Dtype::kFloat64;
    case ScalarType::Half:
      return Dtype::kFloat16;
    case ScalarType::BFloat16:
      return Dtype::kBFloat16;
    default:
      throw std::invalid_argument(std::string("rows must be floating point, got ") +
                                  torch::headeronly::toString(tensor.scalar_type()));
  }
}

inline PropagateLayer make_layer(const Tensor& h, const Tensor& x, const Tensor& indptr,
                                 const Tensor& indices, const Tensor& values, double scale,
                                 const Tensor& out) {
  return {.indptr = get_data<int64_t>(indptr),
          .indices = get_data<int32_t>(indices),
          .values = values.data_ptr(),
          .h = h.data_ptr(),
          .x = x.data_ptr(),
          .out = out.data_ptr(),
          .dtype = get_dtype(x),
          .nodes = x.size(0),
          .edges = indices.numel(),
          .d = x.size(1),
          .scale = scale};
}

// `buffer` is the optimiser state if `update` is set, and otherwise receives the gradient.
inline Table make_table(const OptionalTensor& values, const OptionalTensor& buffer, bool update) {
  if (!values) return {};
  return {.values = get_data<float>(values),
          .state = update ? reinterpret_cast<RowState*>(get_data<float>(buffer)) : nullptr,
          .gradient = update ? nullptr : get_data<float>(buffer),
          .rows = values->size(0)};
}

// `bias`, `best_scores` and `best_items` may have a leading dimension for several biases.
inline TopkSelect make_selection(float* scores, const Tensor& bias, const Tensor& indptr,
                                 const Tensor& seen, const Tensor& best_scores,
                                 const Tensor& best_items) {
  return {.scores = scores,
          .bias = get_data<float>(bias),
          .indptr = get_data<int64_t>(indptr),
          .seen = get_data<int32_t>(seen),
          .rows = best_items.size(best_items.dim() - 2),
          .items = bias.size(bias.dim() - 1),
          .n_seen = seen.numel(),
          .k = best_items.size(best_items.dim() - 1),
          .best_scores = get_data<float>(best_scores),
          .best_items = get_data<int64_t>(best_items)};
}

}  // namespace dclmdb
