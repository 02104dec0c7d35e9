#include <cub/device/device_radix_sort.cuh>

#include "cuda/grouping.cuh"

namespace dclmdb {

Occurrences Occurrences::sort_by_row(Device& device, int64_t n, int64_t batches) const {
  Occurrences out(device, n, row_bits);
  cub::DoubleBuffer<uint64_t> key_buffers(keys, out.keys);
  cub::DoubleBuffer<uint32_t> position_buffers(positions, out.positions);
  size_t bytes = 0;
  auto sort = [&](void* workspace) {
    check_status(cub::DeviceRadixSort::SortPairs(
        workspace, bytes, key_buffers, position_buffers, static_cast<int>(n), 0,
        std::max(row_bits + count_index_bits(batches), 1), get_stream_handle(device)));
  };
  sort(nullptr);  // with no buffer, CUB only computes `bytes`
  sort(device.allocate_scratch<char>(bytes));
  out.keys = key_buffers.Current();
  out.positions = position_buffers.Current();
  return out;
}

}  // namespace dclmdb
