#include "kernels/cpu/attention.h"

#include <cmath>
#include <limits>
#include <tuple>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/scratch.h"
#include "kernels/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::kernels::HWY_NAMESPACE {
namespace {

constexpr int64_t kRows = kHas32Registers ? 8 : 4;
constexpr int64_t kPanel = 2 * kLanes;

// A float32 matrix in scratch memory, padded to whole tiles.
struct Buffer {
  float* Row(int64_t row) const { return data + row * stride; }
  Buffer From(int64_t row, int64_t column) const { return {Row(row) + column, stride}; }

  float* data = nullptr;
  int64_t stride = 0;
};

// The right operand of a matmul, as panels of kPanel columns.
struct Panels {
  const float* data;
  int64_t row_stride;
  int64_t panel_stride;
};

struct Sizes {
  int64_t rows;
  int64_t depth;
  int64_t columns;
};

enum Form : uint8_t { kSets, kAddsTransposed };

// Sets `c` to `a` times `b`, or adds the transpose of `a` times `b`.
template <Form kForm>
HWY_NOINLINE void Matmul(Buffer a, Panels b, Buffer c, Sizes sizes) {
  const int64_t row_step = kForm == kSets ? a.stride : 1;
  const int64_t depth_step = kForm == kSets ? 1 : a.stride;
  for (int64_t column = 0; column < sizes.columns; column += kPanel, b.data += b.panel_stride) {
    for (int64_t row = 0; row < sizes.rows; row += kRows) {
      Tile<kRows, 2> tile;
      const float* left = a.data + row * row_step;
      const float* right = b.data;
      HWY_UNROLL(4)
      for (int64_t i = 0; i < sizes.depth; ++i, left += depth_step, right += b.row_stride) {
        tile.Add(left, row_step, right);
      }
      if (kForm != kSets) tile.Add(c.Row(row) + column, c.stride);
      tile.Store(c.Row(row) + column, c.stride);
    }
  }
}

class Workspace {
 public:
  Workspace(const Heads& heads, const Logits& logits, bool for_backward)
      : logits_(logits),
        length_(heads.key.rows),
        queries_(heads.queries[0].rows),
        width_(heads.key.columns),
        // Longer blocks of queries get more reuse from keys that no longer fit the cache. Shorter
        // blocks skip more of the masked upper triangle.
        block_(length_ > 512 ? 64 : 32),
        scale_(logits.scale) {
    const int64_t keys = RoundUp(length_, kPanel);
    // The odd strides keep rows off each other's cache sets.
    const int64_t narrow = RoundUp(width_, kPanel) + kLanes;
    const int64_t wide = keys + kLanes;
    const int64_t more = for_backward ? 1 : 0;
    const std::array<std::tuple<Buffer*, int64_t, int64_t>, 10> buffers = {
        {{&query_, block_, narrow},
         {&result_, block_, narrow},
         {&weights_, block_, wide},
         {&keys_across_, width_, keys},
         {&rows_, keys, narrow},
         {&doutput_, more * block_, narrow},
         {&dlogits_, more * block_, wide},
         {&values_across_, more * width_, keys},
         {&dkey_, more * keys, narrow},
         {&dvalue_, more * keys, narrow}}};
    int64_t size = 0;
    for (const auto& [buffer, rows, stride] : buffers) size += rows * stride;
    float* next = Scratch(size);
    for (const auto& [buffer, rows, stride] : buffers) {
      *buffer = {next, stride};
      next += rows * stride;
    }
    // The padding that whole tiles read beyond the operands must be 0.
    const bool has_padding =
        length_ % block_ != 0 || queries_ % block_ != 0 || width_ % kPanel != 0;
    std::fill(has_padding ? query_.data : dkey_.data, next, 0);
    PackPanels<kPanel>(heads.key.Transposed(), keys_across_.data);
    if (for_backward) PackPanels<kPanel>(heads.value.Transposed(), values_across_.data);
    CopyRows(for_backward ? heads.key : heads.value, rows_.data, rows_.stride);
  }

  void SelectHead(size_t head) {
    sink_ = logits_.sinks ? logits_.sinks + head : nullptr;
    if (logits_.whole_dots == nullptr) return;
    whole_logsumexp_ = logits_.whole_logsumexp + head * queries_;
    whole_dots_ = logits_.whole_dots + head * queries_;
  }

  void Forward(const Matrix& query, const Matrix& output, float* logsumexp) const {
    for (const Range queries : Chunks({0, queries_}, block_)) {
      MixRows(weights_, queries, ComputeProbabilities(query, queries, logsumexp), 1, output);
    }
  }

