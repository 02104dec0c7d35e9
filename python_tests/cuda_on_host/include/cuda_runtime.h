// A CUDA emulator that runs kernels on the host, for tests.
//
// Each thread is a fiber that runs until it reaches a warp, block or grid barrier. This checks a
// kernel's logic, indexing and barriers, but not its speed or the GPU's memory model.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // non-cooperative blocks run sequentially

using std::max;
using std::min;

struct dim3 {
  unsigned x;
  dim3(int64_t x = 1) : x(x) {}
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum Scope { kWarp, kBlock, kGrid };

// Waits for every thread in `scope`, and returns the `value` that each one passed.
const uint64_t* exchange(Scope scope, uint64_t value);

void run(dim3 grid, dim3 block, bool cooperative, const std::function<void()>& thread);

template <class... Parameters, size_t... Indices>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<Indices...>) {
  kernel(*static_cast<Parameters*>(arguments[Indices])...);
}

}  // namespace emulator

enum cudaError_t { cudaSuccess };
enum { cudaDevAttrMultiProcessorCount };
using cudaStream_t = void*;

inline const char* cudaGetErrorString(cudaError_t) { return ""; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* index) { return *index = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* count, int, int) { return *count = 3, cudaSuccess; }

inline cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t) {
  return std::memset(address, value, bytes), cudaSuccess;
}

template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments,
                             size_t, cudaStream_t, bool cooperative = false) {
  emulator::run(grid, block, cooperative, [&] {
    emulator::call(kernel, arguments, std::index_sequence_for<Parameters...>{});
  });
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaLaunchCooperativeKernel(Kernel kernel, dim3 grid, dim3 block, void** arguments,
                                        size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream, true);
}

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  std::memcpy(&value, emulator::exchange(emulator::kWarp, bits) + (lane & 31), sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  return __shfl_sync(mask, value, threadIdx.x ^ lane_mask);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const uint64_t* votes = emulator::exchange(emulator::kWarp, vote);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= votes[lane] << lane;
  return ballot;
}

inline int __syncthreads_count(bool vote) {
  const uint64_t* votes = emulator::exchange(emulator::kBlock, vote);
  return std::count(votes, votes + blockDim.x, 1);
}

inline void __syncwarp() { emulator::exchange(emulator::kWarp, 0); }
inline void __syncthreads() { emulator::exchange(emulator::kBlock, 0); }
inline float __expf(float x) { return std::exp(x); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float x) { return std::bit_cast<uint32_t>(x); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int atomicAdd(int* to, int amount) { return std::exchange(*to, *to + amount); }

inline unsigned __fns(unsigned bits, unsigned from, int nth) {
  for (unsigned index = from; index < 32; ++index) {
    if (bits >> index & 1 && --nth == 0) return index;
  }
  return ~0u;
}
