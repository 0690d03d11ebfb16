// Rows times a matrix. For dense weights the rows stay float32. For packed ones they are quantized to 8 bits by group.
#include "dots.h"
#include "rounding.h"
#include "threads.h"
#include "tile.h"

namespace edge {
namespace {

// A task's sums stay in the first-level cache.
constexpr int kTaskRows = 128;

struct Unrounded {
  float values[kMaxGroup];
};

void prepare(const float* x, int count, Unrounded& to) { std::copy_n(x, count, to.values); }

struct Block {
  Floats scales[2], biases[2];
  const std::byte* words;
  int group;

  // Four codes for each output, one to a byte.
  template <int Bits>
  Words codes(size_t quad, int half) const {
    Words word = read<Words>(words + (quad / (8 / Bits) * 2 + half) * sizeof(Words));
    return Bits == 8 ? word : word >> static_cast<int>(quad % 2 * 4) & 0x0f0f0f0f;
  }
};

template <int Rows, int Bits>
void add_block(const Block& block, const Rounded* x, float* sums) {
  Dots<Bits> dots[Rows][2];
  for (size_t eight = 0, eights = block.group / 8; eight < eights; ++eight) {
    prefetch_ahead(block.words + eight * kTile * Bits, kTile * Bits);
    size_t a = 2 * eight, b = a + 1;
    Words codes[2][2] = {{block.codes<Bits>(a, 0), block.codes<Bits>(b, 0)},
                         {block.codes<Bits>(a, 1), block.codes<Bits>(b, 1)}};
    for (int row = 0; row < Rows; ++row) {
      Words of_a = in_every_lane(x[row].codes + 4 * a), of_b = in_every_lane(x[row].codes + 4 * b);
      for (int half = 0; half < 2; ++half) dots[row][half].add(codes[half][0], of_a, codes[half][1], of_b);
    }
  }
  for (int row = 0; row < Rows; ++row) {
    for (int half = 0; half < 2; ++half) {
      Dots<Bits> high;
      high.add(block.codes<Bits>(x[row].outlier_quad, half), in_every_lane(x[row].high_codes));
      Ints whole = dots[row][half].total() + (high.total() << kOutlierBits);
      if constexpr (kCodeOffset != 0) whole += kCodeOffset * static_cast<int>(x[row].sum);
      Floats total = __builtin_convertvector(whole, Floats);
      Floats unscaled = fma(total, block.scales[half], block.biases[half] * x[row].sum);
      float* sum = sums + row * kTile + half * kLanes;
      store(sum, fma(unscaled, splat(x[row].scale), load(sum)));
    }
  }
}

// `x` is [groups][rows].
void add_tile(const Matrix& matrix, int tile, const Rounded* x, int rows, float* sums) {
  const std::byte* at = matrix.tile(tile);
  for (int groups = matrix.groups(); groups--; at += matrix.block_bytes(), x += rows) {
    prefetch_ahead(at, matrix.header_bytes());
    Block block;
    block.words = at + matrix.header_bytes();
    block.group = matrix.group;
    with_type(matrix.format, [&]<class T>(T) {
      for (int half = 0; half < 2; ++half) {
        block.scales[half] = load(reinterpret_cast<const T*>(at) + half * kLanes);
        block.biases[half] = load(reinterpret_cast<const T*>(at) + kTile + half * kLanes);
      }
    });
    with_constant<4, 8>(matrix.bits, [&](auto bits) {
      in_runs(rows, [&](auto run, int row) { add_block<run, bits>(block, x + row, sums + row * kTile); });
    });
  }
}

void add_tile(const Matrix& matrix, int tile, const Unrounded* x, int rows, float* sums) {
  with_type(matrix.format, [&]<class T>(T) {
    auto* weights = reinterpret_cast<const T*>(matrix.tile(tile));
    for (int first = 0; first < matrix.inputs; first += kMaxGroup, x += rows) {
      int depth = std::min(kMaxGroup, matrix.inputs - first);
      in_runs(rows, [&](auto run, int row) {
        add_product<run, true>(x[row].values, kMaxGroup, weights + first * kTile, depth, sums + row * kTile, kTile);
      });
    }
  });
}

template <class Group>
void multiply(const Matrix& matrix, const float* x, int rows, float* y, size_t y_stride, Into into) {
  thread_local Scratch<Group> scratch;
  Group* groups = scratch.reserve(size_t{1} * rows * matrix.groups());
  each_row(rows, matrix.inputs, [&](int row) {
    for (int group = 0, first = 0; first < matrix.inputs; ++group, first += matrix.group) {
      int count = std::min(matrix.group, matrix.inputs - first);
      prepare(x + size_t{1} * row * matrix.inputs + first, count, groups[group * rows + row]);
    }
  });
  parallel(matrix.tiles(), [&](int tile) {
    alignas(kCacheLine) float sums[kTaskRows * kTile];
    std::fill_n(sums, rows * kTile, 0.f);
    add_tile(matrix, tile, groups, rows, sums);
    for (int row = 0; row < rows; ++row) {
      for (int lane = 0, left = matrix.outputs - tile * kTile; lane < kTile && lane < left; lane += kLanes) {
        float* to = y + row * y_stride + tile * kTile + lane;
        Floats sum = load(sums + row * kTile + lane);
        store(to, into == Into::add ? sum + load(to, left - lane) : sum, left - lane);
      }
    }
  });
}

void multiply(const Matrix& matrix, const float* x, int rows, float* y, size_t y_stride, Into into) {
  (matrix.bits ? multiply<Rounded> : multiply<Unrounded>)(matrix, x, rows, y, y_stride, into);
}

}  // namespace

void project(const Linear& linear, const float* x, int rows, float* y, Into into) {
  thread_local Scratch<float> scratch;
  for (int first = 0; first < rows; first += kTaskRows) {
    int count = std::min(kTaskRows, rows - first);
    const float* from = x + size_t{1} * first * linear.inputs;
    float* to = y + size_t{1} * first * linear.outputs;
    for (const auto& [matrix, adapter] : linear.parts) {
      multiply(matrix, from, count, to, linear.outputs, into);
      if (adapter) {
        float* narrow = scratch.reserve(count * adapter->down.outputs);
        multiply(adapter->down, from, count, narrow, adapter->down.outputs, Into::replace);
        multiply(adapter->up, narrow, count, to, linear.outputs, Into::add);
      }
      to += matrix.outputs;
    }
  }
}

}  // namespace edge
