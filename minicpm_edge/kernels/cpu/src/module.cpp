// What Python calls. The kernels trust their arguments, so every shape is checked here, as the graph is built.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include <array>
#include <string>

#include "layer.h"
#include "primitive.h"
#include "sampling.h"
#include "threads.h"

namespace edge {
namespace {

namespace nb = nanobind;
using mx::array;

constexpr int kAny = -1;
// These keep the kernels' 32-bit indices from overflowing.
constexpr int kMaxSide = 1 << 24, kMaxCount = 1 << 30;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("The CPU kernels need ") + what + ".");
}

void require(const array& given, mx::Dtype dtype, std::initializer_list<int> shape, const char* what) {
  auto fits = [](int wanted, int size) { return (wanted == kAny || wanted == size) && size <= kMaxSide; };
  require(given.dtype() == dtype && std::ranges::equal(shape, given.shape(), fits), what);
}

Format format_of(const array& values) {
  mx::Dtype dtype = values.dtype();
  require(dtype == mx::float32 || dtype == mx::float16 || dtype == mx::bfloat16, "floats of 16 or 32 bits");
  return dtype == mx::float32 ? Format::f32 : dtype == mx::float16 ? Format::f16 : Format::bf16;
}

// Each of these has what a kernel reads, and the arrays that its node must wait for and keep alive.
struct BoundMatrix {
  Matrix matrix;
  array tiles;
};

struct BoundLinear {
  std::shared_ptr<const Linear> linear;
  Arrays arrays;
};

struct BoundLayer {
  std::shared_ptr<const Projections> projections;
  Arrays arrays;  // the norms first
  bool has_qk_norm;
};

struct BoundPass {
  std::shared_ptr<const Pass> pass;
};

// The memory is reserved now, so that its address is known, and touched only when the node runs.
BoundMatrix with_tiles(Matrix matrix, Arrays stored, int bits, int group) {
  require(matrix.outputs > 0 && matrix.inputs > 0 && matrix.inputs <= kMaxSide, "a matrix that is not empty");
  constexpr uintptr_t page = 4096;
  size_t bytes = matrix.tiles() * matrix.tile_bytes();
  array memory({static_cast<int>(bytes / kCacheLine + 2), static_cast<int>(kCacheLine)}, mx::uint8, nullptr, {});
  memory.set_data(mx::allocator::malloc(memory.nbytes()));
  memory.set_status(array::Status::available);
  auto address = (reinterpret_cast<uintptr_t>(memory.data<char>()) + kCacheLine - 1) & ~(kCacheLine - 1);
  matrix.data = reinterpret_cast<std::byte*>(address);
  // Huge pages spare a pass most of its misses in the TLB. It is only advice.
  if (bytes > page) madvise(reinterpret_cast<void*>((address + page - 1) & ~(page - 1)), bytes - page, MADV_HUGEPAGE);
  stored.push_back(memory);
  auto fill = [=](const Pointers& in, const Pointers&) {
    fill_tiles(matrix, {in[0], bits ? in[1] : nullptr, bits ? in[2] : nullptr, bits, group});
  };
  return {matrix, launch("FillTiles", std::move(stored), {}, fill, 1)[0]};
}

BoundMatrix dense_matrix(const array& weight) {
  require(weight, weight.dtype(), {kAny, kAny}, "a weight of [outputs, inputs]");
  return with_tiles(Matrix(weight.shape(0), weight.shape(1), format_of(weight)), {weight}, 0, 0);
}

BoundMatrix packed_matrix(const array& weight, const array& scales, const array& biases, int group, int bits) {
  require(bits >= 2 && bits <= 8 && bits != 7, "codes of 2, 3, 4, 5, 6 or 8 bits");
  require(group == 32 || group == 64 || group == 128, "groups of 32, 64 or 128");
  require(scales, scales.dtype(), {kAny, kAny}, "scales of [outputs, groups]");
  int outputs = scales.shape(0), groups = scales.shape(1);
  require(groups <= kMaxSide / group, "narrower rows");
  require(biases, scales.dtype(), {outputs, groups}, "a bias for each scale");
  require(weight, mx::uint32, {outputs, groups * group / 32 * bits}, "a group of codes for each scale");
  Matrix matrix(outputs, groups * group, format_of(scales), bits, group);
  return with_tiles(matrix, {weight, scales, biases}, bits, group);
}

using BoundPart = std::pair<BoundMatrix, std::optional<std::pair<BoundMatrix, BoundMatrix>>>;

