// Runs every kernel on seeded values of odd shapes, with no MLX, and prints each result as a line of numbers.
// So it can be built with a sanitizer, or for another CPU. Each buffer has just the size that it needs.
#include <cstdio>
#include <deque>
#include <random>

#include "layer.h"
#include "sampling.h"
#include "threads.h"

using namespace edge;

namespace {

std::mt19937 random_bits;
std::deque<std::vector<std::byte>> memory;

std::vector<float> values(size_t count, float spread = 1) {
  std::vector<float> drawn(count);
  for (float& value : drawn) value = (static_cast<int>(random_bits() % 2001) - 1000) * spread / 1000;
  return drawn;
}

const void* stored_as(Format format, const std::vector<float>& floats) {
  std::byte* to = memory.emplace_back(floats.size() * size_of(format)).data();
  for (size_t i = 0; i < floats.size(); ++i) {
    if (format == Format::f32) write(to + 4 * i, floats[i]);
    if (format == Format::f16) write(to + 2 * i, to_half(splat(floats[i]))[0]);
    if (format == Format::bf16) write(to + 2 * i, static_cast<uint16_t>(std::bit_cast<uint32_t>(floats[i]) >> 16));
  }
  return to;
}

Matrix matrix(int outputs, int inputs, Format format, int bits, int group = 64) {
  Matrix made(outputs, inputs, format, bits, group);
  made.data = memory.emplace_back(made.tiles() * made.tile_bytes()).data();
  StoredMatrix stored{nullptr, nullptr, nullptr, bits, group};
  if (bits) {
    std::vector<std::byte>& codes = memory.emplace_back(outputs * inputs * bits / 8);
    for (std::byte& code : codes) code = static_cast<std::byte>(random_bits());
    stored.weight = codes.data();
    stored.scales = stored_as(format, values(outputs * inputs / group, 0.2f / (1 << bits)));
    stored.biases = stored_as(format, values(outputs * inputs / group, 0.1f));
  } else {
    stored.weight = stored_as(format, values(outputs * inputs, 0.2f));
  }
  fill_tiles(made, stored);
  return made;
}

Linear linear(Matrix only) { return {{{only, {}}}, only.inputs, only.outputs}; }

template <class T>
void print(const char* name, const std::vector<T>& results) {
  std::printf("%s", name);
  for (T result : results) std::printf(" %.9g", static_cast<double>(result));
  std::printf("\n");
}

void products() {
  for (int bits : {0, 2, 3, 4, 5, 6, 8}) {
    for (int rows : {1, 7, 131}) {
      int group = 32 << (bits + rows) % 3, inputs = bits ? 3 * group : 77, outputs = 35 + rows % 40;
      Linear weights = linear(matrix(outputs, inputs, static_cast<Format>(random_bits() % 3), bits, group));
      weights.parts[0].adapter = {matrix(3, inputs, Format::f32, 0), matrix(outputs, 3, Format::bf16, 0)};
      std::vector<float> y(rows * outputs), row(inputs);
      project(weights, values(rows * inputs).data(), rows, y.data());
      print("product", y);
      read_row(weights.parts[0].matrix, outputs - 1, row.data());
      print("row", row);
    }
  }
}

Cache full_cache(Heads heads, int capacity, bool quantized) {
  auto buffer = [&] { return memory.emplace_back(heads.keys * capacity * row_bytes(heads.size, quantized)).data(); };
  Cache cache{buffer(), buffer(), capacity, quantized};
  size_t stride = heads.keys * heads.size;
  std::vector<float> keys = values(capacity * stride), others = values(capacity * stride);
  write_caches(Pass(heads, {{0, 0, capacity, 0}}, true), {&cache, 1}, {keys.data(), stride}, {others.data(), stride});
  return cache;
}

void layer(Heads heads, int bits, bool causal) {
  int hidden = 64, inner = 192, capacity = 310, all_heads = heads.queries + 2 * heads.keys;
  Projections weights{linear(matrix(all_heads * heads.size, hidden, Format::bf16, bits)),
                      linear(matrix(hidden, heads.queries * heads.size, Format::bf16, bits)),
                      linear(matrix(2 * inner, hidden, Format::bf16, bits)),
                      linear(matrix(hidden, inner, Format::bf16, bits))};
  Pass pass(heads, {{0, 0, 141, 1}, {3, 303, 7, 7}, {0, 128, 1, 0}}, causal);
  std::vector<Cache> caches;
  for (size_t n = 0; n < pass.segments.size(); ++n) caches.push_back(full_cache(heads, capacity, bits));
  std::vector<float> norm = values(hidden), qk = values((heads.queries + heads.keys) * heads.size);
  std::vector<float> y((causal ? pass.wanted : pass.rows) * hidden);
  Norms norms{norm.data(), norm.data(), causal ? nullptr : qk.data()};
  run_layer(pass, caches, weights, norms, values(pass.rows * hidden).data(), causal, y.data());
  print(bits ? "packed-layer" : "layer", y);
}

void choices() {
  int vocabulary = 9001, block = 3, width = 21, rank = 64, rows = 2 * block;
  uint32_t key[2] = {5, 6};
  std::vector<float> noise(rows * vocabulary), logits = values(rows * vocabulary, 8);
  gumbel(key, noise.size(), noise.data());
  print("noise", noise);
  std::vector<uint32_t> tokens = {argmax(logits.data(), vocabulary)}, candidates(rows * width);
  for (Filters filters : {Filters{1, 0, 1, 0}, {2, 0, 0.1f, 0}, {0.7f, 40, 0.9f, 0.05f}}) {
    tokens.push_back(sample(logits.data(), noise.data(), vocabulary, filters));
  }
  print("tokens", tokens);
  MarkovHead head{matrix(vocabulary, rank, Format::f16, 4), matrix(vocabulary, rank, Format::bf16, 0)};
  std::vector<float> scores(rows * width), previous(rows * rank);
  draft_chains(head, logits.data(), noise.data(), {1, 9000}, block, width,
               {candidates.data(), scores.data(), previous.data()});
  print("tokens", candidates);
  print("scores", scores);
}

}  // namespace

int main() {
  std::printf("%s\n", kInstructions);
  // More threads than cores, and a change in their number, give the sanitizer more orders to see.
  for (int threads : {5, 2}) {
    set_threads(threads);
    products();
    for (bool causal : {true, false}) {
      layer({3, 1, 22, 1e-6f, 1e4f}, 0, causal);
      layer({4, 2, 32, 1e-6f, 5e6f}, causal ? 8 : 4, causal);
    }
    choices();
  }
}
