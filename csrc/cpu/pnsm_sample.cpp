#include "common/pnsm_sample.h"

#include "cpu/simd.h"

namespace dclmdb {

void run_op(const PnsmSample& op, Device& device) {
  const uint64_t key = op.get_key();
  device.for_each_chunk(op.examples, 1024, [op, key](int64_t begin, int64_t end) {
    // Users are in random order, so prefetch the indptr entry first and the history later.
    auto get_history_range = [&](int64_t example) {
      const int64_t user = op.users[std::min(example, end - 1)];
      return op.indptr + (is_in_range(user, op.n_users) ? user : 0);
    };
    for (int64_t example = begin; example < end; ++example) {
      if (op.n_users > 0) {
        prefetch(get_history_range(example + 12));
        const int64_t* range = get_history_range(example + 5);
        // A fixed number of prefetches, spread over the history, avoids branch mispredictions.
        for (int64_t index = 0, length = range[1] - range[0]; index <= 8; ++index) {
          prefetch(op.seen_ranks + range[0] + (length * index >> 3));
        }
      }
      op.draws == 1 ? op.sample_example<1, true>(example, key)
                    : op.sample_example<4, true>(example, key);
    }
  });
}

}  // namespace dclmdb
