#include "common/shuffle.h"

namespace dclmdb {

void run_op(const Shuffle& op, Device& device) {
  device.for_each_chunk(op.count, 8192, [op](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) op.compute_entry(index);
  });
}

}  // namespace dclmdb
