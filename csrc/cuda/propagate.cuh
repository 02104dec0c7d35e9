#pragma once

#include "common/propagate.h"

namespace dclmdb {

// A layer that gathers bfloat16 rows, which halves its memory traffic. `h` is bfloat16; `values`
// and the sums are float32. `x` (of type `dtype`) and `out` are each float32 or bfloat16.
struct PropagateLayerBFloat16 : PropagateLayer {
  Dtype out_dtype;
};

void run_op(const PropagateLayerBFloat16& op, Device& device);

}  // namespace dclmdb
