#include "sampling.h"

#include <cmath>
#include <functional>

#include "threads.h"

namespace edge {
namespace {

// Threefry-2x32 with 20 rounds (Salmon and others, 2011), which is MLX's generator.
void threefry(const uint32_t key[2], Words& a, Words& b) {
  constexpr int rotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t schedule[3] = {key[0], key[1], key[0] ^ key[1] ^ 0x1bd11bda};
#pragma GCC unroll 21
  for (uint32_t round = 0; round <= 20; ++round) {
    if (round % 4 == 0) {
      a += schedule[round / 4 % 3];
      b += schedule[(round / 4 + 1) % 3] + round / 4;
    }
    if (round < 20) {
      a += b;
      b = (b << rotations[round % 8] | b >> (32 - rotations[round % 8])) ^ a;
    }
  }
}

Floats gumbel_of(Words bits) {
  Floats uniform = __builtin_convertvector(bits, Floats) * 0x1p-32f;
  return bits == 0 ? splat(-10) : -log(-log(uniform < 1 ? uniform : splat(1 - 0x1p-24f)));
}

// Each lane's largest value so far, and where it first came.
struct Best {
  Floats values = splat(-kInfinity);
  Ints places = {};

  void offer(Floats others, int first) {
    Ints better = others > values;
    places = better ? lane_numbers() + first : places;
    values = better ? others : values;
  }

  uint32_t place() const {
    return -max_of(values == max_of(values) ? -places : Ints{} - std::numeric_limits<int32_t>::max());
  }
};

// Calls `use(values, first)` for each vector. What lies past the end is minus infinity.
template <class Use>
void each_vector(const float* values, int count, Use use) {
  int first = 0;
  for (; first + kLanes <= count; first += kLanes) use(load(values + first), first);
  if (first < count) use(load(values + first, count - first, -kInfinity), first);
}

float kth_largest(const float* values, int count, int k) {
  std::vector<float> largest(k);
  std::partial_sort_copy(values, values + count, largest.begin(), largest.end(), std::greater{});
  return largest.back();
}

}  // namespace

void gumbel(const uint32_t key[2], int count, float* noise) {
  // A counter's two words give one value in each half of the array.
  constexpr int chunk = 4096;
  int half = count - count / 2;
  parallel(ceil_div(half, chunk), [&](int task) {
    for (int i = task * chunk; i < std::min(half, (task + 1) * chunk); i += kLanes) {
      Ints first = lane_numbers() + i;
      Words a = Words(first), b = Words(first + half < count ? first + half : Ints{});
      threefry(key, a, b);
      store(noise + i, gumbel_of(a), half - i);
      store(noise + half + i, gumbel_of(b), count - half - i);
    }
  });
}

float peak_of(const float* values, int count) {
  Floats peaks = splat(-kInfinity);
  Ints sizes = {};
  each_vector(values, count, [&](Floats some, int) {
    peaks = larger(peaks, some);
    sizes = larger(sizes, Ints(some) & 0x7fffffff);
  });
  return max_of(sizes) > std::bit_cast<int32_t>(kInfinity) ? std::numeric_limits<float>::quiet_NaN() : max_of(peaks);
}

uint32_t argmax(const float* values, int count) {
  Best best;
  each_vector(values, count, [&](Floats some, int first) { best.offer(some, first); });
  return best.place();
}

// Top-p needs no sort. If the tokens likelier than the best one already add up to p, that token and all less likely
// ones are outside the nucleus, and the search continues among the likelier ones.
uint32_t sample(const float* logits, const float* noise, int count, Filters filters) {
  float peak = peak_of(logits, count), inverse = 1 / filters.temperature;
  if (!std::isfinite(peak)) return 0;
  float last_of_k = filters.top_k && filters.top_k < count ? kth_largest(logits, count, filters.top_k) : -kInfinity;
  float least = std::max(last_of_k, peak + filters.temperature * std::log(filters.min_p));
  while (true) {
    Best best;
    each_vector(logits, count, [&](Floats some, int first) {
      best.offer(some >= least ? (some - peak) * inverse + load(noise + first, count - first) : splat(-kInfinity),
                 first);
    });
    uint32_t token = best.place();
    float own = logits[token];
    if (filters.top_p >= 1 || own == peak || own < least) return token;
    Floats all = {}, above = {};
    each_vector(logits, count, [&](Floats some, int) {
      Floats weights = some >= last_of_k ? exp((some - peak) * inverse) : Floats{};
      all += weights;
      above += some > own ? weights : Floats{};
    });
    if (sum_of(above) < filters.top_p * sum_of(all)) return token;
    least = std::nextafter(own, kInfinity);
  }
}

void draft_chains(const MarkovHead& head, const float* logits, const float* noise, const std::vector<uint32_t>& anchors,
                  int block, int width, Chains chains) {
  int vocabulary = head.w2.outputs, rank = head.w2.inputs, rows = anchors.size() * block;
  thread_local Scratch<float> scratch;
  float* following = scratch.reserve(size_t{1} * rows * width * rank);
  parallel(rows, [&](size_t row) {
    // Candidate n is the best of the tokens n, n + width, n + 2 * width and so on.
    uint32_t* candidates = chains.candidates + row * width;
    float* scores = chains.scores + row * width;
    for (int n = 0; n < width; ++n) candidates[n] = n, scores[n] = -kInfinity;
    for (int first = 0; first < vocabulary; first += width) {
      size_t at = row * vocabulary + first;
      for (int n = 0, count = std::min(width, vocabulary - first); n < count; n += kLanes) {
        Floats some = load(logits + at + n, count - n, -kInfinity), best = load(scores + n, width - n);
        if (noise) some += load(noise + at + n, count - n);
        auto* places = reinterpret_cast<float*>(candidates + n);
        store(places, some > best ? Floats(lane_numbers() + first + n) : load(places, width - n), width - n);
        store(scores + n, larger(some, best), width - n);
      }
    }
    for (int n = 0; n < width; ++n) read_row(head.w2, candidates[n], following + (row * width + n) * rank);
  });
  parallel(anchors.size(), [&](size_t chain) {
    uint32_t token = anchors[chain];
    for (size_t row = chain * block; row < (chain + 1) * block; ++row) {
      float *previous = chains.previous + row * rank, *scores = chains.scores + row * width;
      read_row(head.w1, token, previous);
      for (int n = 0; n < width; ++n) scores[n] += dot_product(previous, following + (row * width + n) * rank, rank);
      uint32_t best = argmax(scores, width);
      float peak = scores[best];
      for (int n = 0; n < width; ++n) scores[n] -= peak;
      token = chains.candidates[row * width + best];
    }
  });
}

}  // namespace edge
