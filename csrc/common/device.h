// The allocator, thread pool and stream interface of the kernels. Kernels include no torch header;
// bindings/ implements this interface.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

// Marks scalar functions that the CPU and CUDA kernels share.
#ifdef __CUDACC__
#define DCLMDB_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define DCLMDB_HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace dclmdb {

enum class Dtype { kFloat32, kFloat64, kFloat16, kBFloat16 };

DCLMDB_HOST_DEVICE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
DCLMDB_HOST_DEVICE T select_min(T a, T b) {
  return b < a ? b : a;
}

DCLMDB_HOST_DEVICE bool is_in_range(int64_t index, int64_t bound) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(bound);
}

// Returns the number of bits needed for any value below `bound`.
DCLMDB_HOST_DEVICE int count_index_bits(int64_t bound) {
  int bits = 0;
  while ((int64_t{1} << bits) < bound) ++bits;
  return bits;
}

class Device {
 public:
  // Returns uninitialised memory that is freed when the op returns.
  template <class T>
  T* allocate_scratch(int64_t count) {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }

  // Calls body(begin, end) on each chunk of [0, n). Chunks are scheduled dynamically, and their
  // boundaries do not depend on the thread count.
  template <class Body>
  void for_each_chunk(int64_t n, int64_t chunk, const Body& body) {
    std::atomic<int64_t> next{0};
    auto work = [&] {
      for (int64_t begin; (begin = next.fetch_add(chunk)) < n;)
        body(begin, std::min(begin + chunk, n));
    };
    if (n <= chunk) return work();
    run_on_threads(
        ceil_div(n, chunk), [](void* f) { (*static_cast<decltype(work)*>(f))(); }, &work);
  }

  virtual int64_t get_thread_count() const = 0;
  virtual void* get_stream() const = 0;

 protected:
  ~Device() = default;
  virtual void* allocate(int64_t bytes) = 0;
  virtual void run_on_threads(int64_t max_threads, void (*work)(void*), void* context) = 0;
};

}  // namespace dclmdb
