#pragma once

#include <cuda_runtime.h>

namespace cooperative_groups {

struct this_grid {
  void sync() const { emulator::exchange(emulator::kGrid, 0); }
};

}  // namespace cooperative_groups
