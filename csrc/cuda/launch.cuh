// Kernel launch helpers and warp-level primitives.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/device.h"

namespace dclmdb {

constexpr int kWarp = 32;
constexpr int kBlock = 256;
constexpr unsigned kAllLanes = 0xFFFFFFFFu;

inline void check_status(cudaError_t status) {
  if (status != cudaSuccess) {
    cudaGetLastError();  // clears the error for the next call
    throw std::runtime_error(std::string("dclmdb CUDA kernel: ") + cudaGetErrorString(status));
  }
}

inline cudaStream_t get_stream_handle(const Device& device) {
  return static_cast<cudaStream_t>(device.get_stream());
}

inline int get_sm_count() {
  int index, count;
  check_status(cudaGetDevice(&index));
  check_status(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, index));
  return count;
}

struct Grid {
  int64_t blocks;
  int threads;
  bool cooperative = false;  // all blocks are resident, so they can use a grid barrier
};

template <class... Parameters, class... Arguments>
void launch(const Device& device, Grid grid, void (*kernel)(Parameters...),
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  [&](Parameters... converted) {
    void* addresses[] = {&converted...};
    const dim3 blocks(grid.blocks), threads(grid.threads);
    const cudaStream_t stream = get_stream_handle(device);
    check_status(grid.cooperative
                     ? cudaLaunchCooperativeKernel(kernel, blocks, threads, addresses, 0, stream)
                     : cudaLaunchKernel(kernel, blocks, threads, addresses, 0, stream));
  }(arguments...);
}

// Returns a grid of at least `threads` threads, in blocks of kBlock.
inline Grid make_grid(int64_t threads) { return {ceil_div(threads, kBlock), kBlock}; }

__device__ inline int64_t get_thread_index() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}
__device__ inline int get_lane_index() { return threadIdx.x % kWarp; }

// Calls body(0) to body(N - 1), fully unrolled so that the indexed arrays stay in registers.
template <int N, class Body>
__device__ __forceinline__ void unroll_loop(const Body& body) {
#pragma unroll
  for (int index = 0; index < N; ++index) body(index);
}

// Returns the sum over the warp, bitwise identical in every lane.
template <class T>
__device__ inline T reduce_warp_sum(T value) {
#pragma unroll
  for (int offset = kWarp / 2; offset > 0; offset /= 2)
    value += __shfl_xor_sync(kAllLanes, value, offset);
  return value;
}

// N adjacent elements, aligned for one vectorised load or store.
template <class T, int N>
struct alignas(N * sizeof(T)) Pack {
  T values[N];
};

inline bool is_aligned(const void* address, size_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

}  // namespace dclmdb
