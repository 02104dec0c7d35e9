#pragma once

#include <cuda_runtime.h>

#include <numeric>
#include <vector>

namespace cub {

template <class T>
struct DoubleBuffer {
  T *current, *alternate;

  DoubleBuffer(T* current, T* alternate) : current(current), alternate(alternate) {}
  T* Current() { return current; }

  void reorder(const std::vector<int>& order) {
    std::transform(order.begin(), order.end(), alternate,
                   [&](int index) { return current[index]; });
    std::swap(current, alternate);
  }
};

struct DeviceRadixSort {
  template <class Key, class Value>
  static cudaError_t SortPairs(void* workspace, size_t& bytes, DoubleBuffer<Key>& keys,
                               DoubleBuffer<Value>& values, int n, int first_bit, int end_bit,
                               cudaStream_t) {
    bytes = 1;
    if (!workspace) return cudaSuccess;
    auto get_digits = [&](int index) {
      return (keys.current[index] & ((Key{1} << end_bit) - 1)) >> first_bit;
    };
    std::vector<int> order(n);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](int a, int b) { return get_digits(a) < get_digits(b); });
    keys.reorder(order);
    values.reorder(order);
    return cudaSuccess;
  }
};

}  // namespace cub