BoundLinear make_linear(const std::vector<BoundPart>& parts) {
  require(!parts.empty(), "a matrix");
  Linear linear{{}, parts[0].first.matrix.inputs, 0};
  Arrays arrays;
  for (const auto& [own, adapter] : parts) {
    require(own.matrix.inputs == linear.inputs, "stacked matrices to have the same inputs");
    linear.parts.push_back({own.matrix, {}});
    linear.outputs += own.matrix.outputs;
    arrays.push_back(own.tiles);
    if (adapter) {
      const Matrix &down = adapter->first.matrix, &up = adapter->second.matrix;
      require(down.inputs == linear.inputs && up.inputs == down.outputs && up.outputs == own.matrix.outputs,
              "an adapter of [rank, inputs] and [outputs, rank]");
      linear.parts.back().adapter = {down, up};
      arrays.insert(arrays.end(), {adapter->first.tiles, adapter->second.tiles});
    }
  }
  return {std::make_shared<Linear>(std::move(linear)), arrays};
}

array apply_linear(const BoundLinear& bound, const array& x) {
  require(x, mx::float32, {kAny, bound.linear->inputs}, "float32 rows as wide as the matrix");
  Arrays inputs = bound.arrays;
  inputs.push_back(x);
  auto task = [linear = bound.linear, rows = x.shape(0)](const Pointers& in, const Pointers& out) {
    project(*linear, in.get(in.size() - 1), rows, out.get(0));
  };
  return launch("Project", std::move(inputs), {{{x.shape(0), bound.linear->outputs}}}, task)[0];
}

array matrix_rows(const BoundMatrix& bound, const array& ids) {
  require((ids.dtype() == mx::uint32 || ids.dtype() == mx::int32) && ids.size() <= kMaxSide, "ids of 32 bits");
  mx::Shape shape = ids.shape();
  shape.push_back(bound.matrix.inputs);
  auto task = [matrix = bound.matrix, count = ids.size()](const Pointers& in, const Pointers& out) {
    each_row(count, matrix.inputs,
             [&](size_t row) { read_row(matrix, in.get<uint32_t>(0)[row], out.get(0) + row * matrix.inputs); });
  };
  return launch("Rows", {ids, bound.tiles}, {{shape}}, task)[0];
}

array apply_norm(const array& x, const array& weight, float eps) {
  require(x, mx::float32, {kAny, kAny}, "float32 rows");
  require(weight, mx::float32, {x.shape(1)}, "a float32 weight for each column");
  auto task = [=, rows = x.shape(0), count = x.shape(1)](const Pointers& in, const Pointers& out) {
    norm_rows(in.get(0), in.get(1), rows, count, eps, out.get(0));
  };
  return launch("Norm", {x, weight}, {{x.shape()}}, task)[0];
}

BoundPass make_pass(int queries, int keys, int size, float eps, float theta,
                    const std::vector<std::array<int, 4>>& given, bool causal) {
  require(keys > 0 && queries > 0 && queries % keys == 0 && queries <= 4096, "whole groups of query heads");
  require(size > 0 && size % 2 == 0 && size <= 4096, "heads of an even size");
  std::vector<Segment> segments;
  for (auto [first, start, rows, wanted] : given) {
    require(0 <= first && first <= start && start <= kMaxSide, "a segment that starts within its cache");
    require(0 <= wanted && wanted <= rows && rows <= kMaxSide / static_cast<int>(given.size()), "a segment's rows");
    segments.push_back({first, start, rows, wanted});
  }
  return {std::make_shared<Pass>(Heads{queries, keys, size, eps, theta}, std::move(segments), causal)};
}

// `buffers` has keys and values for each segment, and then the same for each further layer.
std::vector<Cache> check_caches(const Pass& pass, const Arrays& buffers, size_t layers) {
  require(buffers.size() == 2 * layers * pass.segments.size(), "keys and values for each segment");
  std::vector<Cache> caches;
  for (size_t index = 0; index < buffers.size() / 2; ++index) {
    const array& keys = buffers[2 * index];
    const Segment& segment = pass.segments[index % pass.segments.size()];
    bool quantized = keys.dtype() == mx::uint8;
    mx::Dtype dtype = quantized ? mx::uint8 : mx::float32;
    int width = static_cast<int>(row_bytes(pass.heads.size, quantized) / dtype.size());
    require(keys, dtype, {1, pass.heads.keys, kAny, width}, "keys of [1, heads, rows, size]");
    require(buffers[2 * index + 1], dtype, {1, pass.heads.keys, keys.shape(2), width}, "values like the keys");
    require(segment.start + segment.rows <= keys.shape(2), "room in the cache");
    caches.push_back({nullptr, nullptr, keys.shape(2), quantized});
  }
  return caches;
}

