// Warp-level products of bfloat16 tiles, in the PTX manual's layout for mma.m16n8k16.
//
// A register holds two adjacent elements. Lane l holds row l / 4, columns 2 (l % 4) and 2 (l % 4) +
// 1 of each 8 x 8 tile. GPUs before Ampere, and the host emulator, use shuffles instead.
#pragma once

#include "cuda/launch.cuh"

namespace dclmdb {

using Pair = uint32_t;

__device__ inline float get_first(Pair pair) { return __uint_as_float(pair << 16); }
__device__ inline float get_second(Pair pair) { return __uint_as_float(pair & 0xFFFF0000u); }

#if __CUDA_ARCH__ >= 800

__device__ inline Pair round_to_pair(float first, float second) {
  Pair pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// Loads four tiles from shared memory. Lane l passes the address of row l % 8 of tile l / 8.
template <bool kTransposed>
__device__ inline void load_tiles(Pair (&to)[4], const Pair* row) {
  const uint32_t address = __cvta_generic_to_shared(row);
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address));
  }
}

// [16, 8] sum += [16, 16] a times the transpose of [8, 16] b. Tiles are in column-major order.
__device__ inline void multiply_add(float (&sum)[4], const Pair (&a)[4], const Pair* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

#else

__device__ inline Pair round_to_pair(float first, float second) {
  auto round_to_nearest = [](float x) {
    return x == x ? (__float_as_uint(x) + 0x8000) >> 16 : 0x7FFF;
  };
  return round_to_nearest(first) | round_to_nearest(second) << 16;
}

template <bool kTransposed>
__device__ __attribute__((noinline)) void load_tiles(Pair (&to)[4], const Pair* row) {
  const int lane_row = get_lane_index() / 4, lane_column = get_lane_index() % 4 * 2;
  auto load_value = [&](int tile, int r, int c) -> Pair {
    const auto address = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(row), 8 * tile + r);
    return reinterpret_cast<const Pair*>(address)[c / 2] >> c % 2 * 16 & 0xFFFF;
  };
  for (int tile = 0; tile < 4; ++tile) {
    to[tile] = 0;
    for (int j = 0; j < 2; ++j) {
      to[tile] |= (kTransposed ? load_value(tile, lane_column + j, lane_row)
                               : load_value(tile, lane_row, lane_column + j))
                  << 16 * j;
    }
  }
}

static __device__ __attribute__((noinline)) void multiply_add(float (&sum)[4], const Pair (&a)[4],
                                                              const Pair* b) {
  const int lane_row = get_lane_index() / 4, lane_column = get_lane_index() % 4 * 2;
  for (int k = 0; k < 8; ++k) {
    Pair left[2], right[2];
    for (int j = 0; j < 2; ++j) {
      left[j] = __shfl_sync(kAllLanes, a[k / 4 * 2 + j], lane_row * 4 + k % 4);
      right[j] = __shfl_sync(kAllLanes, b[k / 4], (lane_column + j) * 4 + k % 4);
    }
    for (int j = 0; j < 4; ++j) {
      sum[j] += get_first(left[j / 2]) * get_first(right[j % 2]) +
                get_second(left[j / 2]) * get_second(right[j % 2]);
    }
  }
}

#endif

// Returns the rounding error of `pair`. Together they keep 16 significand bits of each value.
__device__ inline Pair compute_residual(Pair pair, float first, float second) {
  return round_to_pair(first - get_first(pair), second - get_second(pair));
}

}  // namespace dclmdb
