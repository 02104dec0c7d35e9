// Groups each batch's occurrences by row, so that each row is updated by one warp.
#pragma once

#include "cuda/launch.cuh"

namespace dclmdb {

// The occurrences of consecutive batches. A key is batch << row_bits | row.
struct Occurrences {
  uint64_t* keys;
  uint32_t* positions;
  int row_bits;

  Occurrences(Device& device, int64_t n, int row_bits)
      : keys(device.allocate_scratch<uint64_t>(n)),
        positions(device.allocate_scratch<uint32_t>(n)),
        row_bits(row_bits) {}

  __device__ void set_occurrence(int64_t index, uint64_t batch, uint64_t row,
                                 uint32_t position) const {
    keys[index] = batch << row_bits | row;
    positions[index] = position;
  }

  __device__ int64_t get_row(uint64_t key) const { return key & ((1ull << row_bits) - 1); }

  // Groups all batches with one stable radix sort.
  Occurrences sort_by_row(Device& device, int64_t n, int64_t batches) const;
};

// Distributes the row groups of occurrences [first, first + n) over the warps of the grid. Each
// warp calls body(row, begin, end) for the groups that start in its slice.
template <class Body>
__device__ void for_each_group(const Occurrences& grouped, int64_t first, int n, const Body& body) {
  const uint64_t* keys = grouped.keys + first;
  const int warps = gridDim.x * (blockDim.x / kWarp), slice = (n + warps - 1) / warps;
  // Adjacent slices go to different blocks, so that a small batch still uses every SM.
  const int warp = threadIdx.x / kWarp * gridDim.x + blockIdx.x;
  const int slice_end = min((warp + 1) * slice, n);
  for (int window = warp * slice; window < slice_end; window += kWarp) {
    const int index = window + get_lane_index();
    const uint64_t key = index < n ? keys[index] : ~0ull;
    const uint64_t previous = index > 0 && index <= n ? keys[index - 1] : ~0ull;
    unsigned starts = __ballot_sync(kAllLanes, key != previous);
    while (starts) {
      const int lane = __ffs(starts) - 1, begin = window + lane;
      if (begin >= slice_end) return;
      starts &= starts - 1;
      const uint64_t group_key = __shfl_sync(kAllLanes, key, lane);
      int scanned = window;
      unsigned boundaries = starts;
      while (!boundaries) {
        scanned += kWarp;
        const int probe = scanned + get_lane_index();
        boundaries = __ballot_sync(kAllLanes, probe >= n || keys[probe] != group_key);
      }
      body(grouped.get_row(group_key), first + begin, first + scanned + __ffs(boundaries) - 1);
    }
  }
}

}  // namespace dclmdb
