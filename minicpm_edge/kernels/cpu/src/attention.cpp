// The keys are cut into spans at fixed positions. Each span has a softmax of its own, and they are joined in order.
// So a long context is shared among all threads, and a row gets the same bits in any pass.
#include "attention.h"

#include <cmath>

#include "span.h"

namespace edge {
namespace {

// Queries that share one reading of the keys.
constexpr int kBundleQueries = 64;
// The results of spans wait in memory until they are joined, so only about this many spans are worked on at once.
constexpr size_t kWaveSpans = 128;
// One task joins this many features.
constexpr int kJoinFeatures = 16;

// Some rows of one segment, in all the query heads of one key head. Those queries fill `vectors` vectors.
struct Bundle {
  const Cache* cache;
  int head, row, rows, attended_row;
  int first, end, step;  // row i sees the keys from `first` to `end + i * step`
  int vectors;
  size_t first_vector = 0, first_result = 0;  // among those of its wave

  int seen(int own_row) const { return end + own_row * step - first; }
  int spans() const { return ceil_div(seen(rows - 1), kSpan); }
};

// The bundles that are worked on together.
class Wave {
 public:
  Wave(const Pass& pass, Projected projected, float* attended)
      : pass_(pass),
        projected_(projected),
        attended_(attended),
        size_(pass.heads.size),
        padded_(padded_size(size_)),
        sharing_(pass.heads.queries / pass.heads.keys) {}

  void add(Bundle bundle) {
    int index = static_cast<int>(bundles_.size());
    bundle.first_vector = vectors_.size(), bundle.first_result = result_count_;
    for (int vector = 0; vector < bundle.vectors; ++vector) vectors_.push_back({index, vector});
    for (int span = 0; span < bundle.spans(); ++span) spans_.push_back({index, span});
    result_count_ += bundle.spans() * bundle.vectors;
    bundles_.push_back(bundle);
    if (spans_.size() >= kWaveSpans) finish();
  }

  void finish() {
    if (bundles_.empty()) return;
    thread_local Scratch<Floats> features, results;
    thread_local Scratch<Words> quads;
    thread_local Scratch<Queries> queries;
    results_ = results.reserve(result_count_ * (padded_ + 2));
    queries_ = queries.reserve(vectors_.size());
    Queries all{features.reserve(vectors_.size() * padded_), quads.reserve(vectors_.size() * padded_ / 4), {}};
    each_row(vectors_.size(), kLanes * size_, [&](int task) {
      queries_[task] = Queries{all.features + task * padded_, all.quads + task * padded_ / 4, {}};
      prepare_queries(bundles_[vectors_[task].bundle], vectors_[task].index, queries_[task]);
    });
    parallel(spans_.size(), [&](int task) {
      const Bundle& bundle = bundles_[spans_[task].bundle];
      bundle.cache->quantized ? attend_span<true>(bundle, spans_[task].index)
                              : attend_span<false>(bundle, spans_[task].index);
    });
    int slices = ceil_div(size_, kJoinFeatures);
    each_row(vectors_.size() * slices, spans_.size() / bundles_.size() * kJoinFeatures * kLanes, [&](int task) {
      join_spans(bundles_[vectors_[task / slices].bundle], vectors_[task / slices].index,
                 task % slices * kJoinFeatures);
    });
    bundles_.clear(), vectors_.clear(), spans_.clear(), result_count_ = 0;
  }

 private:
  struct Part {
    int bundle, index;
  };

  // A vector's result for one span: [padded size] weighted sums of values, and then its peak and its total.
  Floats* result(const Bundle& bundle, int span, int vector) const {
    return results_ + (bundle.first_result + span * bundle.vectors + vector) * (padded_ + 2);
  }

  int lanes_used(const Bundle& bundle, int vector) const {
    return std::min(kLanes, bundle.rows * sharing_ - vector * kLanes);
  }

  void prepare_queries(const Bundle& bundle, int vector, Queries& queries) const {
    thread_local Scratch<float> scratch;
    float *one = scratch.reserve(size_), factor = 1 / std::sqrt(static_cast<float>(size_));
    std::fill_n(queries.features, padded_, Floats{});
    for (int lane = 0, query = vector * kLanes; lane < lanes_used(bundle, vector); ++lane, ++query) {
      int row = bundle.row + query / sharing_, head = bundle.head * sharing_ + query % sharing_;
      rotate_head(pass_, projected_, row, head, one);
      for (int i = 0; i < size_; ++i) queries.features[i][lane] = one[i] * factor;
    }
    if (!bundle.cache->quantized) return;
    hadamard(queries.features, size_);
    queries.scaling = quantize<true>(queries.features, padded_, queries.quads);
  }

