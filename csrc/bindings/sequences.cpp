// Binds the inference of `recurrent`. Validates shapes, but not indices.
#include <algorithm>
#include <span>

#include "bindings/arrays.h"
#include "requests/recurrent.h"

namespace dclmdb {
namespace {

using Array = const py::array&;

void advance_recurrent_states(Array item_vectors, Array parameters, Array layer_sizes,
                              float temperature, Array indptr, Array items, Array gaps, Array types,
                              Array states, Array vectors, int64_t threads) {
  AdvanceRecurrentStates op{
      .item_vectors = get_data<float>(item_vectors, 2),
      .parameters = get_data<float>(parameters, 1),
      .layers = reinterpret_cast<const LayerShape*>(get_data<int64_t>(layer_sizes, 2)),
      .indptr = get_data<int64_t>(indptr, 1),
      .items = get_data<int32_t>(items, 1),
      .gaps = get_data<int16_t>(gaps, 1),
      .types = get_data<int16_t>(types, 1),
      .d = item_vectors.shape(1),
      .layer_count = layer_sizes.shape(0),
      .sequence_count = indptr.size() - 1,
      .temperature = temperature,
      .states = get_data<float>(states, 3),
      .vectors = get_data<float>(vectors, 2)};
  check_shapes(layer_sizes.shape(1) == 2 && op.sequence_count >= 0 && op.d > 0);
  int64_t context_size = parameters.size();
  for (int64_t index = 0; index < op.layer_count; ++index) {
    context_size -= op.layers[index].count_parameters(op.d);
    op.channel_count += op.layers[index].recurrent;
  }
  op.context_count = context_size / op.d;
  check_shapes(context_size > 0 && items.size() == op.indptr[op.sequence_count] &&
               gaps.size() == items.size() && types.size() == items.size() && states.writeable() &&
               states.size() == op.sequence_count * 2 * op.channel_count && vectors.writeable() &&
               vectors.size() == op.sequence_count * op.d);
  run_without_gil(op, threads);
}

// A CSR view of a tuple whose first two fields are `indptr` and `items`.
struct Rows {
  const int64_t* indptr;
  const int32_t* items;

  Rows(const py::tuple& matrix, int64_t row_count)
      : indptr(get_data<int64_t>(matrix[0], 1)), items(get_data<int32_t>(matrix[1], 1)) {
    check_shapes(py::array(matrix[0]).size() == row_count + 1);
  }

  std::span<const int32_t> operator[](int64_t row) const {
    return {items + indptr[row], items + indptr[row + 1]};
  }
};

// Returns the rows of `positives` that are missing an item of the same row of `stored` or `events`.
py::array find_rows_with_removals(const py::tuple& positives, const py::tuple& stored,
                                  const py::tuple& events) {
  const int64_t row_count = py::array(positives[0]).size() - 1;
  const Rows current(positives, row_count), earlier(stored, row_count), added(events, row_count);
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < row_count; ++row) {
    auto is_present = [&](int32_t item) { return std::ranges::binary_search(current[row], item); };
    if (!std::ranges::includes(current[row], earlier[row]) ||
        !std::ranges::all_of(added[row], is_present)) {
      rows.push_back(row);
    }
  }
  return py::array_t<int64_t>(rows.size(), rows.data());
}

}  // namespace

void bind_sequences(py::module_& module) {
  module.def("advance_recurrent_states", &advance_recurrent_states);
  module.def("find_rows_with_removals", &find_rows_with_removals);
}

}  // namespace dclmdb
