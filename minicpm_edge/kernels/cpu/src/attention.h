// Attention over the caches of several sequences, with the norm and the RoPE that come before it.
#pragma once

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

// One layer's, each [key heads][capacity][size], in float32 or float16.
struct Cache {
  void *keys, *values;
  int capacity;
  Format format;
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

// Each row's heads as a product left them, and the weights of their norm, [heads][size], if they have one.
struct Projected {
  const float* values;
  size_t stride;
  const float* norm = nullptr;
};

void rms_norm(const float* x, const float* weight, int count, float eps, float* y);

// `caches` has one for each segment.
void write_caches(const Pass& pass, std::span<const Cache> caches, Projected keys, Projected values);

// Gives [rows][query heads * size]; if `wanted_only`, for the wanted rows alone.
void attend(const Pass& pass, std::span<const Cache> caches, Projected queries, bool wanted_only, float* attended);

}  // namespace edge
