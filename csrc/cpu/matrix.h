// Single-threaded matrix products on the tiles of cpu/products.h, for kernels that fuse several.
#pragma once

#include <vector>

#include "cpu/products.h"

namespace dclmdb {

// Every matrix dimension must be a multiple of this value, the depth of two AVX-512 vectors.
constexpr int64_t kDimensionUnit = 32;

struct Matrix {
  float* data;
  int64_t rows, columns, stride;

  float* operator[](int64_t row) const { return data + row * stride; }
};

// A bump allocator of vector-aligned floats, whose memory is reused after `reset`.
class Arena {
 public:
  void reset() { next_ = 0; }

  float* allocate(int64_t count) {
    if (next_ == blocks_.size()) blocks_.emplace_back();
    std::vector<Floats>& block = blocks_[next_++];
    block.resize(std::max<int64_t>(block.size(), ceil_div(count, kLanes<float>)));
    return reinterpret_cast<float*>(block.data());
  }

  // The stride is padded by a cache line, so that a column does not map to a few cache sets.
  Matrix allocate_matrix(int64_t rows, int64_t columns) {
    return {allocate(rows * (columns + 16)), rows, columns, columns + 16};
  }

 private:
  std::vector<std::vector<Floats>> blocks_;
  size_t next_ = 0;
};

// The right operand of a product, as [panels, depth, kPanel] words.
struct PackedMatrix {
  float* words;
  int64_t depth, columns;
};

inline int64_t count_packed_floats(int64_t rows, int64_t columns) {
  return rows * ceil_div(columns, kPanel) * kPanel;
}

template <class Precision>
struct MatrixProducts {
  static constexpr int64_t kWidth = kLanes<float>, kDepth = Precision::kDepth;
  static constexpr int64_t kMaxDepthWords = 4096 / kPanel;  // keeps a panel in L1 cache

  // A bfloat16 word pairs two elements that are one vector width apart. Returns the index of the
  // first element.
  static int64_t get_element_index(int64_t word) {
    return (word - word % kWidth) * kDepth + word % kWidth;
  }

  static PackedMatrix pack(float* words, Matrix b) {
    const int64_t depth = b.rows / kDepth, width = ceil_div(b.columns, kPanel) * kPanel;
    for (int64_t k = 0; k < depth; ++k) {
      const float* row = b[get_element_index(k)];
      for (int64_t j = 0; j < width; j += kWidth) {
        store(words + (j - j % kPanel) * depth + k * kPanel + j % kPanel,
              j < b.columns ? Precision::load_words(row + j, kWidth * b.stride) : Floats{});
      }
    }
    return {words, depth, b.columns};
  }

  static PackedMatrix pack_transpose(float* words, Matrix b) {
    const int64_t depth = b.columns / kDepth, width = ceil_div(b.rows, kPanel) * kPanel;
    for (int64_t j = 0; j < width; ++j) {
      float* out = words + (j - j % kPanel) * depth + j % kPanel;
      for (int64_t k = 0; k < depth; k += kWidth) {
        const Floats v = j < b.rows ? Precision::load_words(b[j] + k * kDepth, kWidth) : Floats{};
        for (int lane = 0; lane < kWidth; ++lane) out[(k + lane) * kPanel] = v[lane];
      }
    }
    return {words, depth, b.rows};
  }

  // out = start + a b. `start` may be `out`, one row with a stride of 0, or null for zeros.
  static void multiply(Matrix out, Matrix a, PackedMatrix b, Matrix start = {}) {
    if constexpr (kDepth > 1) {
      const Matrix words = get_buffer(kLeft).allocate_matrix(a.rows, b.depth);
      for (int64_t r = 0; r < a.rows; ++r) {
        for (int64_t k = 0; k < b.depth; k += kWidth)
          store(words[r] + k, Precision::load_words(a[r] + k * kDepth, kWidth));
      }
      a = words;
    }
    add_tiles(out, {a.data, a.stride, 1}, b, start);
  }

  // out = transpose(a) b.
  static void multiply_transpose(Matrix out, Matrix a, Matrix b) {
    if constexpr (kDepth > 1) {
      const Matrix words = get_buffer(kLeft).allocate_matrix(a.rows / kDepth, a.columns);
      for (int64_t k = 0; k < words.rows; ++k) {
        for (int64_t j = 0; j < a.columns; j += kWidth)
          store(words[k] + j,
                Precision::load_words(a[get_element_index(k)] + j, kWidth * a.stride));
      }
      a = words;
    }
    float* words = get_buffer(kRight).allocate(count_packed_floats(b.rows, b.columns));
    add_tiles(out, {a.data, 1, a.stride}, pack(words, b), {});
  }

 private:
  enum Operand { kLeft, kRight };

  static Arena& get_buffer(Operand operand) {
    thread_local Arena buffers[2];
    buffers[operand].reset();
    return buffers[operand];
  }

  static void add_tiles(Matrix out, Strided a, PackedMatrix b, Matrix start) {
    static constexpr float kZeros[kPanel] = {};
    for (int64_t k = 0; k < b.depth; k += kMaxDepthWords, start = out) {
      const int64_t count = std::min(kMaxDepthWords, b.depth - k);
      for (int64_t column = 0; column < b.columns; column += kPanel) {
        const float* panel = b.words + column * b.depth + k * kPanel;
        const int64_t width = std::min<int64_t>(kPanel, b.columns - column);
        for (int64_t row = 0; row < out.rows; row += kTileRows) {
          const Strided left{a.words + row * a.row_stride + k * a.depth_stride, a.row_stride,
                             a.depth_stride};
          const float* first = start.data ? start[row] + column : kZeros;
          if (width == kPanel) {
            add_tile<Precision>(out[row] + column, out.stride, first, start.stride, left, panel,
                                count);
            continue;
          }
          float tile[kTileRows * kPanel];
          add_tile<Precision>(tile, kPanel, kZeros, 0, left, panel, count);
          for (int r = 0; r < kTileRows; ++r) {
            combine_rows(out[row + r] + column, 1.0f, first + r * start.stride, 1.0f,
                         tile + r * kPanel, width);
          }
        }
      }
    }
  }
};

}  // namespace dclmdb
