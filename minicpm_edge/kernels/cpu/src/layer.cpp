#include "layer.h"

#include "threads.h"

namespace edge {
namespace {

// [rows][gates, then ups] to [rows][count]
void swiglu(const float* x, int rows, int count, float* y) {
  each_row(rows, count, [&](int row) {
    const float* gates = x + size_t{2} * row * count;
    for (int i = 0; i < count; i += kLanes) {
      Floats gate = load(gates + i, count - i), up = load(gates + count + i, count - i);
      store(y + size_t{1} * row * count + i, gate / (1 + exp(-gate)) * up, count - i);
    }
  });
}

}  // namespace

void norm_rows(const float* x, const float* weight, int rows, int count, float eps, float* y) {
  each_row(rows, count, [&](size_t row) { rms_norm(x + row * count, weight, count, eps, y + row * count); });
}

void run_layer(const Pass& pass, std::span<const Cache> caches, const Projections& weights, const Norms& norms,
               const float* x, bool wanted_only, float* y) {
  const Heads& heads = pass.heads;
  size_t hidden = weights.qkv.inputs, stride = weights.qkv.outputs, rows = pass.rows;
  thread_local Scratch<float> inputs_scratch, outputs_scratch;
  float* inputs = inputs_scratch.reserve(rows * std::max({weights.qkv.inputs, weights.o.inputs, weights.down.inputs}));
  float* outputs = outputs_scratch.reserve(rows * std::max(weights.qkv.outputs, weights.gate_up.outputs));

  norm_rows(x, norms.input, rows, hidden, heads.eps, inputs);
  project(weights.qkv, inputs, rows, outputs);
  int keys = heads.queries * heads.size, values = keys + heads.keys * heads.size;
  write_caches(pass, caches, {outputs + keys, stride, norms.qk ? norms.qk + keys : nullptr},
               {outputs + values, stride});
  attend(pass, caches, {outputs, stride, norms.qk}, wanted_only, inputs);

  rows = 0;
  for (const Segment& segment : pass.segments) {
    int kept = wanted_only ? segment.wanted : segment.rows;
    x += segment.rows * hidden;
    std::copy(x - kept * hidden, x, y + rows * hidden);
    rows += kept;
  }
  project(weights.o, inputs, rows, y, Into::add);

  norm_rows(y, norms.post_attention, rows, hidden, heads.eps, inputs);
  project(weights.gate_up, inputs, rows, outputs);
  swiglu(outputs, rows, weights.down.inputs, inputs);
  project(weights.down, inputs, rows, y, Into::add);
}

}  // namespace edge
