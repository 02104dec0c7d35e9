// Binds candidate generation, features and the ranker. Validates shapes, but not indices.
#include "bindings/arrays.h"
#include "requests/candidates.h"
#include "requests/features.h"
#include "requests/mlp.h"
#include "requests/terms.h"

namespace dclmdb {
namespace {

using Array = const py::array&;

// `matrix` is an InteractionMatrix, whose first two fields are `indptr` and `items`.
CsrIndices to_csr(const py::tuple& matrix, int64_t row_count) {
  const py::array indptr = matrix[0];
  check_shapes(indptr.size() == row_count + 1);
  return {get_data<int64_t>(indptr, 1), get_data<int32_t>(matrix[1], 1)};
}

const float* get_entry_weights(const py::tuple& matrix, Array weights) {
  check_shapes(weights.size() == py::array(matrix[1]).size());
  return get_data<float>(weights, 1);
}

NeighbourMatrix to_neighbours(Array targets, Array weights) {
  check_shapes(targets.size() == weights.size());
  return {get_data<int32_t>(targets, 2), get_data<float>(weights, 2), targets.shape(0),
          targets.shape(1)};
}

Candidates to_candidates(Array items) {
  return {get_data<int32_t>(items, 2), items.shape(0), items.shape(1)};
}

Eligibility to_eligibility(const py::tuple& excluded, const py::object& item_filter,
                           int64_t item_count) {
  const int64_t query_count = py::array(excluded[0]).size() - 1;
  check_shapes(item_filter.is_none() || py::array(item_filter).size() == item_count);
  return {to_csr(excluded, query_count), get_optional_data<bool>(item_filter, 1), query_count,
          item_count};
}

py::tuple find_neighbours(const py::tuple& baskets, const py::tuple& item_baskets,
                          Array basket_weights, Array target_scales, int64_t width, int64_t threads,
                          const py::object& sources) {
  const int64_t item_count = target_scales.size();
  const int64_t row_count = sources.is_none() ? item_count : py::array(sources).size();
  const py::array_t<int32_t> targets({row_count, width});
  const py::array_t<float> weights({row_count, width});
  run_without_gil(
      FindNeighbours{to_csr(baskets, basket_weights.size()), to_csr(item_baskets, row_count),
                     get_data<float>(basket_weights, 1), get_data<float>(target_scales, 1),
                     to_neighbours(targets, weights), get_optional_data<int32_t>(sources, 1),
                     item_count},
      threads);
  return py::make_tuple(targets, weights);
}

py::array retrieve_by_history(const py::tuple& history, Array entry_weights,
                              const py::object& neighbours, const py::tuple& excluded,
                              const py::object& item_filter, int64_t item_count, int64_t k,
                              int64_t threads) {
  const Eligibility eligibility = to_eligibility(excluded, item_filter, item_count);
  NeighbourMatrix matrix{nullptr, nullptr, item_count, 0};
  if (!neighbours.is_none()) {
    matrix = to_neighbours(py::tuple(neighbours)[0], py::tuple(neighbours)[1]);
  }
  check_shapes(matrix.item_count == item_count);
  py::array_t<int64_t> items({eligibility.query_count, k});
  run_without_gil(RetrieveByHistory{to_csr(history, eligibility.query_count),
                                    get_entry_weights(history, entry_weights), matrix, eligibility,
                                    k, items.mutable_data()},
                  threads);
  return items;
}

py::array merge_candidates(const py::list& proposals, const py::list& counts,
                           const py::tuple& excluded, const py::object& item_filter,
                           int64_t item_count, int64_t threads) {
  MergeCandidates op{{}, to_eligibility(excluded, item_filter, item_count), 0, nullptr};
  for (size_t i = 0; i < proposals.size(); ++i) {
    const py::array items = proposals[i];
    const int64_t *data = get_data<int64_t>(items, 2), count = counts[i].cast<int64_t>();
    check_shapes(count >= 0 &&
                 (items.shape(0) == 1 || items.shape(0) == op.eligibility.query_count));
    op.sources.push_back({data, items.shape(0) == 1 ? 0 : items.shape(1), items.shape(1), count});
    op.width += count;
  }
  py::array_t<int32_t> candidates({op.eligibility.query_count, op.width});
  op.output = candidates.mutable_data();
  run_without_gil(op, threads);
  return candidates;
}

template <class T>
py::array_t<T> allocate_features(const Candidates& candidates, int64_t feature_count) {
  return py::array_t<T>({candidates.query_count, candidates.width, feature_count});
}

py::array compute_embedding_features(const py::tuple& history, Array users, Array items,
                                     Array inverse_norms, Array candidate_items,
                                     int64_t max_compared, int64_t threads) {
  const Candidates candidates = to_candidates(candidate_items);
  auto features = allocate_features<float>(candidates, 2);
  const EmbeddingFeatures op{to_csr(history, candidates.query_count),
                             get_data<float>(users, 2),
                             get_data<float>(items, 2),
                             get_data<float>(inverse_norms, 1),
                             candidates,
                             items.shape(1),
                             max_compared,
                             features.mutable_data()};
  check_shapes(users.size() == candidates.query_count * op.d &&
               inverse_norms.size() == items.shape(0));
  run_without_gil(op, threads);
  return features;
}

py::array compute_neighbour_features(const py::tuple& history, Array uniform_weights,
                                     Array recent_weights, Array targets, Array weights,
                                     Array candidate_items, int64_t threads) {
  const Candidates candidates = to_candidates(candidate_items);
  auto features = allocate_features<float>(candidates, 3);
  run_without_gil(
      NeighbourFeatures{to_csr(history, candidates.query_count),
                        get_entry_weights(history, uniform_weights),
                        get_entry_weights(history, recent_weights), to_neighbours(targets, weights),
                        candidates, features.mutable_data()},
      threads);
  return features;
}

py::array sum_shared_terms(const py::tuple& history, Array first_weights, Array second_weights,
                           const py::tuple& item_terms, Array term_values, Array term_attributes,
                           int64_t attribute_count, Array candidate_items, int64_t threads) {
  const Candidates candidates = to_candidates(candidate_items);
  py::array_t<float> sums({candidates.query_count, candidates.width, attribute_count, int64_t{2}});
  run_without_gil(SumSharedTerms{to_csr(history, candidates.query_count),
                                 get_entry_weights(history, first_weights),
                                 get_entry_weights(history, second_weights),
                                 to_csr(item_terms, py::array(item_terms[0]).size() - 1),
                                 get_entry_weights(item_terms, term_values),
                                 get_data<int32_t>(term_attributes, 1), term_attributes.size(),
                                 attribute_count, candidates, sums.mutable_data()},
                  threads);
  return sums;
}

py::array find_entries(const py::tuple& matrix, Array candidate_items, int64_t threads) {
  const Candidates candidates = to_candidates(candidate_items);
  py::array_t<int64_t> entries({candidates.query_count, candidates.width});
  run_without_gil(
      FindEntries{to_csr(matrix, candidates.query_count), candidates, entries.mutable_data()},
      threads);
  return entries;
}

py::array concatenate_features(const py::list& blocks, Array candidate_items, int64_t threads) {
  ConcatenateFeatures op{{}, to_candidates(candidate_items), 0, nullptr};
  for (const py::handle handle : blocks) {
    const auto block = py::reinterpret_borrow<py::array>(handle);
    const float* values = get_data<float>(block, 3);
    const int64_t rows = block.shape(0), columns = block.shape(1), width = block.shape(2);
    check_shapes((rows == 1 || rows == op.candidates.query_count) &&
                 (columns == 1 || columns == op.candidates.width));
    op.blocks.push_back({values, rows == 1 ? 0 : columns * width, columns == 1 ? 0 : width, width});
    op.feature_count += width;
  }
  auto features = allocate_features<float>(op.candidates, op.feature_count);
  op.output = features.mutable_data();
  run_without_gil(op, threads);
  return features;
}

py::array predict_mlp(Array features, Array linear_weight, Array hidden_weight, Array hidden_bias,
                      Array output_weight, int64_t threads) {
  py::array_t<float> scores({features.shape(0), features.shape(1)});
  const PredictMlp op{get_data<float>(features, 3),
                      get_data<float>(linear_weight, 1),
                      get_data<float>(hidden_weight, 2),
                      get_data<float>(hidden_bias, 1),
                      get_data<float>(output_weight, 1),
                      scores.size(),
                      features.shape(2),
                      scores.mutable_data()};
  check_shapes(linear_weight.size() == op.feature_count &&
               hidden_weight.size() == op.feature_count * kHiddenUnits &&
               hidden_bias.size() == kHiddenUnits && output_weight.size() == kHiddenUnits);
  run_without_gil(op, threads);
  return scores;
}

}  // namespace

void bind_ranking(py::module_& module) {
  module.def("find_neighbours", &find_neighbours, py::arg(), py::arg(), py::arg(), py::arg(),
             py::arg(), py::arg(), py::arg("sources") = py::none());
  module.def("retrieve_by_history", &retrieve_by_history);
  module.def("merge_candidates", &merge_candidates);
  module.def("compute_embedding_features", &compute_embedding_features);
  module.def("compute_neighbour_features", &compute_neighbour_features);
  module.def("sum_shared_terms", &sum_shared_terms);
  module.def("find_entries", &find_entries);
  module.def("concatenate_features", &concatenate_features);
  module.def("predict_mlp", &predict_mlp);
}

}  // namespace dclmdb
