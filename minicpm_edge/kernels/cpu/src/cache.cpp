#include "cache.h"

#include <cmath>

#include "threads.h"

namespace edge {
namespace {

void write_row(const float* x, int size, bool quantized, std::byte* to) {
  if (!quantized) {
    std::memcpy(to, x, size * sizeof(float));
    return;
  }
  // Compared as integers, magnitudes keep their order and NaN is the largest, so a NaN reaches the scale.
  uint32_t largest = 0;
  for (int i = 0; i < size; ++i) largest = larger(largest, std::bit_cast<uint32_t>(x[i]) & 0x7fffffff);
  float scale = std::bit_cast<float>(largest) / (kZeroCode - 1), inverse = scale > 1e-32f ? 1 / scale : 0;
  for (int i = 0; i < size; ++i) to[i] = std::byte(std::bit_cast<uint32_t>(x[i] * inverse + kRounder) + kZeroCode);
  std::fill(to + size, to + padded_size(size), std::byte{kZeroCode});
  write(to + padded_size(size), scale);
}

}  // namespace

Pass::Pass(Heads heads, std::vector<Segment> given, bool causal)
    : heads(heads), segments(std::move(given)), causal(causal) {
  int half = heads.size / 2;
  std::vector<float> frequencies(half);
  for (int i = 0; i < half; ++i) frequencies[i] = static_cast<float>(std::pow(heads.rope_theta, -1.0 * i / half));
  for (const Segment& segment : segments) {
    rows += segment.rows;
    wanted += segment.wanted;
    for (int position = segment.start; position < segment.start + segment.rows; ++position) {
      for (float frequency : frequencies) rotations.push_back(std::cos(position * frequency));
      for (float frequency : frequencies) rotations.push_back(std::sin(position * frequency));
    }
  }
}

void rms_norm(const float* x, const float* weight, int count, float eps, float* y) {
  float squares = dot_product(x, x, count);
  // An overflow would otherwise scale the row to zeros, which look like a result.
  float factor = squares < kInfinity ? 1 / std::sqrt(squares / count + eps) : std::numeric_limits<float>::quiet_NaN();
  for (int i = 0; i < count; ++i) y[i] = x[i] * factor * weight[i];
}

void rotate_head(const Pass& pass, Projected from, int row, int head, float* to) {
  int size = pass.heads.size, half = size / 2;
  const float *x = from.values + row * from.stride + head * size, *cosines = &pass.rotations[size_t{1} * row * size];
  if (from.norm) {
    rms_norm(x, from.norm + head * size, size, pass.heads.eps, to);
    x = to;
  }
  for (int i = 0; i < half; i += kLanes) {
    Floats a = load(x + i, half - i), b = load(x + half + i, half - i);
    Floats cosine = load(cosines + i, half - i), sine = load(cosines + half + i, half - i);
    store(to + i, a * cosine - b * sine, half - i);
    store(to + half + i, a * sine + b * cosine, half - i);
  }
}

void write_caches(const Pass& pass, std::span<const Cache> caches, Projected keys, Projected values) {
  int size = pass.heads.size, first_row = 0;
  for (size_t index = 0; index < caches.size(); ++index) {
    const Segment& segment = pass.segments[index];
    const Cache& cache = caches[index];
    each_row(segment.rows, 2 * pass.heads.keys * size, [&](int row) {
      thread_local Scratch<float> scratch;
      float* key = scratch.reserve(size);
      for (int head = 0; head < pass.heads.keys; ++head) {
        size_t at = (size_t{1} * head * cache.capacity + segment.start + row) * row_bytes(size, cache.quantized);
        rotate_head(pass, keys, first_row + row, head, key);
        if (cache.quantized) hadamard(key, size);
        write_row(key, size, cache.quantized, cache.keys + at);
        const float* value = values.values + (first_row + row) * values.stride + head * size;
        write_row(value, size, cache.quantized, cache.values + at);
      }
    });
    first_row += segment.rows;
  }
}

}  // namespace edge
