// The KV cache, and what happens to a query, a key or a value on its way there.
#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "simd.h"

namespace edge {

struct Heads {
  int queries, keys, size;
  float eps, rope_theta;
};

// One sequence's rows, which follow `start` rows of its cache and see them from `first` on.
struct Segment {
  int first, start, rows;
  int wanted;  // how many of the last rows need logits
};

// What all the layers of one pass share.
struct Pass {
  Pass(Heads heads, std::vector<Segment> segments, bool causal);

  Heads heads;
  std::vector<Segment> segments;
  bool causal;  // or else each row sees all the rows of its segment
  int rows = 0, wanted = 0;
  std::vector<float> rotations;  // for each row, the cosines and then the sines of its position
};

// A quantized value is (code - kZeroCode) * scale.
constexpr int kZeroCode = 128;

constexpr int padded_size(int size) { return ceil_div(size, 8) * 8; }

// A row is one head's key or value. Quantized, it is a byte for each value, padded, and then a float32 scale.
constexpr size_t row_bytes(int size, bool quantized) {
  return quantized ? padded_size(size) + sizeof(float) : size * sizeof(float);
}

// One layer's. Each is [key heads][capacity] rows.
struct Cache {
  std::byte *keys, *values;
  int capacity;
  bool quantized;
};

// Each row's heads as a product left them, and the weights of their norm, [heads][size], if they have one.
struct Projected {
  const float* values;
  size_t stride;
  const float* norm = nullptr;
};

void rms_norm(const float* x, const float* weight, int count, float eps, float* y);

// Keys and queries have a few large features, which would set the scale for all. The Hadamard transform spreads them
// over the whole head. It is a rotation, so applied to both it leaves every score as it is.
// `T` is a float, or a vector with one head in each lane.
template <class T>
void hadamard(T* x, int size) {
  int block = size & -size;
  for (int gap = 1; gap < block; gap *= 2) {
    for (int first = 0; first < size; first += 2 * gap) {
      for (int i = first; i < first + gap; ++i) {
        T a = x[i], b = x[i + gap];
        x[i] = a + b, x[i + gap] = a - b;
      }
    }
  }
  float factor = 1 / std::sqrt(static_cast<float>(block));
  for (int i = 0; i < size; ++i) x[i] *= factor;
}

// One query or key, after its norm and RoPE.
void rotate_head(const Pass& pass, Projected from, int row, int head, float* to);

// `caches` has one for each segment.
void write_caches(const Pass& pass, std::span<const Cache> caches, Projected keys, Projected values);

}  // namespace edge
