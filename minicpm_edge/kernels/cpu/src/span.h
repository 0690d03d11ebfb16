// Attention of one vector of queries to one span of keys.
//
// Each lane is a query, and a key's features are broadcast to all lanes. So the cache's rows are multiplied as they are
// stored, every sum stays in a register, and the softmax never crosses lanes.
#pragma once

#include <numeric>

#include "cache.h"
#include "dots.h"
#include "threads.h"

namespace edge {

constexpr int kSpan = 256;
// The keys, or the values' features, that are multiplied at once.
constexpr int kSums = 8;
// The softmax's weights are quantized in groups of this many keys.
constexpr int kWeightGroup = 64;

// Some rows of one head of a cache.
struct Rows {
  const std::byte* data;
  size_t stride;
  int count;

  const std::byte* operator[](int row) const { return data + std::min(row, count - 1) * stride; }
  float scale(int row) const { return read<float>((*this)[row] + stride - sizeof(float)); }
};

// How a vector of quantized numbers is read: (dot product - zero) * scale.
struct Scaling {
  Floats scale;
  Ints zero;  // the dot product with a row of zeros
};

// From [count] vectors to [count / 4] vectors of quads, within the limit of dots.h. `count` is a multiple of 8.
template <bool Signed>
Scaling quantize(const Floats* x, int count, Words* quads) {
  Words largest = {};  // As bits, so that a NaN wins.
  for (int i = 0; i < count; i += i % 4 ? 6 : 2) {
    if constexpr (Signed) {
      Floats positive = {}, negative = {};
      for (int n : {0, 1, 4, 5}) positive += larger(Floats{}, x[i + n]), negative += larger(Floats{}, -x[i + n]);
      largest = larger(largest, larger(Words(positive), Words(negative)));
    } else {
      largest = larger(largest, Words((x[i] + x[i + 1]) + (x[i + 4] + x[i + 5])));
    }
  }
  Floats scale = Floats(largest) < 1e-30f ? Floats{} : Floats(largest) * (1 / kSteps);
  Floats inverse = scale > 0 ? 1 / scale : Floats{};
  Words zeros = Words{} + kZeroCode * 0x01010101u;
  Dots<8> zero;
  for (int eight = 0; eight < count / 8; ++eight, x += 8, quads += 2) {
    Words packed[2] = {};
    for (int n = 0; n < 8; ++n) packed[n / 4] |= (Words(fma(x[n], inverse, splat(kRounder))) & 0xff) << n % 4 * 8;
    zero.add(zeros, quads[0] = packed[0], zeros, quads[1] = packed[1]);
  }
  return {scale, zero.total()};
}

// sums[n] = the sum over i of rows[n][i * step] * x[i]. `step` is in bytes.
inline void multiply_rows(const std::byte* const (&rows)[kSums], size_t step, const Floats* x, int depth,
                          Floats* sums) {
  Floats own[kSums] = {};
  for (size_t at = 0; depth--; at += step, ++x) {
    for (int n = 0; n < kSums; ++n) own[n] = fma(splat(read<float>(rows[n] + at)), *x, own[n]);
  }
  std::copy_n(own, kSums, sums);
}

// The same for quads. `depth` is even.
inline void multiply_rows(const std::byte* const (&rows)[kSums], size_t step, const Words* x, int depth, Ints* sums) {
  Dots<8> own[kSums];
  for (size_t at = 0; depth; depth -= 2, at += 2 * step, x += 2) {
    for (int n = 0; n < kSums; ++n)
      own[n].add(in_every_lane(rows[n] + at), x[0], in_every_lane(rows[n] + at + step), x[1]);
  }
  for (int n = 0; n < kSums; ++n) sums[n] = own[n].total();
}

inline void prefetch(const std::byte* at, size_t bytes) {
  for (size_t line = 0; line < bytes; line += kCacheLine) __builtin_prefetch(at + line, 0, 2);
}

// A vector of queries: [padded size] features, and for a quantized cache the same as quads.
struct Queries {
  Floats* features;
  Words* quads;
  Scaling scaling;
};

// Fills [keys.count] scores, rounded up to whole sums. It calls `meanwhile(key)` before each.
template <bool Quantized>
void score_keys(const Queries& queries, const Rows& keys, int size, Floats* scores, auto meanwhile) {
  for (int key = 0; key < keys.count; key += kSums) {
    meanwhile(key);
    const std::byte* rows[kSums];
    for (int n = 0; n < kSums; ++n) rows[n] = keys[key + n];
    if constexpr (Quantized) {
      Ints sums[kSums];
      multiply_rows(rows, 4, queries.quads, padded_size(size) / 4, sums);
      for (int n = 0; n < kSums; ++n) {
        Floats whole = __builtin_convertvector(sums[n] - queries.scaling.zero, Floats);
        scores[key + n] = whole * queries.scaling.scale * read<float>(rows[n] + padded_size(size));
      }
    } else {
      multiply_rows(rows, sizeof(float), queries.features, size, scores + key);
    }
  }
}

// Replaces scores with exp(score - peak), and with 0 from each lane's `seen` on. `total` is their sum.
template <bool Quantized>
void exponentiate(Floats* scores, int count, Ints seen, Floats& peak, Floats& total) {
  for (int key = std::max(0, -max_of(-seen)); key < count; ++key) scores[key] = key < seen ? scores[key] : -kInfinity;
  Floats peaks[kSums], sum = {};  // Several, so that no comparison waits for the one before it.
  std::fill_n(peaks, kSums, splat(std::numeric_limits<float>::lowest()));
  for (int key = 0; key < count; key += kSums) {
    for (int n = 0; n < kSums; ++n) peaks[n] = larger(peaks[n], scores[key + n]);
  }
  Floats highest = std::accumulate(peaks + 1, peaks + kSums, peaks[0], larger);
  for (int key = 0; key < count; ++key) {
    sum += scores[key] = Quantized ? rough_exp(scores[key] - highest) : exp(scores[key] - highest);
  }
  peak = highest, total = sum;
}

// Fills [padded size] sums of the values, by these weights.
inline void sum_values(const Floats* weights, const Rows& values, int size, Floats* sums, auto meanwhile) {
  for (int i = 0; i < size; i += kSums) {
    meanwhile(i);
    const std::byte* columns[kSums];
    for (int n = 0; n < kSums; ++n) columns[n] = values.data + std::min(i + n, size - 1) * sizeof(float);
    multiply_rows(columns, values.stride, weights, values.count, sums + i);
  }
}

// A dot product takes four keys at once, so quantized values are first laid out as [keys / 4][padded size] quads.
inline void interleave_values(const Rows& values, int size, std::byte* __restrict to) {
  for (int key = 0, padded = padded_size(size); key < padded_size(values.count); key += 4, to += 4 * padded) {
    const std::byte *a = values[key], *b = values[key + 1], *c = values[key + 2], *d = values[key + 3];
    for (int i = 0; i < padded; ++i) to[4 * i] = a[i], to[4 * i + 1] = b[i], to[4 * i + 2] = c[i], to[4 * i + 3] = d[i];
  }
}

// The same as `sum_values`, for interleaved values. It overwrites the weights.
inline void sum_quantized_values(Floats* weights, const Rows& values, const std::byte* interleaved, int size,
                                 Floats* sums, auto meanwhile) {
  int count = padded_size(values.count), padded = padded_size(size);
  for (int key = 0; key < count; ++key) weights[key] *= values.scale(key);
  Words quads[kSpan / 4];
  Scaling scalings[kSpan / kWeightGroup];
  for (int key = 0; key < count; key += kWeightGroup) {
    scalings[key / kWeightGroup] = quantize<false>(weights + key, std::min(kWeightGroup, count - key), quads + key / 4);
  }
  for (int i = 0; i < padded; i += kSums) {
    meanwhile(i);
    for (int key = 0; key < count; key += kWeightGroup) {
      const std::byte* columns[kSums];
      for (int n = 0; n < kSums; ++n) columns[n] = interleaved + key * padded + 4 * (i + n);
      Ints whole[kSums];
      multiply_rows(columns, 4 * padded, quads + key / 4, std::min(kWeightGroup, count - key) / 4, whole);
      auto [scale, zero] = scalings[key / kWeightGroup];
      for (int n = 0; n < kSums; ++n) {
        sums[i + n] = fma(__builtin_convertvector(whole[n] - zero, Floats), scale, key ? sums[i + n] : Floats{});
      }
    }
  }
}

}  // namespace edge
