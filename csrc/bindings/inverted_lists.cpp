// Binds the inverted file index. Validates shapes, but not the indices of the layout.
#include "requests/inverted_lists.h"

#include "bindings/arrays.h"

namespace dclmdb {
namespace {

using Array = const py::array&;

template <class T>
const T* get_item_values(const InvertedLists& lists, const py::handle& handle) {
  const auto array = py::reinterpret_borrow<py::array>(handle);
  const T* values = get_data<T>(array, 1);
  check_shapes(array.size() == lists.item_count);
  return values;
}

// `matrix` is an InteractionMatrix, whose first two fields are `indptr` and `items`.
CsrIndices to_csr(const py::tuple& matrix, int64_t row_count) {
  check_shapes(py::array(matrix[0]).size() == row_count + 1);
  return {get_data<int64_t>(matrix[0], 1), get_data<int32_t>(matrix[1], 1)};
}

std::unique_ptr<InvertedLists> create_lists(Array vectors, const py::object& row_scales,
                                            const py::object& item_rows, Array slot_items,
                                            Array block_clusters, int64_t cluster_count) {
  const ItemVectors items{get_data<float>(vectors, 2), get_optional_data<float>(row_scales, 1),
                          get_optional_data<int32_t>(item_rows, 1),
                          item_rows.is_none() ? vectors.shape(0) : py::array(item_rows).size(),
                          vectors.shape(1)};
  const int32_t *slots = get_data<int32_t>(slot_items, 2),
                *clusters = get_data<int32_t>(block_clusters, 1);
  const int64_t block_count = block_clusters.size();
  check_shapes(block_count > 0 && slot_items.shape(0) == block_count &&
               slot_items.shape(1) == kBlockSize &&
               (row_scales.is_none() || py::array(row_scales).size() == vectors.shape(0)));
  py::gil_scoped_release released;
  return std::make_unique<InvertedLists>(items, slots, clusters, block_count, cluster_count);
}

BiasColumn create_column(const InvertedLists& lists, Array values) {
  return {lists, get_item_values<float>(lists, values)};
}

// `terms` has (weight, values or mask) pairs, and `regions` has (mask or None, size) pairs.
py::tuple search_lists(const InvertedLists& lists, Array queries, const py::list& columns,
                       Array column_weights, const py::tuple& terms, const py::list& regions,
                       const py::tuple& excluded, const py::object& seeds, int64_t k,
                       int64_t budget, int64_t distant_budget, int64_t min_count, int64_t threads) {
  SearchLists op{.lists = lists,
                 .queries = get_data<float>(queries, 2),
                 .column_weights = get_data<float>(column_weights, 2),
                 .excluded = to_csr(excluded, queries.shape(0)),
                 .query_count = queries.shape(0),
                 .bias_count = column_weights.shape(0),
                 .k = k,
                 .budget = std::max(budget, min_count),
                 .distant_budget = std::max({budget, distant_budget, min_count}),
                 .min_count = min_count};
  check_shapes(k > 0 && min_count >= k && queries.shape(1) == lists.d && !regions.empty() &&
               column_weights.shape(1) == std::ssize(columns));
  for (const py::handle column : columns) {
    op.columns.push_back(&column.cast<const BiasColumn&>());
    check_shapes(op.columns.back()->values.size() == lists.slot_items.size());
  }
  for (const py::handle handle : terms) {
    const auto term = handle.cast<py::tuple>();
    const bool is_mask = py::isinstance<py::array_t<bool>>(term[1]);
    op.terms.push_back({term[0].cast<float>(),
                        is_mask ? nullptr : get_item_values<float>(lists, term[1]),
                        is_mask ? get_item_values<bool>(lists, term[1]) : nullptr});
  }
  for (const py::handle handle : regions) {
    const auto region = handle.cast<py::tuple>();
    op.regions.push_back({region[0].is_none() ? nullptr : get_item_values<bool>(lists, region[0]),
                          region[1].cast<int64_t>()});
  }
  if (!seeds.is_none()) {
    const auto matrix = seeds.cast<py::tuple>();
    check_shapes(py::array(matrix[1]).size() == py::array(matrix[2]).size());
    op.seeds = to_csr(matrix, op.query_count), op.seed_scores = get_data<float>(matrix[2], 1);
  }
  py::array_t<float> scores({op.bias_count, op.query_count, k});
  py::array_t<int64_t> items({op.bias_count, op.query_count, k});
  op.best_scores = scores.mutable_data(), op.best_items = items.mutable_data();
  run_without_gil(op, threads);
  return py::make_tuple(scores, items);
}

py::tuple sum_item_similarities(Array indptr, Array rows, Array weights, int64_t row_count,
                                Array items, int64_t max_links) {
  const SimilarityTable links{get_data<int64_t>(indptr, 1), get_data<int32_t>(rows, 1),
                              get_data<uint16_t>(weights, 1), row_count};
  check_shapes(rows.size() == weights.size());
  const auto sums = sum_similarities(links, get_data<int32_t>(items, 1), items.size(), max_links);
  py::array_t<int32_t> linked_rows(sums.size());
  py::array_t<float> values(sums.size());
  std::ranges::transform(sums, linked_rows.mutable_data(), &ScoredItem::item);
  std::ranges::transform(sums, values.mutable_data(), &ScoredItem::score);
  return py::make_tuple(linked_rows, values);
}

}  // namespace

void bind_inverted_lists(py::module_& module) {
  module.def("sum_similarities", &sum_item_similarities);
  py::class_<BiasColumn>(module, "BiasColumn", py::module_local());
  py::class_<InvertedLists>(module, "InvertedLists", py::module_local())
      .def(py::init(&create_lists), py::keep_alive<1, 2>(), py::keep_alive<1, 3>(),
           py::keep_alive<1, 4>())
      .def("create_column", &create_column)
      .def("search", &search_lists)
      .attr("BLOCK_SIZE") = kBlockSize;
}

}  // namespace dclmdb
