// The Python module that serves inference requests, on NumPy arrays and with the GIL released.
// Shapes are checked here. Indices are not, because a model validates its indices when it is
// created or loaded.
#include "bindings/arrays.h"
#include "bindings/host_device.h"
#include "requests/fold_in.h"
#include "requests/topk_single.h"

namespace dclmdb {
namespace {

// Below this many queries, quantizing all items to 16 bits for a batch costs more than it saves.
constexpr int64_t kMinBatchSize = 96;

struct TopkOutput {
  py::array_t<float> scores;
  py::array_t<int64_t> items;
  TopkSelect select;

  TopkOutput(const py::array& biases, const py::array& indptr, const py::array& seen, int64_t k) {
    select = {.bias = get_data<float>(biases, 2),
              .indptr = get_data<int64_t>(indptr, 1),
              .seen = get_data<int32_t>(seen, 1),
              .rows = indptr.size() - 1,
              .items = biases.shape(1),
              .n_seen = seen.size(),
              .k = k};
    check_shapes(k > 0 && select.items > 0 && select.rows >= 0);
    scores = py::array_t<float>({biases.shape(0), select.rows, k});
    items = py::array_t<int64_t>({biases.shape(0), select.rows, k});
    select.best_scores = scores.mutable_data();
    select.best_items = items.mutable_data();
  }
};

class Index {
 public:
  explicit Index(const py::array& items)
      : items_(items),
        data_(get_data<float>(items, 2)),
        quantized_(data_, items.shape(0), items.shape(1)) {}

  py::tuple search(const py::array& queries, const py::array& biases, const py::array& indptr,
                   const py::array& seen, int64_t k, int64_t threads) const {
    TopkOutput output(biases, indptr, seen, k);
    const TopkScreened op{output.select, get_data<float>(queries, 2), data_, items_.shape(1),
                          biases.shape(0)};
    check_shapes(queries.shape(0) == op.select.rows && queries.shape(1) == op.d &&
                 op.select.items == items_.shape(0));
    {
      py::gil_scoped_release released;
      HostDevice device(threads);
      op.select.rows < kMinBatchSize ? run_op(op, quantized_, device) : run_op(op, device);
    }
    return py::make_tuple(output.scores, output.items);
  }

  // Samples the negatives from this index, which holds `items` or a subset of them.
  py::array fold_in_users(const py::array& indptr, const py::array& positives,
                          const py::object& weights, const py::array& items, const py::array& table,
                          const py::array& offsets, const py::array& norms,
                          const py::array& step_sizes, int64_t negative_count,
                          float history_penalty, int64_t threads) const {
    py::array_t<float> vectors({indptr.size() - 1, items_.shape(1)});
    const FoldIn op{.indptr = get_data<int64_t>(indptr, 1),
                    .positives = get_data<int32_t>(positives, 1),
                    .weights = get_optional_data<float>(weights, 1),
                    .items = get_data<float>(items, 2),
                    .table = get_data<float>(table, 2),
                    .pool = data_,
                    .offsets = get_data<float>(offsets, 1),
                    .norms = get_data<float>(norms, 1),
                    .step_sizes = get_data<float>(step_sizes, 1),
                    .user_count = vectors.shape(0),
                    .pool_size = items_.shape(0),
                    .d = items_.shape(1),
                    .norm_count = norms.size(),
                    .step_count = step_sizes.size(),
                    .negative_count = negative_count,
                    .history_penalty = history_penalty,
                    .output = vectors.mutable_data()};
    check_shapes(table.size() == items.size() && items.shape(1) == op.d &&
                 offsets.size() == op.pool_size && op.norm_count > 0);
    {
      py::gil_scoped_release released;
      HostDevice device(threads);
      run_op(op, quantized_, device);
    }
    return vectors;
  }

 private:
  py::array items_;
  const float* data_;
  QuantizedItems quantized_;
};

// Selects the top k of the precomputed `scores`, and overwrites that array.
py::tuple select_top(const py::array& scores, const py::array& biases, const py::array& indptr,
                     const py::array& seen, int64_t k, int64_t threads) {
  TopkOutput output(biases, indptr, seen, k);
  TopkSelect op = output.select;
  op.scores = get_data<float>(scores, 2);
  check_shapes(scores.writeable() && scores.shape(0) == op.rows && scores.shape(1) == op.items);
  {
    const int64_t count = biases.shape(0);
    py::gil_scoped_release released;
    HostDevice device(threads);
    for (int64_t b = 0; b < count; ++b) {
      run_op(op, device);
      op.bias += op.items, op.best_scores += op.rows * k, op.best_items += op.rows * k;
    }
  }
  return py::make_tuple(output.scores, output.items);
}

}  // namespace

void bind_inverted_lists(py::module_& module);
void bind_ranking(py::module_& module);
void bind_sequences(py::module_& module);

}  // namespace dclmdb

// Returns 0 for baseline, 1 for AVX2 or 2 for AVX-512, by the same CPU flags as torch. Python calls
// it through ctypes on the baseline build, to select the module to import.
extern "C" __attribute__((visibility("default"))) int dclmdb_get_instruction_level() {
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  return avx2 + (avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                 __builtin_cpu_supports("avx512vl"));
#else
  return 0;
#endif
}

PYBIND11_MODULE(requests, module) {
  using namespace dclmdb;
  py::class_<Index>(module, "Index", py::module_local())
      .def(py::init<const py::array&>())
      .def("search", &Index::search)
      .def("fold_in_users", &Index::fold_in_users);
  module.def("select_top", &select_top);
  bind_inverted_lists(module);
  bind_ranking(module);
  bind_sequences(module);
}
