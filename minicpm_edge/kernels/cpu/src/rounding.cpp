#include "rounding.h"

namespace edge {
namespace {

// A sum with the outliers must also hold their low bits.
constexpr float kStepsBesideOutliers = kSteps - (1 << kOutlierBits);

// For each pair of lanes, the larger of its positive and its negative sum, in the first lane. Both are magnitudes.
Floats pair_sums(Floats positive, Floats negative) {
  auto seconds = [](Floats pairs) { return Floats(Vector<uint64_t, kLanes / 2>(pairs) >> 32); };
  return larger(positive + seconds(positive), negative + seconds(negative));
}

Ints quads_from(int first) { return (lane_numbers() + first) >> 2; }

// The bits of the largest magnitude, with the index of its quad in the lowest four. Compared as integers, magnitudes
// keep their order and NaN is the largest, so a NaN reaches the scale and then the result.
int largest_magnitude(const float* x, int count) {
  Ints largest = {};
  for (int i = 0; i < count; i += kLanes) largest = larger(largest, (Ints(load(x + i)) & 0x7ffffff0) | quads_from(i));
  return max_of(largest);
}

float scale_for(const float* x, int count, int outlier_quad) {
  float inliers[kMaxGroup + 4];
  std::copy_n(x, count, inliers);
  std::fill_n(inliers + count, 4, 0.f);
  std::fill_n(inliers + 4 * outlier_quad, 4, 0.f);
  Floats scales = {}, zeros = {};
  for (int i = 0; i < count; i += kLanes) {
    Floats own = load(inliers + i), next = (quads_from(i) & 1) == 0 ? load(inliers + i + 4) : zeros;
    Floats sums = pair_sums(larger(own, zeros) + larger(next, zeros), larger(-own, zeros) + larger(-next, zeros));
    scales = larger(
        scales, sums * (quads_from(i) >> 1 == outlier_quad >> 1 ? splat(1 / kStepsBesideOutliers) : splat(1 / kSteps)));
  }
  return max_of(scales);
}

}  // namespace

void prepare(const float* x, int count, Rounded& to) {
  int largest = largest_magnitude(x, count), outlier_quad = largest & 15;
  // The high codes of two outliers together must stay within the limit too.
  float least = std::bit_cast<float>(largest - outlier_quad) * (2 / kSteps / (1 << kOutlierBits));
  to.scale = larger(scale_for(x, count, outlier_quad), least);
  to.outlier_quad = outlier_quad;

  float inverse = to.scale > 1e-32f ? 1 / to.scale : 0;
  int32_t whole[kMaxGroup];
  Ints sums = {};
  for (int i = 0; i < count; i += kLanes) {
    Ints codes = Ints(Words(load(x + i) * inverse + kRounder) << 16) >> 16;
    write(whole + i, codes);
    sums += codes;
  }
  to.sum = static_cast<float>(sum_of(sums));
  for (int i = 0; i < count; ++i) to.codes[i] = static_cast<int8_t>(whole[i]);
  for (int i = 0; i < 4; ++i) {
    int code = whole[4 * outlier_quad + i], high = (code + (1 << kOutlierBits) / 2) >> kOutlierBits;
    to.high_codes[i] = static_cast<int8_t>(high);
    to.codes[4 * outlier_quad + i] = static_cast<int8_t>(code - (high << kOutlierBits));
  }
}

}  // namespace edge
