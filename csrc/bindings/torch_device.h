// Provides the kernels with torch's allocator, thread pool and current CUDA stream.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <array>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/device.h"

namespace dclmdb {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// Page faults on a large output can take as long as the kernel that fills it.
inline Tensor request_huge_pages(Tensor tensor) {
#if defined(__linux__) && !defined(USE_CUDA)
  constexpr uintptr_t kHugePage = 1 << 21;
  const auto address = reinterpret_cast<uintptr_t>(tensor.data_ptr());
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (address + tensor.numel() * tensor.element_size()) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  return tensor;
}

class TorchDevice final : public Device {
 public:
  explicit TorchDevice(const Tensor& tensor) : device_index_(tensor.get_device_index()) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &device_type_));
  }

  // Takes at most three dimensions. Unlike new_empty, this skips torch's dispatcher on the CPU.
  Tensor allocate_tensor(torch::headeronly::IntHeaderOnlyArrayRef shape, ScalarType type) const {
    std::array<int64_t, 3> strides;
    int64_t stride = 1;
    for (size_t dim = shape.size(); dim-- > 0; stride *= std::max<int64_t>(shape[dim], 1)) {
      strides.at(dim) = stride;
    }
    const auto dtype = torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
    AtenTensorHandle handle;
    if (aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), dtype, device_type_,
                                 device_index_, &handle) != AOTI_TORCH_SUCCESS) {
      // The stable ABI discards the allocator's error message.
      throw std::runtime_error("out of memory in a dclmdb kernel, allocating " +
                               std::to_string(stride) + " elements");
    }
    return request_huge_pages(Tensor(handle));
  }

  Tensor allocate_like(const Tensor& other) const {
    return allocate_tensor(other.sizes(), other.scalar_type());
  }

  int64_t get_thread_count() const override { return torch::stable::get_num_threads(); }

  void* get_stream() const override {
    void* current = nullptr;
#ifdef USE_CUDA
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_index_, &current));
#endif
    return current;
  }

 private:
  void* allocate(int64_t bytes) override {
    return scratch_.emplace_back(allocate_tensor({bytes}, ScalarType::Byte)).data_ptr();
  }

  void run_on_threads(int64_t max_threads, void (*work)(void*), void* context) override {
    torch::stable::parallel_for(0, max_threads, 1, [&](int64_t, int64_t) { work(context); });
  }

  int32_t device_type_, device_index_;
#ifdef USE_CUDA
  torch::stable::accelerator::DeviceGuard guard_{device_index_};
#endif
  std::vector<Tensor> scratch_;
};

}  // namespace dclmdb
