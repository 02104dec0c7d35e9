// One thread for each example.
#include "common/pnsm_sample.h"
#include "cuda/launch.cuh"

namespace dclmdb {

static __global__ void sample_negatives_kernel(PnsmSample op) {
  if (get_thread_index() < op.examples) op.sample_example(get_thread_index(), op.get_key());
}

void run_op(const PnsmSample& op, Device& device) {
  launch(device, make_grid(op.examples), sample_negatives_kernel, op);
}

}  // namespace dclmdb
