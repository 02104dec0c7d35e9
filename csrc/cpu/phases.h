// Runs many short sequential phases in a single parallel region.
#pragma once

#include <thread>
#include <vector>

#include "common/device.h"

namespace dclmdb {

// Calls body(phase, task) for each task of each phase. A phase starts when the previous one ends.
//
// A thread starts each phase with the same tasks, whose rows are in its cache, and then steals
// unclaimed tasks. It waits for tasks to finish, not for threads to arrive, so a descheduled thread
// does not block the others.
template <class Body>
void for_each_phase(Device& device, int64_t phases, int64_t tasks, const Body& body) {
  struct alignas(64) Counter {
    std::atomic<int64_t> value{0};
  };
  Counter finished;
  std::vector<Counter> next_phase(tasks);
  const int64_t threads = std::min(device.get_thread_count(), tasks);
  device.for_each_chunk(threads, 1, [&](int64_t thread, int64_t) {
    const int64_t first = tasks * thread / threads,
                  own_count = tasks * (thread + 1) / threads - first;
    for (int64_t phase; (phase = finished.value.load() / tasks) < phases;) {
      int64_t done = 0;
      for (int64_t attempt = 0; attempt < tasks; ++attempt) {
        const int64_t task =
            (attempt < own_count ? first + attempt : first + tasks + own_count - 1 - attempt) %
            tasks;
        std::atomic<int64_t>& claim = next_phase[task].value;
        int64_t expected = phase;
        if (claim.load() != phase || !claim.compare_exchange_strong(expected, phase + 1)) continue;
        body(phase, task);
        ++done;
      }
      finished.value += done;
      for (int spins = 0; finished.value.load() < (phase + 1) * tasks; ++spins) {
        if (spins > 10000) std::this_thread::yield();
      }
    }
  });
}

}  // namespace dclmdb
