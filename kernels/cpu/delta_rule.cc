#include "kernels/cpu/delta_rule.h"

#include <cmath>
#include <ranges>
#include <vector>

#include "kernels/delta_rule.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/delta_rule.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/scratch.h"
#include "kernels/cpu/triangular-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::kernels::HWY_NAMESPACE {
namespace {

using enum Triangle;
using PerToken = std::array<float, kDeltaChunk>;

void Set(const Block& c, const Block& a, const Block& b, Triangle triangle = kNone) {
  MultiplyBlocks</*kAdds=*/false>(a, b, c, triangle);
}
void Add(const Block& c, const Block& a, const Block& b, Triangle triangle = kNone) {
  MultiplyBlocks</*kAdds=*/true>(a, b, c, triangle);
}

// Copies `source` to the first rows of `x`, and clears the others.
void Load(const Matrix& source, const Block& x) {
  CopyRows(source, x.data, x.stride);
  std::fill(x.Row(source.rows), x.Row(x.rows), 0);
}
void Store(const Block& x, const Matrix& target) { StoreRows(x.data, x.stride, 1, {}, target); }

HWY_INLINE float Dot(const Block& a, const Block& b, int64_t row) {
  Floats sum = Splat(0);
  for (int64_t j = 0; j < a.columns; j += kLanes) {
    sum = hn::MulAdd(a.Get(row, j), b.Get(row, j), sum);
  }
  return Sum(sum);
}

HWY_INLINE void ScaleRow(const Block& x, int64_t row, float factor) {
  for (int64_t j = 0; j < x.columns; j += kLanes) x.Set(row, j, x.Get(row, j) * Splat(factor));
}
void ScaleRows(const Block& x, const float* factors) {
  for (int64_t i = 0; i < x.rows; ++i) ScaleRow(x, i, factors[i]);
}

// What has all but vanished becomes 0, before it becomes a slow denormal.
void Decay(const Block& state, float decay) {
  for (int64_t i = 0; i < state.rows; ++i) {
    for (int64_t j = 0; j < state.columns; j += kLanes) {
      const Floats x = state.Get(i, j) * Splat(decay);
      state.Set(i, j, hn::IfThenZeroElse(hn::Abs(x) < Splat(1e-30F), x));
    }
  }
}

// The lanes whose column, counted from `first`, is before `end`.
HWY_INLINE auto Before(int64_t first, int64_t end) {
  return hn::Iota(kFloats, static_cast<float>(first)) < Splat(static_cast<float>(end));
}

float& ElementOf(const Matrix& x, int64_t row, int64_t column) {
  return *reinterpret_cast<float*>(x.At(row, column));
}

// The names are those of kernels/delta_rule.h. A short chunk is padded with tokens that change
// nothing.
class Workspace {
 public:
  explicit Workspace(const DeltaHeads& in)
      : in_(in),
        heads_(in.betas.columns),
        key_dim_(in.key.columns),
        value_dim_(in.values.columns / heads_),
        scale_(1 / std::sqrt(static_cast<float>(key_dim_))),
        rows_(std::min(kDeltaChunk, RoundUp(in.key.rows, kTileColumns))),
        carried_(heads_) {
    std::vector<Block*> all;
    const auto shape = [&](int64_t rows, int64_t columns, std::initializer_list<Block*> blocks) {
      columns = RoundUp(columns, kTileColumns);
      for (Block* const block : blocks) {
        // The odd stride keeps rows off each other's cache sets.
        *block = {nullptr, RoundUp(rows, kTileColumns), columns, columns + kLanes};
        all.push_back(block);
      }
    };
    shape(rows_, key_dim_, {&q_, &k_, &dq_, &dk_, &dq_of_head_});
    shape(rows_, value_dim_, {&ks_, &errors_, &u_, &output_, &du_});
    shape(rows_, rows_, {&qk_, &kk_, &d_, &p_, &minus_a_, &dp_, &dminus_a_, &dqk_, &dkk_});
    shape(key_dim_, rows_, {&k_across_});
    shape(value_dim_, rows_, {&u_across_});
    shape(key_dim_, value_dim_, {&state_});
    shape(value_dim_, key_dim_, {&state_across_});
    for (Block& state : carried_) shape(key_dim_, value_dim_, {&state});
    int64_t size = 0;
    for (const Block* const block : all) size += block->rows * block->stride;
    float* next = Scratch(size);
    std::fill_n(next, size, 0);
    for (Block* const block : all) {
      block->data = next;
      next += block->rows * block->stride;
    }
  }

