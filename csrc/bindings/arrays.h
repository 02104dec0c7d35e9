// Converts NumPy arrays to the raw pointers that the kernels take.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <source_location>
#include <stdexcept>
#include <string>

#include "bindings/host_device.h"

namespace dclmdb {

namespace py = pybind11;

// Returns the array's data pointer. Unlike a py::array_t argument, this function never converts the
// array, and makes no call into NumPy.
template <class T>
T* get_data(const py::array& array, int ndim) {
  if (!py::isinstance<py::array_t<T, py::array::c_style>>(array) || array.ndim() != ndim) {
    throw std::invalid_argument(
        py::str("expected a contiguous {}-dimensional {} array, got {} of shape {}")
            .format(ndim, py::dtype::of<T>(), array.dtype(), array.attr("shape")));
  }
  return static_cast<T*>(const_cast<void*>(array.data()));
}

template <class T>
T* get_optional_data(const py::object& array, int ndim) {
  return array.is_none() ? nullptr : get_data<T>(py::reinterpret_borrow<py::array>(array), ndim);
}

inline void check_shapes(bool is_valid,
                         std::source_location caller = std::source_location::current()) {
  if (is_valid) return;
  throw std::invalid_argument(std::string("array shapes do not match in ") +
                              caller.function_name());
}

template <class Op>
void run_without_gil(const Op& op, int64_t threads) {
  py::gil_scoped_release released;
  HostDevice device(threads);
  run_op(op, device);
}

}  // namespace dclmdb