// Their buffers are the last of the outputs.
std::vector<Cache> located(std::vector<Cache> caches, const Pointers& outputs) {
  size_t at = outputs.size() - 2 * caches.size();
  for (Cache& cache : caches) cache.keys = outputs.get<std::byte>(at++), cache.values = outputs.get<std::byte>(at++);
  return caches;
}

BoundLayer make_layer(const std::vector<BoundLinear>& linears, const array& input_norm, const array& post_norm,
                      const std::optional<array>& qk_norm) {
  require(linears.size() == 4, "four projections in a layer");
  Projections weights{*linears[0].linear, *linears[1].linear, *linears[2].linear, *linears[3].linear};
  int hidden = weights.qkv.inputs;
  require(weights.o.outputs == hidden && weights.gate_up.inputs == hidden && weights.down.outputs == hidden &&
              weights.gate_up.outputs == 2 * weights.down.inputs,
          "a layer whose matrices fit one another");
  Arrays arrays = {input_norm, post_norm};
  for (const array& norm : arrays) require(norm, mx::float32, {hidden}, "float32 norms of the hidden size");
  if (qk_norm) arrays.push_back(*qk_norm);
  for (const BoundLinear& linear : linears) arrays.insert(arrays.end(), linear.arrays.begin(), linear.arrays.end());
  return {std::make_shared<Projections>(std::move(weights)), arrays, qk_norm.has_value()};
}

Arrays apply_layer(const BoundPass& bound, const BoundLayer& layer, const array& x, const Arrays& buffers,
                   bool wanted_only) {
  const Pass& pass = *bound.pass;
  const Heads& heads = pass.heads;
  const Projections& weights = *layer.projections;
  require(weights.qkv.outputs == (heads.queries + 2 * heads.keys) * heads.size &&
              weights.o.inputs == heads.queries * heads.size,
          "a layer with the heads of the pass");
  require(x, mx::float32, {pass.rows, weights.qkv.inputs}, "a float32 row for each position");
  if (layer.has_qk_norm) {
    require(layer.arrays[2], mx::float32, {heads.queries + heads.keys, 1, heads.size}, "a norm for each head");
  }
  auto task = [pass = bound.pass, weights = layer.projections, has_qk_norm = layer.has_qk_norm, wanted_only,
               x_at = layer.arrays.size(),
               caches = check_caches(pass, buffers, 1)](const Pointers& in, const Pointers& out) {
    Norms norms{in.get(0), in.get(1), has_qk_norm ? in.get(2) : nullptr};
    run_layer(*pass, located(caches, out), *weights, norms, in.get(x_at), wanted_only, out.get(0));
  };
  Arrays inputs = layer.arrays;
  inputs.push_back(x);
  inputs.insert(inputs.end(), buffers.begin(), buffers.end());
  return launch("Layer", std::move(inputs), {{{wanted_only ? pass.wanted : pass.rows, x.shape(1)}}}, task,
                buffers.size());
}

// A row of `projected` has the keys of every layer, and then their values.
Arrays write_context(const BoundPass& bound, const array& projected, const array& norm, const Arrays& buffers) {
  const Pass& pass = *bound.pass;
  require(norm, mx::float32, {kAny, 1, pass.heads.size}, "a norm for each head");
  require(norm.size() <= kMaxSide && norm.shape(0) % pass.heads.keys == 0, "the same heads in each layer");
  int layers = norm.shape(0) / pass.heads.keys;
  require(layers > 0 && !pass.segments.empty(), "a cache to write");
  require(projected, mx::float32, {pass.rows, 2 * static_cast<int>(norm.size())}, "keys and values for each position");
  auto task = [pass = bound.pass, layers, shapes = check_caches(pass, buffers, layers)](const Pointers& in,
                                                                                        const Pointers& out) {
    std::vector<Cache> caches = located(shapes, out);
    size_t width = pass->heads.keys * pass->heads.size, stride = 2 * layers * width, count = pass->segments.size();
    for (int layer = 0; layer < layers; ++layer) {
      const float* keys = in.get(0) + layer * width;
      write_caches(*pass, std::span(caches).subspan(layer * count, count), {keys, stride, in.get(1) + layer * width},
                   {keys + stride / 2, stride});
    }
  };
  Arrays inputs = {projected, norm};
  inputs.insert(inputs.end(), buffers.begin(), buffers.end());
  return launch("WriteContext", std::move(inputs), {}, task, buffers.size());
}