  void Forward(const Matrix& output, float* state, float* chunk_states) {
    for (int64_t h = 0; h < heads_; ++h) Load(StateAt(state, h), carried_[h]);
    for (const Range tokens : Chunks({0, in_.key.rows}, kDeltaChunk)) {
      LoadQueriesAndKeys(tokens);
      for (int64_t h = 0; h < heads_; ++h) {
        const Block& s = carried_[h];
        if (chunk_states != nullptr) Store(s, StateAt(chunk_states, h, tokens));
        ComputeDecays(tokens, h);
        ComputeUpdates(tokens, h, s);
        Set(output_, q_, s);
        ScaleRows(output_, gamma_.data());
        Add(output_, p_, u_, kLowerLeft);
        Store(output_, OfHead(output, tokens, h));
        ScaleRows(u_, delta());
        Decay(s, gamma_[rows_ - 1]);
        Add(s, k_.Transposed(), u_);
      }
    }
    for (int64_t h = 0; h < heads_; ++h) Store(carried_[h], StateAt(state, h));
  }

  void Backward(const float* chunk_states, const Matrix& doutput, const DeltaHeads& gradients,
                float* dstate) {
    for (int64_t h = 0; h < heads_; ++h) Load(StateAt(dstate, h), carried_[h]);
    for (const Range tokens : Chunks({0, in_.key.rows}, kDeltaChunk) | std::views::reverse) {
      LoadQueriesAndKeys(tokens);
      for (const Block& sum : {dq_, dk_, dqk_, dkk_}) std::fill(sum.data, sum.Row(sum.rows), 0);
      for (int64_t h = 0; h < heads_; ++h) {
        Load(StateAt(chunk_states, h, tokens), state_);
        Load(OfHead(doutput, tokens, h), output_);
        ComputeDecays(tokens, h);
        ComputeUpdates(tokens, h, state_);
        BackwardOfUpdates(carried_[h]);
        Store(du_, OfHead(gradients.values, tokens, h));
        BackwardOfState(carried_[h]);
        StoreGateGradients(gradients, tokens, h);
      }
      Add(dq_, dqk_, k_, kLowerLeft);
      Add(dk_, dqk_.Transposed(), q_, kUpperLeft);
      Add(dk_, dkk_, k_, kLowerLeft);
      Add(dk_, dkk_.Transposed(), k_, kUpperLeft);
      StoreThroughNorm(q_, dq_, q_factors_, scale_, gradients.query.Rows(tokens));
      StoreThroughNorm(k_, dk_, k_factors_, 1, gradients.key.Rows(tokens));
    }
    for (int64_t h = 0; h < heads_; ++h) Store(carried_[h], StateAt(dstate, h));
  }

 private:
  Matrix StateAt(const float* states, int64_t head, Range tokens = {}) const {
    const int64_t index = tokens.begin / kDeltaChunk * heads_ + head;
    return Matrix::OfFloats(const_cast<float*>(states) + index * key_dim_ * value_dim_, key_dim_,
                            value_dim_, value_dim_);
  }
  Matrix OfHead(const Matrix& x, Range tokens, int64_t head) const {
    return x.Rows(tokens).Columns({head * value_dim_, (head + 1) * value_dim_});
  }
  const float* delta() const { return d_.Row(rows_ - 1); }

  // Gives each row of `x` the length `scale`, by the `factors` that it writes.
  static void LoadNormalized(const Matrix& source, const Block& x, float scale, PerToken& factors) {
    Load(source, x);
    for (int64_t i = 0; i < x.rows; ++i) {
      factors[i] = scale / std::sqrt(Dot(x, x, i) + static_cast<float>(kDeltaEpsilon));
    }
    ScaleRows(x, factors.data());
  }

  static void StoreThroughNorm(const Block& x, const Block& dx, const PerToken& factors,
                               float scale, const Matrix& target) {
    for (int64_t i = 0; i < target.rows; ++i) {
      const Floats along = Splat(Dot(x, dx, i) / (scale * scale));
      for (int64_t j = 0; j < x.columns; j += kLanes) {
        dx.Set(i, j, hn::NegMulAdd(along, x.Get(i, j), dx.Get(i, j)) * Splat(factors[i]));
      }
    }
    Store(dx, target);
  }

