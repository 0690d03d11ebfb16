// The float32 product that dense weights are multiplied with.
#pragma once

#include "matrix.h"

namespace edge {

// Calls `use(count, first)` for runs of rows that fit in the registers. `count` is a constant.
template <class Use>
void in_runs(int rows, Use use) {
  int first = 0;
  for (; first + kRows <= rows; first += kRows) use(std::integral_constant<int, kRows>{}, first);
  with_constant<1, 2, 3, 4, 5, 6, 7>(rows - first, [&](auto count) {
    if constexpr (count < kRows) use(count, first);
  });
}

// One core cannot keep enough reads in flight unless it prefetches this far ahead.
inline void prefetch_ahead(const void* at, size_t bytes) {
  constexpr size_t ahead = 4096;
  for (size_t line = 0; line < bytes; line += 64) __builtin_prefetch(static_cast<const char*>(at) + ahead + line, 0, 2);
}

// c[Rows][kTile] += a[Rows][depth] * b[depth][kTile]. Each sum runs in order, however the work is cut.
template <int Rows, bool Streams = false, class T>
void add_product(const float* a, size_t a_stride, const T* b, int depth, float* c, size_t c_stride) {
  Floats sums[Rows][2];
  for (int row = 0; row < Rows; ++row) {
    for (int half = 0; half < 2; ++half) sums[row][half] = load(c + row * c_stride + half * kLanes);
  }
  for (int k = 0; k < depth; ++k, b += kTile) {
    if constexpr (Streams) prefetch_ahead(b, kTile * sizeof(T));
    Floats low = load(b), high = load(b + kLanes);
    for (int row = 0; row < Rows; ++row) {
      Floats factor = splat(a[row * a_stride + k]);
      sums[row][0] = fma(factor, low, sums[row][0]);
      sums[row][1] = fma(factor, high, sums[row][1]);
    }
  }
  for (int row = 0; row < Rows; ++row) {
    for (int half = 0; half < 2; ++half) store(c + row * c_stride + half * kLanes, sums[row][half]);
  }
}

}  // namespace edge
