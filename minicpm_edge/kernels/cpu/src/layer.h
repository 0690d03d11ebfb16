// A transformer layer as one kernel, so that MLX's cost for a node is paid once a layer.
#pragma once

#include "attention.h"
#include "matrix.h"

namespace edge {

struct Projections {
  Linear qkv, o, gate_up, down;
};

struct Norms {
  const float *input, *post_attention;
  const float* qk;  // [query heads + key heads][size], or none
};

// [rows][count]
void norm_rows(const float* x, const float* weight, int rows, int count, float eps, float* y);

// [rows][hidden]. If `wanted_only`, all rows reach the caches, and only the wanted ones reach `y`.
void run_layer(const Pass& pass, std::span<const Cache> caches, const Projections& weights, const Norms& norms,
               const float* x, bool wanted_only, float* y);

}  // namespace edge