  void LoadQueriesAndKeys(Range tokens) {
    LoadNormalized(in_.query.Rows(tokens), q_, scale_, q_factors_);
    LoadNormalized(in_.key.Rows(tokens), k_, 1, k_factors_);
    TransposeBlock(k_, k_across_);
    Set(qk_, q_, k_across_, kLowerResult);
    Set(kk_, k_, k_across_, kLowerResult);
  }

  // Fills in beta, gamma, D, P = D * (Q K^T) and -A.
  void ComputeDecays(Range tokens, int64_t head) {
    PerToken sums{};  // Of the log decays after each token, up to token i.
    float total = 0;
    for (int64_t i = 0; i < rows_; ++i) {
      const bool is_real = i < tokens.size();
      const float log_decay = is_real ? ElementOf(in_.log_decays, tokens.begin + i, head) : 0;
      beta_[i] = is_real ? ElementOf(in_.betas, tokens.begin + i, head) : 0;
      total += log_decay;
      gamma_[i] = total;
      for (int64_t j = 0; j <= i; j += kLanes) {
        const Floats sum =
            hn::IfThenElseZero(Before(j, i), hn::LoadU(kFloats, &sums[j]) + Splat(log_decay));
        hn::StoreU(sum, kFloats, &sums[j]);
        const Floats d = hn::IfThenElseZero(Before(j, i + 1), Exp(sum));
        d_.Set(i, j, d);
        p_.Set(i, j, d * qk_.Get(i, j));
        minus_a_.Set(i, j, d * kk_.Get(i, j) * Splat(-beta_[i]));
      }
    }
    for (int64_t i = 0; i < rows_; i += kLanes) {
      hn::StoreU(Exp(hn::LoadU(kFloats, &gamma_[i])), kFloats, &gamma_[i]);
    }
  }

  // Fills in K S, the errors V - gamma * (K S), and U.
  void ComputeUpdates(Range tokens, int64_t head, const Block& state) {
    Set(ks_, k_, state);
    Load(OfHead(in_.values, tokens, head), errors_);
    for (int64_t i = 0; i < rows_; ++i) {
      for (int64_t j = 0; j < u_.columns; j += kLanes) {
        const Floats error = hn::NegMulAdd(Splat(gamma_[i]), ks_.Get(i, j), errors_.Get(i, j));
        errors_.Set(i, j, error);
        u_.Set(i, j, error * Splat(beta_[i]));
      }
    }
    SubstituteForward(minus_a_, u_);
  }

  // Goes back from the gradients of the output, in `output_`, and of the next state. It leaves the
  // values' gradient in `du_`, and that of log D in `dp_`.
  void BackwardOfUpdates(const Block& dstate) {
    Set(du_, k_, dstate);
    ScaleRows(du_, delta());
    for (int64_t i = 0; i < rows_; ++i) dlog_delta_[i] = Dot(u_, du_, i);
    Add(du_, p_.Transposed(), output_, kUpperLeft);
    SubstituteBackward(minus_a_, du_);
    TransposeBlock(u_, u_across_);
    Set(dp_, output_, u_across_, kLowerResult);
    Set(dminus_a_, du_, u_across_, kLowerResult);
    for (int64_t i = 0; i < rows_; ++i) {
      Floats through_a = Splat(0);
      for (int64_t j = 0; j <= i; j += kLanes) {
        const Floats dqk = dp_.Get(i, j) * d_.Get(i, j);
        const Floats decayed = hn::IfThenElseZero(Before(j, i), dminus_a_.Get(i, j) * d_.Get(i, j));
        const Floats dkk = decayed * Splat(-beta_[i]);
        through_a = hn::MulAdd(decayed, kk_.Get(i, j), through_a);
        dqk_.Set(i, j, dqk_.Get(i, j) + dqk);
        dkk_.Set(i, j, dkk_.Get(i, j) + dkk);
        dp_.Set(i, j, hn::MulAdd(dqk, qk_.Get(i, j), dkk * kk_.Get(i, j)));
      }
      dbeta_[i] = Dot(du_, errors_, i) - Sum(through_a);
      ScaleRow(du_, i, beta_[i]);
    }
  }

