// One LightGCN layer, out = scale * (A h + x), for a square CSR matrix A. Applying it by Horner's
// rule gives the mean over layers without an extra pass.
#pragma once

#include "common/device.h"

namespace dclmdb {

struct PropagateLayer {
  const int64_t* indptr;   // [nodes + 1]
  const int32_t* indices;  // [edges]
  const void* values;      // [edges]
  const void *h, *x;       // [nodes, d]
  void* out;               // [nodes, d]
  Dtype dtype;
  int64_t nodes, edges, d;
  double scale;
};

void run_op(const PropagateLayer& op, Device& device);

}  // namespace dclmdb