array draw_gumbel(const array& key, int rows, int width) {
  require(key, mx::uint32, {2}, "a key of two words");
  require(rows > 0 && width > 0 && rows <= kMaxCount / width, "less noise at once");
  auto task = [=](const Pointers& in, const Pointers& out) { gumbel(in.get<uint32_t>(0), rows * width, out.get(0)); };
  return launch("Gumbel", {key}, {{{rows, width}}}, task)[0];
}

// A [rows, 1] of values or a [rows] of tokens, from inputs that all have the shape of the first.
template <class T, class Find>
array for_each_row(const char* name, const Arrays& inputs, Find find) {
  require(inputs[0], mx::float32, {kAny, kAny}, "float32 logits of [rows, vocabulary]");
  int rows = inputs[0].shape(0), width = inputs[0].shape(1);
  require(width > 0, "a vocabulary");
  require(inputs.back(), mx::float32, {rows, width}, "noise for each logit");
  auto task = [=](const Pointers& in, const Pointers& out) {
    each_row(rows, width, [&](size_t row) {
      out.get<T>(0)[row] = find(in.get(0) + row * width, in.get(in.size() - 1) + row * width, width);
    });
  };
  return launch(name, inputs, {std::is_same_v<T, float> ? Output{{rows, 1}} : Output{{rows}, mx::uint32}}, task)[0];
}

array find_peaks(const array& logits) {
  return for_each_row<float>("Peaks", {logits}, [](const float* row, const float*, int n) { return peak_of(row, n); });
}

array find_best(const array& logits) {
  return for_each_row<uint32_t>("Argmax", {logits},
                                [](const float* row, const float*, int n) { return argmax(row, n); });
}

array draw_tokens(const array& logits, const array& noise, float temperature, int top_k, float top_p, float min_p) {
  require(temperature > 0 && top_k >= 0 && min_p >= 0 && min_p <= 1, "filters within their ranges");
  return for_each_row<uint32_t>("Sample", {logits, noise}, [=](const float* row, const float* own_noise, int n) {
    return sample(row, own_noise, n, {temperature, top_k, top_p, min_p});
  });
}

Arrays find_chains(const BoundMatrix& w1, const BoundMatrix& w2, const array& logits, const std::optional<array>& noise,
                   const std::vector<uint32_t>& anchors, int width) {
  MarkovHead head{w1.matrix, w2.matrix};
  require(head.w1.inputs == head.w2.inputs, "a Markov head of one rank");
  require(logits, mx::float32, {kAny, head.w2.outputs}, "float32 logits for the Markov head's vocabulary");
  int rows = logits.shape(0);
  require(!anchors.empty() && rows % anchors.size() == 0, "a block of rows for each anchor");
  require(width > 0 && width <= head.w2.outputs, "no more candidates than tokens");
  require(noise.value_or(logits), mx::float32, {rows, head.w2.outputs}, "noise for each logit");
  auto task = [=, noisy = noise.has_value()](const Pointers& in, const Pointers& out) {
    draft_chains(head, in.get(0), noisy ? in.get(1) : nullptr, anchors, rows / anchors.size(), width,
                 {out.get<uint32_t>(0), out.get(1), out.get(2)});
  };
  return launch("DraftChains", {logits, noise.value_or(logits), w1.tiles, w2.tiles},
                {{{rows, width}, mx::uint32}, {{rows, 1, width}}, {{rows, 1, head.w1.inputs}}}, task);
}

}  // namespace

NB_MODULE(edge_kernels, module) {
  // Engines may be alive when the interpreter exits.
  nb::set_leak_warnings(false);
  module.attr("INSTRUCTIONS") = kInstructions;
  module.def("set_threads", set_threads, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<BoundMatrix>(module, "Matrix").def("rows", matrix_rows);
  nb::class_<BoundLinear>(module, "Linear").def_ro("arrays", &BoundLinear::arrays).def("__call__", apply_linear);
  nb::class_<BoundLayer>(module, "Layer").def_ro("arrays", &BoundLayer::arrays);
  nb::class_<BoundPass>(module, "Pass").def("layer", apply_layer).def("write_context", write_context);
  module.def("dense_matrix", dense_matrix).def("packed_matrix", packed_matrix).def("linear", make_linear);
  module.def("layer", make_layer, nb::arg(), nb::arg(), nb::arg(), nb::arg().none()).def("begin_pass", make_pass);
  module.def("rms_norm", apply_norm).def("gumbel", draw_gumbel);
  module.def("peaks", find_peaks).def("argmax", find_best).def("sample", draw_tokens);
  module.def("draft_chains", find_chains, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
}

}  // namespace edge