  // Goes back through each use of the state, and moves `dstate` to the chunk's start.
  void BackwardOfState(const Block& dstate) {
    ScaleRows(output_, gamma_.data());                                 // The gradient of Q S.
    for (int64_t i = 0; i < rows_; ++i) ScaleRow(du_, i, -gamma_[i]);  // That of K S.
    TransposeBlock(state_, state_across_);
    Set(dq_of_head_, output_, state_across_);
    Add(dk_, du_, state_across_);
    for (int64_t i = 0; i < rows_; ++i) {
      dlog_gamma_[i] = Dot(q_, dq_of_head_, i) + Dot(ks_, du_, i);
      for (int64_t j = 0; j < dq_.columns; j += kLanes) {
        dq_.Set(i, j, dq_.Get(i, j) + dq_of_head_.Get(i, j));
      }
    }
    ScaleRows(u_, delta());
    TransposeBlock(dstate, state_across_);
    Add(dk_, u_, state_across_);
    Decay(dstate, gamma_[rows_ - 1]);
    for (int64_t i = 0; i < dstate.rows; ++i) dlog_gamma_[rows_ - 1] += Dot(state_, dstate, i);
    Add(dstate, q_.Transposed(), output_);
    Add(dstate, k_.Transposed(), du_);
  }

  // Token t's log decay is a term of log gamma[i] for i >= t, and of log D[i, j] for j < t <= i.
  void StoreGateGradients(const DeltaHeads& gradients, Range tokens, int64_t head) const {
    PerToken columns = dlog_delta_;  // The sums of log D's gradient over the rows from t on.
    float later = 0;
    for (int64_t t = rows_ - 1; t >= 0; --t) {
      later += dlog_gamma_[t];
      Floats across = Splat(0);
      for (int64_t j = 0; j < t; j += kLanes) {
        const Floats sum = hn::LoadU(kFloats, &columns[j]) + dp_.Get(t, j);
        hn::StoreU(sum, kFloats, &columns[j]);
        across = across + hn::IfThenElseZero(Before(j, t), sum);
      }
      if (t >= tokens.size()) continue;
      ElementOf(gradients.log_decays, tokens.begin + t, head) = later + Sum(across);
      ElementOf(gradients.betas, tokens.begin + t, head) = dbeta_[t];
    }
  }

  const DeltaHeads& in_;
  int64_t heads_;
  int64_t key_dim_;
  int64_t value_dim_;
  float scale_;
  int64_t rows_;
  std::vector<Block> carried_;  // Each head's state or, in backward, its gradient.
  // "Across" is a transposed copy.
  Block q_, k_, k_across_, qk_, kk_;
  Block d_, p_, minus_a_, ks_, errors_, u_, output_;
  Block state_, state_across_, u_across_, du_, dp_, dminus_a_, dq_of_head_;
  Block dq_, dk_, dqk_, dkk_;  // Summed over the heads.
  PerToken q_factors_{}, k_factors_{}, beta_{}, gamma_{};
  PerToken dbeta_{}, dlog_gamma_{}, dlog_delta_{};
};

void DeltaForward(const DeltaHeads& in, const Matrix& output, float* state, float* chunk_states) {
  Workspace(in).Forward(output, state, chunk_states);
}

void DeltaBackward(const DeltaHeads& in, const float* chunk_states, const Matrix& doutput,
                   const DeltaHeads& gradients, float* dstate) {
  Workspace(in).Backward(chunk_states, doutput, gradients, dstate);
}

}  // namespace
}  // namespace tessera::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::kernels {

HWY_EXPORT(DeltaForward);
HWY_EXPORT(DeltaBackward);

void DeltaRule(const DeltaHeads& in, const Matrix& output, float* state, float* chunk_states) {
  HWY_DYNAMIC_DISPATCH(DeltaForward)(in, output, state, chunk_states);
}

void DeltaRuleBackward(const DeltaHeads& in, const float* chunk_states, const Matrix& doutput,
                       const DeltaHeads& gradients, float* dstate) {
  HWY_DYNAMIC_DISPATCH(DeltaBackward)(in, chunk_states, doutput, gradients, dstate);
}

}  // namespace tessera::kernels
#endif
