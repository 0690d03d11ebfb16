// A group of a product's inputs, rounded to 8 bits. Every instruction set gets the same integers.
#pragma once

#include "dots.h"
#include "matrix.h"

namespace edge {

// Activations have outliers. So the quad with a group's largest input gets this many more bits, and the other inputs
// set the scale. This adds a 17th dot product to a group's 16, and cuts the KL divergence to a quarter.
constexpr int kOutlierBits = 4;

// The codes keep to the limit in dots.h.
struct Rounded {
  int8_t codes[kMaxGroup];
  int8_t high_codes[4];
  unsigned outlier_quad;  // the quad that `high_codes` belongs to
  float scale, sum;       // of the codes
};

void prepare(const float* x, int count, Rounded& to);

}  // namespace edge
