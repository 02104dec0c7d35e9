// The layout of the flat parameters of `recurrent`: a [context_count, d] table, then the layers.
#pragma once

#include "common/device.h"

namespace dclmdb {

struct LayerShape {
  int64_t hidden, recurrent;  // the first `recurrent` of the `hidden` channels are moving averages

  int64_t count_parameters(int64_t d) const { return (3 * d + 2) * hidden + recurrent; }
};

// One layer's part of the parameters, or of their gradient.
struct LayerParameters {
  float* input_weight;   // [d, 2 hidden]: the values, then the gates
  float* bias;           // [2 hidden]
  float* decay_logits;   // [recurrent]
  float* output_weight;  // [hidden, d]

  LayerParameters(float* first, int64_t d, LayerShape shape)
      : input_weight(first),
        bias(first + d * 2 * shape.hidden),
        decay_logits(bias + 2 * shape.hidden),
        output_weight(decay_logits + shape.recurrent) {}
};

}  // namespace dclmdb
