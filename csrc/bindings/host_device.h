// A Device implementation without torch. It has no thread pool, so it is fork-safe.
#pragma once

#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "common/device.h"

namespace dclmdb {

class HostDevice final : public Device {
 public:
  explicit HostDevice(int64_t threads) : threads_(std::max<int64_t>(threads, 1)) {}

  int64_t get_thread_count() const override { return threads_; }
  void* get_stream() const override { return nullptr; }

 private:
  struct alignas(64) CacheLine {
    char bytes[64];
  };

  void* allocate(int64_t bytes) override {
    return scratch_.emplace_back(new CacheLine[ceil_div(bytes, sizeof(CacheLine))]).get();
  }

  void run_on_threads(int64_t max_threads, void (*work)(void*), void* context) override {
    std::exception_ptr failure;
    std::once_flag first_failure;
    auto run_guarded = [&] {
      try {
        work(context);
      } catch (...) {
        std::call_once(first_failure, [&] { failure = std::current_exception(); });
      }
    };
    std::vector<std::thread> workers;
    try {
      while (std::ssize(workers) + 1 < std::min(max_threads, threads_))
        workers.emplace_back(run_guarded);
      // The threads that started successfully process all chunks.
    } catch (const std::system_error&) {
    }
    run_guarded();
    for (std::thread& worker : workers) worker.join();
    if (failure) std::rethrow_exception(failure);
  }

  int64_t threads_;
  std::vector<std::unique_ptr<CacheLine[]>> scratch_;
};

}  // namespace dclmdb
