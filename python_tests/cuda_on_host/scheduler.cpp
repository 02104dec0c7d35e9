// Schedules the emulator's threads. Each warp runs as far as it can before the next one starts, so
// that a missing barrier produces a wrong result.
#include <cuda_runtime.h>

#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>
#include <stdexcept>
#include <string>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

using boost::context::fiber;

struct Barrier {
  size_t arrived = 0, round = 0;
  std::vector<uint64_t> values[2];  // a fast thread may already be in the next round
};

std::vector<Barrier> barriers[3];
std::vector<fiber> scheduler_fibers;
size_t current, progress;

void run_blocks(unsigned first_block, unsigned blocks, const std::function<void()>& body) {
  static boost::context::pooled_fixedsize_stack stacks(1 << 16);
  const size_t count = blocks * blockDim.x;
  barriers[kWarp].assign(count / 32, {});
  barriers[kBlock].assign(blocks, {});
  barriers[kGrid].assign(1, {});
  scheduler_fibers.resize(count);
  std::vector<fiber> threads;
  for (size_t index = 0; index < count; ++index) {
    threads.emplace_back(std::allocator_arg, stacks, [&body, index](fiber&& scheduler) {
      scheduler_fibers[index] = std::move(scheduler);
      body();
      ++progress;
      return std::move(scheduler_fibers[index]);
    });
  }
  auto run_warp = [&](size_t warp) {
    const size_t before = progress;
    for (current = 32 * warp; current < 32 * (warp + 1); ++current) {
      threadIdx = current % blockDim.x, blockIdx = first_block + current / blockDim.x;
      if (threads[current]) threads[current] = std::move(threads[current]).resume();
    }
    return progress != before;
  };
  for (bool has_progressed = true; std::exchange(has_progressed, false);) {
    for (size_t warp = count / 32; warp-- > 0;) {
      while (run_warp(warp)) has_progressed = true;
    }
  }
  for (const fiber& thread : threads) {
    if (thread) throw std::runtime_error("deadlock: a barrier was not reached by all threads");
  }
}

}  // namespace

const uint64_t* exchange(Scope scope, uint64_t value) {
  const size_t size = scope == kWarp ? 32 : scope == kBlock ? blockDim.x : scheduler_fibers.size();
  const size_t self = current;
  Barrier& barrier = barriers[scope][self / size];
  const size_t round = barrier.round;
  std::vector<uint64_t>& values = barrier.values[round % 2];
  values.resize(size);
  values[self % size] = value;
  ++progress;
  if (++barrier.arrived == size) barrier.arrived = 0, ++barrier.round;
  while (barrier.round == round)
    scheduler_fibers[self] = std::move(scheduler_fibers[self]).resume();
  return values.data();
}

void run(dim3 grid, dim3 block, bool cooperative, const std::function<void()>& thread) {
  if (grid.x == 0 || block.x == 0 || block.x > 1024 || block.x % 32) {
    throw std::runtime_error("invalid launch: grid.x=" + std::to_string(grid.x) +
                             ", block.x=" + std::to_string(block.x));
  }
  gridDim = grid, blockDim = block;
  if (cooperative) return run_blocks(0, grid.x, thread);
  for (unsigned index = grid.x; index-- > 0;) run_blocks(index, 1, thread);
}

}  // namespace emulator