  template <bool Quantized>
  void attend_span(const Bundle& bundle, int span) const {
    int count = std::min(kSpan, bundle.seen(bundle.rows - 1) - span * kSpan);
    size_t stride = row_bytes(size_, Quantized);
    size_t offset = (size_t{1} * bundle.head * bundle.cache->capacity + bundle.first + span * kSpan) * stride;
    Rows keys{bundle.cache->keys + offset, stride, count}, values{bundle.cache->values + offset, stride, count};
    thread_local Scratch<std::byte> scratch;
    std::byte* interleaved = scratch.reserve(kSpan * padded_);
    Floats scores[kSpan];
    for (int vector = 0; vector < bundle.vectors; ++vector) {
      // Memory is read while the arithmetic runs: the values during the scores, and then the next span's keys.
      auto fetch_values = [&](int key) { prefetch(values[key], vector ? 0 : kSums * stride); };
      auto fetch_keys = [&, share = kSpan * stride * kSums / padded_](int i) {
        prefetch(keys.data + count * stride + i / kSums * share, vector || count < kSpan ? 0 : share);
      };
      Ints seen;
      for (int lane = 0; lane < kLanes; ++lane) {
        seen[lane] = bundle.seen(std::min(bundle.rows - 1, (vector * kLanes + lane) / sharing_)) - span * kSpan;
      }
      Floats* sums = result(bundle, span, vector);
      score_keys<Quantized>(queries_[bundle.first_vector + vector], keys, size_, scores, fetch_values);
      exponentiate<Quantized>(scores, padded_size(count), seen, sums[padded_], sums[padded_ + 1]);
      if constexpr (Quantized) {
        if (vector == 0) interleave_values(values, size_, interleaved);
        sum_quantized_values(scores, values, interleaved, size_, sums, fetch_keys);
      } else {
        sum_values(scores, values, size_, sums, fetch_keys);
      }
    }
  }

  void join_spans(const Bundle& bundle, int vector, int first) const {
    int count = std::min(kJoinFeatures, size_ - first);
    Floats peak = splat(-kInfinity), total = {}, joined[kJoinFeatures] = {};
    for (int span = 0; span < bundle.spans(); ++span) peak = larger(peak, result(bundle, span, vector)[padded_]);
    for (int span = 0; span < bundle.spans(); ++span) {
      const Floats* sums = result(bundle, span, vector);
      Floats weight = exp(sums[padded_] - peak);
      total = fma(weight, sums[padded_ + 1], total);
      for (int i = 0; i < count; ++i) joined[i] = fma(sums[first + i], weight, joined[i]);
    }
    for (int i = 0; i < count; ++i) joined[i] /= total;
    for (int lane = 0, query = vector * kLanes; lane < lanes_used(bundle, vector); ++lane, ++query) {
      size_t row = bundle.attended_row + query / sharing_, head = bundle.head * sharing_ + query % sharing_;
      for (int i = 0; i < count; ++i)
        attended_[(row * pass_.heads.queries + head) * size_ + first + i] = joined[i][lane];
    }
  }

  const Pass& pass_;
  Projected projected_;
  float* attended_;
  int size_, padded_, sharing_;  // `sharing_` query heads share one key head
  std::vector<Bundle> bundles_;
  std::vector<Part> vectors_, spans_;
  size_t result_count_ = 0;
  Floats* results_ = nullptr;
  Queries* queries_ = nullptr;
};

// A short context has few spans. Its bundles are then made smaller, until there are two tasks for each thread.
int rows_in_a_bundle(const Heads& heads, const Segment& segment) {
  int sharing = heads.queries / heads.keys, spans = ceil_div(segment.start + segment.rows - segment.first, kSpan);
  int queries = kBundleQueries;
  while (queries > kLanes && ceil_div(segment.rows * sharing, queries) * heads.keys * spans < 2 * thread_count()) {
    queries /= 2;
  }
  return std::max(1, queries / sharing);
}

}  // namespace

void attend(const Pass& pass, std::span<const Cache> caches, Projected queries, bool wanted_only, float* attended) {
  int sharing = pass.heads.queries / pass.heads.keys, first_row = 0, attended_row = 0;
  Wave wave(pass, queries, attended);
  for (size_t index = 0; index < caches.size(); ++index) {
    const Segment& segment = pass.segments[index];
    int most_rows = rows_in_a_bundle(pass.heads, segment);
    for (int row = wanted_only ? segment.rows - segment.wanted : 0; row < segment.rows; row += most_rows) {
      int rows = std::min(most_rows, segment.rows - row), end = segment.start + (pass.causal ? row + 1 : segment.rows);
      for (int head = 0; head < pass.heads.keys; ++head) {
        wave.add({&caches[index], head, first_row + row, rows, attended_row, segment.first, end, pass.causal,
                  ceil_div(rows * sharing, kLanes)});
      }
      attended_row += rows;
    }
    first_row += segment.rows;
  }
  wave.finish();
}

}  // namespace edge