  void Backward(const Matrix& query, const Matrix& doutput, const Matrix& dquery,
                float* dbias) const {
    for (const Range queries : Chunks({0, queries_}, block_)) {
      const Range keys = ComputeProbabilities(query, queries);
      CopyRows(doutput.Rows(queries), doutput_.data, doutput_.stride);
      Across(doutput_, values_across_, queries, keys, dlogits_);
      for (int64_t i = 0; i < queries.size(); ++i) {
        SoftmaxBackward(queries.begin + i, weights_.Row(i), keys.size(), dlogits_.Row(i));
      }
      if (dbias != nullptr) {
        const Matrix sums = Matrix::OfFloats(dbias, length_, length_, length_)
                                .Rows(queries)
                                .Columns({keys.begin, std::min(keys.end, length_)});
        StoreRows(dlogits_.data, dlogits_.stride, 1, sums, sums);
      }
      MixRows(dlogits_, queries, keys, scale_, dquery);
      const Sizes by_key{keys.size(), queries.size(), width_};
      Matmul<kAddsTransposed>(dlogits_, PanelsOf(query_), dkey_.From(keys.begin, 0), by_key);
      Matmul<kAddsTransposed>(weights_, PanelsOf(doutput_), dvalue_.From(keys.begin, 0), by_key);
    }
  }

  void StoreSums(const Heads& gradients) const {
    StoreRows(dkey_.data, dkey_.stride, scale_, {}, gradients.key);
    StoreRows(dvalue_.data, dvalue_.stride, 1, {}, gradients.value);
  }

 private:
  static Panels PanelsOf(Buffer rows) { return {rows.data, rows.stride, kPanel}; }

  Range SeenBy(int64_t query) const {
    if (!logits_.is_causal) {
      const int64_t count = logits_.window + queries_ - 1 - query;
      return {logits_.window > 0 ? std::max<int64_t>(0, length_ - count) : 0, length_};
    }
    return {logits_.reach ? query - std::clamp<int64_t>(logits_.reach[query], 0, query) : 0,
            query + 1};
  }

  // Computes `rows` (one for each query) times the transpose of a range of the packed keys or
  // values. The result is [queries, keys].
  void Across(Buffer rows, Buffer packed, Range queries, Range keys, Buffer products) const {
    Matmul<kSets>(rows, {packed.data + keys.begin * width_, kPanel, width_ * kPanel}, products,
                  {queries.size(), width_, keys.size()});
  }

  // Computes `weights` [queries, keys] times a range of the values, or in backward of the keys, and
  // stores it times `scale` in the queries' rows of `target`.
  void MixRows(Buffer weights, Range queries, Range keys, float scale, const Matrix& target) const {
    Matmul<kSets>(weights, PanelsOf(rows_.From(keys.begin, 0)), result_,
                  {queries.size(), keys.size(), width_});
    StoreRows(result_.data, result_.stride, scale, {}, target.Rows(queries));
  }

  // Fills `weights_` with the attention probabilities of `queries`, and returns the range of keys
  // that it covers: whole panels that include every key that these queries attend to.
  Range ComputeProbabilities(const Matrix& query, Range queries, float* logsumexp = nullptr) const {
    Range keys = SeenBy(queries.end - 1);
    for (int64_t i = queries.begin; i < queries.end; ++i) {
      keys.begin = std::min(keys.begin, SeenBy(i).begin);
    }
    keys = {keys.begin / kPanel * kPanel, RoundUp(keys.end, kPanel)};
    CopyRows(query.Rows(queries), query_.data, query_.stride);
    Across(query_, keys_across_, queries, keys, weights_);
    for (int64_t i = queries.begin; i < queries.end; ++i) {
      const Range seen = SeenBy(i);
      float* const row = weights_.Row(i - queries.begin);
      Softmax(i, seen, row + (seen.begin - keys.begin), logsumexp);
      std::fill(row, row + (seen.begin - keys.begin), 0);
      for (int64_t key = seen.begin + RoundUp(seen.size(), kLanes); key < keys.end; key += kLanes) {
        hn::StoreU(Splat(0), kFloats, row + (key - keys.begin));
      }
    }
    return keys;
  }

