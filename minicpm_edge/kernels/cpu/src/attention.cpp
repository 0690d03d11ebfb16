// The keys are cut into spans at fixed positions. Each span has a softmax of its own, and they are joined in order.
// So a long context is shared among all threads, and a row gets the same bits in any pass.
#include "attention.h"

#include <cmath>

#include "threads.h"
#include "tile.h"

namespace edge {
namespace {

constexpr int kSpan = 128;
// Queries that share one reading of the keys.
constexpr int kBundleQueries = 64;
// Spans wait in memory until they are joined, so only about this many are worked on at once.
constexpr size_t kWaveSpans = 128;

// Some rows of one segment, in all the query heads of one key head.
struct Bundle {
  const Cache* cache;
  int head, row, rows, attended_row;
  int first, end, step;  // row i sees the keys from `first` to `end + i * step`
  size_t first_span;     // among those of its wave

  int seen(int own_row) const { return end + own_row * step - first; }
};

struct Span {
  int bundle, index;
};

// A query's result for one span: its weighted values, padded to whole tiles, and then its peak and its total.
struct Partials {
  int padded, queries;
  float* data = nullptr;

  size_t stride() const { return padded + kLanes; }
  float* of(size_t span, int query) const { return data + (span * queries + query) * stride(); }
};

// Applies the norm if there is one, then RoPE, and then a factor, to one head of one row.
template <class T>
void apply_rope(const Pass& pass, Projected from, int row, int head, float factor, T* to) {
  int size = pass.heads.size, half = size / 2;
  const float *x = from.values + row * from.stride + head * size, *cosines = &pass.rotations[size_t{1} * row * size];
  if (from.norm) {
    thread_local Scratch<float> scratch;
    float* normed = scratch.reserve(size);
    rms_norm(x, from.norm + head * size, size, pass.heads.eps, normed);
    x = normed;
  }
  for (int i = 0; i < half; i += kLanes) {
    Floats a = load(x + i, half - i) * factor, b = load(x + half + i, half - i) * factor;
    Floats cosine = load(cosines + i, half - i), sine = load(cosines + half + i, half - i);
    store(to + i, a * cosine - b * sine, half - i);
    store(to + half + i, a * sine + b * cosine, half - i);
  }
}

template <class Use>
void with_cache_type(const Cache& cache, Use use) {
  cache.format == Format::f32 ? use(float{}) : use(Half{});
}

// [count][size] keys to [size][kTile], with zeros for the keys that are missing.
template <class T>
void transpose_keys(const T* keys, int count, int size, float* to) {
  for (int key = 0; key < kTile; key += kLanes) {
    for (int i = 0; i < size; i += kLanes) {
      Floats square[kLanes];
      const T* corner = keys + key * size + i;
      if (key + kLanes <= count && i + kLanes <= size) {
        for (int n = 0; n < kLanes; ++n) square[n] = load(corner + n * size);
      } else {
#pragma GCC unroll 1
        for (int n = 0; n < kLanes; ++n) square[n] = key + n < count ? load(corner + n * size, size - i) : Floats{};
      }
      transpose(square);
      for (int n = 0; n < kLanes; ++n) store(to + (i + n) * kTile + key, square[n]);
    }
  }
}

// Replaces the first `seen` of `count` scores with exp(score - peak), and the rest with zeros. `total` is their sum.
void softmax_terms(float* scores, int seen, int count, float& peak, float& total) {
  auto visible = [&](int i) { return lane_numbers() + i < seen ? load(scores + i) : splat(-kInfinity); };
  Floats peaks = splat(std::numeric_limits<float>::lowest()), totals = {};
  for (int i = 0; i < count; i += kLanes) peaks = larger(peaks, visible(i));
  peak = max_of(peaks);
  for (int i = 0; i < count; i += kLanes) {
    Floats weights = exp(visible(i) - peak);
    store(scores + i, weights);
    totals += weights;
  }
  total = sum_of(totals);
}

template <class T>
void attend_span(const Pass& pass, Projected projected, const Bundle& bundle, int span, const Partials& partials) {
  int size = pass.heads.size, padded = partials.padded, sharing = pass.heads.queries / pass.heads.keys;
  int queries = bundle.rows * sharing, count = std::min(kSpan, bundle.seen(bundle.rows - 1) - span * kSpan);
  size_t offset = (size_t{1} * bundle.head * bundle.cache->capacity + bundle.first + span * kSpan) * size;
  const T* keys = static_cast<const T*>(bundle.cache->keys) + offset;
  const T* values = static_cast<const T*>(bundle.cache->values) + offset;
  thread_local Scratch<float> scratch;
  float* tile = scratch.reserve(std::max(padded, kSpan) * kTile + queries * (kSpan + size));
  float *scores = tile + std::max(padded, kSpan) * kTile, *rotated = scores + queries * kSpan;
  float* results = partials.of(bundle.first_span + span, 0);

  for (int query = 0; query < queries; ++query) {
    int row = bundle.row + query / sharing, head = bundle.head * sharing + query % sharing;
    apply_rope(pass, projected, row, head, 1 / std::sqrt(static_cast<float>(size)), rotated + query * size);
  }
  std::fill_n(scores, queries * kSpan, 0.f);
  for (int key = 0; key < count; key += kTile) {
    transpose_keys(keys + key * size, count - key, size, tile);
    for (int i = key * size, end = std::min(count, key + kTile) * size; i < end; i += kCacheLine / sizeof(T)) {
      __builtin_prefetch(values + i, 0, 2);
    }
    in_runs(queries, [&](auto run, int query) {
      add_product<run>(rotated + query * size, size, tile, size, scores + query * kSpan + key, kSpan);
    });
  }
  for (int query = 0; query < queries; ++query) {
    float* result = results + query * partials.stride();
    std::fill_n(result, padded, 0.f);
    int seen = bundle.seen(query / sharing) - span * kSpan;
    softmax_terms(scores + query * kSpan, seen, count, result[padded], result[padded + 1]);
  }
  for (int i = 0; i < size; i += kTile) {
    for (int key = 0; key < count; ++key) {
      for (int lane = 0; lane < kTile; lane += kLanes) {
        int left = size - i - lane;
        store(tile + key * kTile + lane, left > 0 ? load(values + key * size + i + lane, left) : Floats{});
      }
    }
    in_runs(queries, [&](auto run, int query) {
      float* result = results + query * partials.stride() + i;
      add_product<run>(scores + query * kSpan, kSpan, tile, count, result, partials.stride());
    });
  }
}

void join_spans(const Pass& pass, const Bundle& bundle, int query, const Partials& partials, float* attended) {
  int size = pass.heads.size, padded = partials.padded, sharing = pass.heads.queries / pass.heads.keys;
  int spans = ceil_div(bundle.seen(query / sharing), kSpan), head = bundle.head * sharing + query % sharing;
  float *joined = partials.of(bundle.first_span, query), peak = -kInfinity, total = 0;
  for (int span = 0; span < spans; ++span) peak = larger(peak, partials.of(bundle.first_span + span, query)[padded]);
  for (int span = 0; span < spans; ++span) {
    const float* result = partials.of(bundle.first_span + span, query);
    Floats weight = exp(splat(result[padded] - peak));
    total += weight[0] * result[padded + 1];
    for (int i = 0; i < padded; i += kLanes) {
      store(joined + i, fma(load(result + i), weight, span ? load(joined + i) : Floats{}));
    }
  }
  float* to = attended + ((size_t{1} * bundle.attended_row + query / sharing) * pass.heads.queries + head) * size;
  for (int i = 0; i < size; i += kLanes) store(to + i, load(joined + i) * (1 / total), size - i);
}

void attend_wave(const Pass& pass, Projected queries, std::span<const Bundle> bundles, std::span<const Span> spans,
                 float* attended) {
  int sharing = pass.heads.queries / pass.heads.keys;
  Partials partials{ceil_div(pass.heads.size, kTile) * kTile, 0};
  for (const Bundle& bundle : bundles) partials.queries = std::max(partials.queries, bundle.rows * sharing);
  thread_local Scratch<float> scratch;
  partials.data = scratch.reserve(spans.size() * partials.queries * partials.stride());
  parallel(spans.size(), [&](int task) {
    const Bundle& bundle = bundles[spans[task].bundle];
    with_cache_type(*bundle.cache,
                    [&]<class T>(T) { attend_span<T>(pass, queries, bundle, spans[task].index, partials); });
  });
  each_row(bundles.size() * partials.queries, spans.size() / bundles.size() * partials.padded, [&](int task) {
    const Bundle& bundle = bundles[task / partials.queries];
    int query = task % partials.queries;
    if (query < bundle.rows * sharing) join_spans(pass, bundle, query, partials, attended);
  });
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

void write_caches(const Pass& pass, std::span<const Cache> caches, Projected keys, Projected values) {
  int size = pass.heads.size, first_row = 0;
  for (size_t index = 0; index < caches.size(); ++index) {
    const Segment& segment = pass.segments[index];
    const Cache& cache = caches[index];
    each_row(segment.rows, 2 * pass.heads.keys * size, [&](int row) {
      with_cache_type(cache, [&]<class T>(T) {
        for (int head = 0; head < pass.heads.keys; ++head) {
          size_t at = (size_t{1} * head * cache.capacity + segment.start + row) * size;
          apply_rope(pass, keys, first_row + row, head, 1, static_cast<T*>(cache.keys) + at);
          const float* from = values.values + (first_row + row) * values.stride + head * size;
          for (int i = 0; i < size; i += kLanes) {
            store(static_cast<T*>(cache.values) + at + i, load(from + i, size - i), size - i);
          }
        }
      });
    });
    first_row += segment.rows;
  }
}

void attend(const Pass& pass, std::span<const Cache> caches, Projected queries, bool wanted_only, float* attended) {
  int most_rows = std::max(1, kBundleQueries * pass.heads.keys / pass.heads.queries), first_row = 0, attended_row = 0;
  std::vector<Bundle> bundles;
  std::vector<Span> spans;
  auto finish_wave = [&] {
    if (!bundles.empty()) attend_wave(pass, queries, bundles, spans, attended);
    bundles.clear();
    spans.clear();
  };
  for (size_t index = 0; index < caches.size(); ++index) {
    const Segment& segment = pass.segments[index];
    for (int row = wanted_only ? segment.rows - segment.wanted : 0; row < segment.rows; row += most_rows) {
      int rows = std::min(most_rows, segment.rows - row), end = segment.start + (pass.causal ? row + 1 : segment.rows);
      for (int head = 0; head < pass.heads.keys; ++head) {
        Bundle bundle{&caches[index], head, first_row + row, rows,        attended_row,
                      segment.first,  end,  pass.causal,     spans.size()};
        for (int span = 0; span * kSpan < bundle.seen(rows - 1); ++span) {
          spans.push_back({static_cast<int>(bundles.size()), span});
        }
        bundles.push_back(bundle);
        if (spans.size() >= kWaveSpans) finish_wave();
      }
      attended_row += rows;
    }
    first_row += segment.rows;
  }
  finish_wave();
}

}  // namespace edge
