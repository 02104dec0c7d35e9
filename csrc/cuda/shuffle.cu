// One thread for each position.
#include "common/shuffle.h"
#include "cuda/launch.cuh"

namespace dclmdb {

static __global__ void shuffle_kernel(Shuffle op) {
  if (get_thread_index() < op.count) op.compute_entry(get_thread_index());
}

void run_op(const Shuffle& op, Device& device) {
  launch(device, make_grid(op.count), shuffle_kernel, op);
}

}  // namespace dclmdb
