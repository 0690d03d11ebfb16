// A group of a product's inputs, rounded to 8 bits. Every instruction set gets the same integers.
#pragma once

#include "matrix.h"

namespace edge {

// A quad is four neighbouring inputs, which one dot product instruction takes together.
// Activations have outliers. So the quad with a group's largest input gets this many more bits, and the other inputs
// set the scale. This adds a 17th dot product to a group's 16, and cuts the KL divergence to a quarter.
constexpr int kOutlierBits = 4;

// A CPU with no dot product instruction adds codes 0, 1, 4 and 5 of each eight in one 16-bit lane, and the other four
// in the next. The scale keeps the sum of such codes of one sign within 128, so that their products with weights of up
// to 255 cannot overflow. That halves the instructions that widen sums to 32 bits.
struct Rounded {
  int8_t codes[kMaxGroup];
  int8_t high_codes[4];
  unsigned outlier_quad;  // the quad that `high_codes` belongs to
  float scale, sum;       // of the codes
};

void prepare(const float* x, int count, Rounded& to);

}  // namespace edge
