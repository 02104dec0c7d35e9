#include "cpu/slots.h"

#include "cpu/row_update.h"

namespace dclmdb {

void run_op(const SlotScores& op, Device& device) {
  const int64_t width = op.d / op.parts;
  device.for_each_chunk(op.examples, 256, [&](int64_t begin, int64_t end) {
    for (int64_t example = begin, index = begin * op.slots; example < end; ++example) {
      for (; index < (example + 1) * op.slots; ++index) {
        prefetch_row(op.table + op.items[std::min(index + 6, end * op.slots - 1)] * op.d, op.d);
        const float *user = op.users + example * op.d, *item = op.table + op.items[index] * op.d;
        for (int64_t part = 0; part < op.parts; ++part) {
          op.scores[index * op.parts + part] =
              compute_dot(user + part * width, item + part * width, width);
        }
      }
    }
  });
}

void run_op(const SlotUpdate& op, Device& device) {
  const int64_t d = op.d, width = d / op.parts;
  const uint32_t slots = op.slots;
  auto accumulate = [&](float* sum, const Occurrence* group, int64_t count,
                        auto get_prefetch_position) {
    for (int64_t part = 0; part < op.parts; ++part) {
      const float* users = op.users + part * width;
      compute_weighted_sum(
          sum + part * width, width, count, [&](int64_t j, int64_t column, int64_t span) {
            prefetch_row(users + get_prefetch_position(j) / slots * d + column, span);
            const uint32_t position = group[j].position;
            return Term<float>{op.score_gradients[position * op.parts + part],
                               users + position / slots * d};
          });
    }
    for (int64_t j = 0; op.positive_gradient && j < count; ++j) {
      if (group[j].position % slots) continue;
      combine_rows(sum, 1.0f, sum, 1.0f, op.positive_gradient + group[j].position / slots * d, d);
    }
  };
  update_rows(op.table, op.items, op.examples * op.slots, d, op.rates, device, accumulate);
}

}  // namespace dclmdb
