#pragma once

#include <cstring>

inline void __pipeline_memcpy_async(void* to, const void* from, size_t n) {
  std::memcpy(to, from, n);
}
inline void __pipeline_commit() {}
inline void __pipeline_wait_prior(size_t) {}
