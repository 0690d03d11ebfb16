// From logits to tokens: the target's own choice, and the draft's chain.
#pragma once

#include "matrix.h"

namespace edge {

// What `mx.random.gumbel` draws from this key, with a floor of -10.
void gumbel(const uint32_t key[2], int count, float* noise);

// The largest value, or NaN if there is one.
float peak_of(const float* values, int count);

// The index of the largest value, and of several the first.
uint32_t argmax(const float* values, int count);

struct Filters {
  float temperature;
  int top_k;  // 0 for all
  float top_p, min_p;
};

// Of the tokens that the filters keep, the best by logit over temperature plus noise.
uint32_t sample(const float* logits, const float* noise, int count, Filters filters);

struct MarkovHead {
  Matrix w1, w2;
};

// For each row of each block. The scores assume the best token of the previous row, and the highest is 0.
struct Chains {
  uint32_t* candidates;  // [rows][width]
  float* scores;         // [rows][width]
  float* previous;       // [rows][rank]: the embedding of that token
};

// `logits` and `noise`, which may be null, are [anchors * block][vocabulary].
void draft_chains(const MarkovHead& head, const float* logits, const float* noise, const std::vector<uint32_t>& anchors,
                  int block, int width, Chains chains);

}  // namespace edge