  // Turns one query's `row` of dot products into probabilities in place, and pads it with zeros to
  // the end of the last vector.
  HWY_INLINE void Softmax(int64_t query, Range seen, float* row, float* logsumexp) const {
    const Floats scale = Splat(scale_);
    const Floats hidden = Splat(-std::numeric_limits<float>::infinity());
    const float* const key_bias = logits_.key_bias ? logits_.key_bias + seen.begin : nullptr;
    const float* const bias = logits_.bias ? logits_.bias + query * length_ + seen.begin : nullptr;
    Floats most = sink_ != nullptr ? Splat(*sink_) : hidden;
    ForEachChunk(seen.size(), [&](auto at) HWY_ATTR {
      Floats logit = hn::LoadU(kFloats, row + at.begin) * scale;
      if (key_bias != nullptr) logit = logit + at.Load(key_bias);
      if (bias != nullptr) logit = logit + at.Load(bias);
      logit = at.Or(logit, hidden);
      most = hn::Max(most, logit);
      hn::StoreU(logit, kFloats, row + at.begin);
    });
    most = hn::MaxOfLanes(kFloats, most);
    Floats sum = Splat(0);
    for (int64_t i = 0; i < seen.size(); i += kLanes) {
      const Floats weight = Exp(hn::LoadU(kFloats, row + i) - most);
      sum = sum + weight;
      hn::StoreU(weight, kFloats, row + i);
    }
    const float total = Sum(sum) + (sink_ != nullptr ? std::exp(*sink_ - hn::GetLane(most)) : 0);
    if (logsumexp != nullptr) logsumexp[query] = hn::GetLane(most) + std::log(total);
    const Floats factor =
        Splat(whole_logsumexp_ != nullptr ? std::exp(hn::GetLane(most) - whole_logsumexp_[query])
                                          : 1 / total);
    for (int64_t i = 0; i < seen.size(); i += kLanes) {
      hn::StoreU(hn::LoadU(kFloats, row + i) * factor, kFloats, row + i);
    }
  }

  // Turns the gradients of the attention probabilities into the gradients of the logits, in place.
  HWY_INLINE void SoftmaxBackward(int64_t query, const float* weights, int64_t count,
                                  float* gradients) const {
    Floats mean = Splat(0);
    for (int64_t i = 0; i < count && whole_dots_ == nullptr; i += kLanes) {
      mean = hn::MulAdd(hn::Load(kFloats, weights + i), hn::Load(kFloats, gradients + i), mean);
    }
    mean = whole_dots_ != nullptr ? Splat(whole_dots_[query]) : hn::SumOfLanes(kFloats, mean);
    for (int64_t i = 0; i < count; i += kLanes) {
      hn::Store(hn::Load(kFloats, weights + i) * (hn::Load(kFloats, gradients + i) - mean), kFloats,
                gradients + i);
    }
  }

  const Logits& logits_;
  int64_t length_;  // Of the keys.
  int64_t queries_;
  int64_t width_;
  int64_t block_;  // The number of queries processed at a time.
  float scale_;
  const float* sink_ = nullptr;
  const float* whole_logsumexp_ = nullptr;
  const float* whole_dots_ = nullptr;
  Buffer query_;
  Buffer result_;
  Buffer weights_;
  Buffer keys_across_;
  Buffer rows_;  // The values, or in backward the keys.
  Buffer doutput_;
  Buffer dlogits_;
  Buffer values_across_;
  Buffer dkey_;
  Buffer dvalue_;
};

void Forward(const Heads& heads, const Logits& logits, const std::vector<Matrix>& outputs,
             float* logsumexp) {
  Workspace workspace(heads, logits, /*for_backward=*/false);
  for (size_t i = 0; i < outputs.size(); ++i) {
    workspace.SelectHead(i);
    workspace.Forward(heads.queries[i], outputs[i],
                      logsumexp != nullptr ? logsumexp + i * outputs[i].rows : nullptr);
  }
}

void Backward(const Heads& heads, const Logits& logits, const std::vector<Matrix>& doutputs,
              const Heads& gradients, float* dbias) {
  Workspace workspace(heads, logits, /*for_backward=*/true);
  for (size_t i = 0; i < doutputs.size(); ++i) {
    workspace.SelectHead(i);
    workspace.Backward(heads.queries[i], doutputs[i], gradients.queries[i], dbias);
  }
  workspace.StoreSums(gradients);
}

}  // namespace
}  // namespace tessera::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::kernels {

HWY_EXPORT(Forward);
HWY_EXPORT(Backward);

void Attention(const Heads& heads, const Logits& logits, const std::vector<Matrix>& outputs,
               float* logsumexp) {
  HWY_DYNAMIC_DISPATCH(Forward)(heads, logits, outputs, logsumexp);
}

void AttentionBackward(const Heads& heads, const Logits& logits,
                       const std::vector<Matrix>& doutputs, const Heads& gradients, float* dbias) {
  HWY_DYNAMIC_DISPATCH(Backward)(heads, logits, doutputs, gradients, dbias);
}

}  // namespace tessera::kernels
#endif
