#include <ATen/ATen.h>

#include <cmath>
#include <limits>
#include <map>
#include <string>
#include <vector>

#include "autograd/ops/gpu.h"
#include "parallel/range.h"
#include "tests/support/fake_gpu/fake_gpu.h"
#include "tests/support/fake_gpu/stand_ins.h"

namespace tessera::fake_gpu {
namespace {

using Values = std::vector<c10::IValue>;

// The arguments of a call, by name.
struct Call {
  const c10::IValue& operator[](const char* name) const {
    return values[schema.argumentIndexWithName(name).value()];
  }
  at::Tensor Tensor(const char* name) const {
    return (*this)[name].isNone() ? at::Tensor() : (*this)[name].toTensor();
  }

  const c10::FunctionSchema& schema;
  c10::ArrayRef<c10::IValue> values;
};

int Capability() { return ops::CapabilityOf(Device()); }
at::Tensor Exact(const at::Tensor& x) { return x.cpu().to(at::kDouble); }
at::Tensor Like(const at::Tensor& like, const at::Tensor& values) {
  return at::empty_like(like).copy_(values.reshape(like.sizes()));
}
at::Tensor OnGpu(const at::Tensor& x, at::ScalarType dtype) {
  return x.to(dtype).contiguous().to(Device());
}
at::Tensor Nothing() { return at::empty({}, at::device(Device()).dtype(at::kLong)); }

bool IsAligned(const at::Tensor& x, int64_t stride) {
  return (x.storage_offset() | stride) * x.element_size() % 16 == 0;
}

// In float64, on [batch, heads, length, width].
struct Attention {
  // `mask` is added to the logits.
  Attention(const Call& call, bool heads_first, at::Tensor added)
      : mask(std::move(added)), has_heads_first(heads_first) {
    const at::Tensor given = call.Tensor("query");
    for (const char* name : {"query", "key", "value"}) {
      const at::Tensor x = call.Tensor(name);
      TORCH_CHECK(x.dtype() == given.dtype() && x.stride(-1) == 1 && x.size(-1) % 8 == 0 &&
                      IsAligned(x, x.stride(-2)),
                  "Attention needs one dtype, and aligned heads of a multiple of 8");
    }
    TORCH_CHECK(call["dropout_p"].toDouble() == 0 && given.numel() > 0);
    query = Read(given);
    shares = query.size(1) / Read(call.Tensor("key")).size(1);
    key = Read(call.Tensor("key")).repeat_interleave(shares, 1);
    value = Read(call.Tensor("value")).repeat_interleave(shares, 1);
    scale = call["scale"].toOptional<double>().value_or(1 / std::sqrt(query.size(3)));
  }

  at::Tensor Read(const at::Tensor& x) const {
    return has_heads_first ? Exact(x)
                           : (x.dim() == 3 ? Exact(x).unsqueeze(0) : Exact(x)).transpose(1, 2);
  }
  at::Tensor Write(const at::Tensor& like, const at::Tensor& x) const {
    return Like(like, has_heads_first ? x : x.transpose(1, 2));
  }

  at::Tensor Logits() const { return query.matmul(key.mT()) * scale + mask; }
  at::Tensor Output(const Call& call) const {
    return Write(call.Tensor("query"), Logits().softmax(-1).matmul(value));
  }
  at::Tensor LogSumExp() const { return OnGpu(Logits().logsumexp(-1), at::kFloat); }

  // From the saved result and log-sum-exp, as the real ones work.
  Values Gradients(const Call& call, const char* grad, const at::Tensor& logsumexp) const {
    const at::Tensor dy = Read(call.Tensor(grad));
    const at::Tensor weights =
        (Logits() - Exact(logsumexp).reshape({query.size(0), query.size(1), -1, 1})).exp();
    const at::Tensor dlogits =
        weights * (dy.matmul(value.mT()) - (dy * Read(call.Tensor("out"))).sum(-1, true)) * scale;
    const auto shared = [&](const at::Tensor& x) { return x.unflatten(1, {-1, shares}).sum(2); };
    return {Write(call.Tensor("query"), dlogits.matmul(key)),
            Write(call.Tensor("key"), shared(dlogits.mT().matmul(query))),
            Write(call.Tensor("value"), shared(weights.mT().matmul(dy)))};
  }

  at::Tensor mask;
  bool has_heads_first;
  at::Tensor query, key, value;
  int64_t shares;
  double scale;
};

at::Tensor MaskOf(const at::Tensor& visible) {
  return at::zeros(visible.sizes(), at::kDouble)
      .masked_fill_(~visible, -std::numeric_limits<double>::infinity());
}

// How far each key lies before each query, if their sequences along `dim` end together.
at::Tensor Distances(const Call& call, int64_t dim) {
  return at::arange(-call.Tensor("query").size(dim), 0).unsqueeze(1) -
         at::arange(-call.Tensor("key").size(dim), 0);
}

// The backends align a causal mask differently unless it is square.
at::Tensor Unmasked(const Call& call, int64_t dim) {
  const at::Tensor distances = Distances(call, dim);
  if (!call["is_causal"].toBool()) return at::ones_like(distances, at::kBool);
  TORCH_CHECK(distances.size(0) == distances.size(1), "Causal attention must be square");
  return distances.ge(0);
}

Attention Cudnn(const Call& call) {
  const at::Tensor query = call.Tensor("query");
  TORCH_CHECK(Capability() >= 80 && query.scalar_type() == at::kBFloat16 && query.size(3) <= 128 &&
                  query.size(2) > 1 && call.Tensor("key").size(2) > 1 &&
                  !call.Tensor("attn_bias").defined(),
              "cuDNN has no engine for this attention");
  return {call, /*heads_first=*/true, MaskOf(Unmasked(call, 2))};
}

Attention Flash(const Call& call) {
  const at::Tensor query = call.Tensor("query");
  const at::Tensor offsets = call.Tensor("cum_seq_q");
  TORCH_CHECK(Capability() >= 80, "FlashAttention only supports Ampere GPUs or newer");
  TORCH_CHECK(query.scalar_type() == at::kBFloat16 && query.size(-1) <= 256 &&
                  query.dim() == (offsets.defined() ? 3 : 4),
              "FlashAttention cannot take these queries");
  const at::Tensor distances = Distances(call, -3);
  at::Tensor visible = Unmasked(call, -3);
  const int64_t left = call["window_size_left"].toOptional<int64_t>().value_or(-1);
  // With only a left window, FlashAttention takes the number of keys as the right one.
  if (left >= 0) visible &= distances.le(left) & distances.ge(-distances.size(1));
  if (offsets.defined()) {
    TORCH_CHECK(offsets.scalar_type() == at::kInt && offsets.is_contiguous(),
                "The offsets must be int32");
    const at::Tensor lengths = offsets.cpu().diff();
    TORCH_CHECK(lengths.sum().item<int64_t>() == query.size(0) &&
                    lengths.max().item<int64_t>() <= call["max_q"].toInt(),
                "FlashAttention would leave some queries out");
    const at::Tensor documents = at::repeat_interleave(lengths);
    visible &= documents.unsqueeze(1).eq(documents);
  }
  return {call, /*heads_first=*/false, MaskOf(visible)};
}

Attention MemoryEfficient(const Call& call) {
  const at::Tensor query = call.Tensor("query");
  const at::Tensor bias = call.Tensor("attn_bias");
  TORCH_CHECK(query.scalar_type() == at::kFloat ||
                  (query.scalar_type() == at::kBFloat16 && Capability() >= 80),
              "Memory-efficient attention has no kernel for ", query.dtype());
  TORCH_CHECK(call.Tensor("key").size(1) == query.size(1),
              "Memory-efficient attention shares no KV heads");
  TORCH_CHECK(!bias.defined() || (bias.dtype() == query.dtype() &&
                                  bias.sizes().slice(0, 3) == query.sizes().slice(0, 3) &&
                                  bias.stride(3) == 1 && IsAligned(bias, bias.stride(2))),
              "attn_bias is not correctly aligned");
  TORCH_CHECK(!bias.defined() || !call["is_causal"].toBool());
  return {call, /*heads_first=*/true, bias.defined() ? Exact(bias) : MaskOf(Unmasked(call, 2))};
}

Values WideMatmul(const Call& call, const char* left, const at::Tensor& addend) {
  const at::Tensor a = call.Tensor(left);
  const at::Tensor out = call.Tensor("out");
  TORCH_CHECK(Capability() >= 80 && a.scalar_type() == at::kBFloat16 &&
                  call.Tensor("mat2").dtype() == a.dtype() &&
                  call["out_dtype"].toScalarType() == at::kFloat && out.scalar_type() == at::kFloat,
              "out_dtype must be float32 for bfloat16 inputs, and the dtype of out");
  const at::Tensor product = a.cpu().to(at::kFloat).mm(call.Tensor("mat2").cpu().to(at::kFloat));
  return {out.copy_(addend.defined() ? product + addend.cpu() : product)};
}

Values GroupedMatmul(const Call& call) {
  const at::Tensor a = call.Tensor("self");
  const at::Tensor b = call.Tensor("mat2");
  const at::Tensor ends = call.Tensor("offs");
  TORCH_CHECK((Capability() == 90 || Capability() == 100) && a.scalar_type() == at::kBFloat16 &&
                  b.dtype() == a.dtype(),
              "The host waits for the device in _grouped_mm");
  TORCH_CHECK(a.dim() == 2 && ends.scalar_type() == at::kInt && ends.numel() < 1024 &&
                  (b.dim() == 2 || b.size(0) == ends.numel()),
              "_grouped_mm needs int32 offsets, for fewer than 1024 groups");
  for (const at::Tensor& x : {a, b}) {
    const bool by_columns = x.stride(-2) == 1 && x.stride(-1) >= x.size(-2);
    TORCH_CHECK((by_columns || x.stride(-1) == 1) &&
                    IsAligned(x, x.stride(by_columns ? -1 : -2) | (x.dim() == 3 ? x.stride(0) : 0)),
                "_grouped_mm needs strides that are multiples of 16 bytes");
  }
  const at::Tensor left = a.cpu().to(at::kFloat);
  const at::Tensor right = b.cpu().to(at::kFloat);
  std::vector<at::Tensor> products;
  for (int64_t group = 0, begin = 0; group < ends.numel(); ++group) {
    const auto end = ends.cpu()[group].item<int64_t>();
    products.push_back(b.dim() == 3 ? left.slice(0, begin, end).mm(right[group])
                                    : left.slice(1, begin, end).mm(right.slice(0, begin, end)));
    begin = end;
  }
  return {OnGpu(b.dim() == 3 ? at::cat(products) : at::stack(products), at::kBFloat16)};
}

at::Tensor ScaledMatmul(const Call& call) {
  const at::Tensor a = call.Tensor("self");
  const at::Tensor b = call.Tensor("mat2");
  TORCH_CHECK(Capability() >= 89, "_scaled_mm needs compute capability 8.9");
  TORCH_CHECK(a.is_contiguous() && b.t().is_contiguous() && IsAligned(a, a.size(1)) &&
                  IsAligned(b, b.size(1)),
              "_scaled_mm multiplies a row-major matrix by a column-major one, in multiples of 16");
  TORCH_CHECK(a.scalar_type() != at::kFloat8_e5m2 || b.scalar_type() != at::kFloat8_e5m2,
              "_scaled_mm takes no two E5M2");
  const auto decoded = [&](const at::Tensor& x, const char* name) {
    const at::Tensor scale = call.Tensor(name);
    TORCH_CHECK(scale.scalar_type() == at::kFloat && scale.numel() == 1 && IsAligned(scale, 0),
                "A scale must be an aligned float");
    return x.cpu().to(at::kFloat) * scale.cpu();
  };
  return OnGpu(decoded(a, "scale_a").mm(decoded(b, "scale_b")), call["out_dtype"].toScalarType());
}

// CUDA's sums in float32, and the CPU's in the input's dtype.
Values LayerNormBackward(const Call& call) {
  const at::Tensor x = call.Tensor("input");
  const auto [dx, dweight, dbias] = at::native_layer_norm_backward(
      Exact(call.Tensor("grad_out")), Exact(x), {x.size(-1)}, Exact(call.Tensor("mean")),
      Exact(call.Tensor("rstd")), Exact(call.Tensor("weight")), Exact(call.Tensor("bias")),
      {true, true, true});
  return {OnGpu(dx, x.scalar_type()), OnGpu(dweight, x.scalar_type()),
          OnGpu(dbias, x.scalar_type())};
}

// By the call's name and overload.
const std::map<std::string, Values (*)(const Call&)>& Rules() {
  static const auto* const rules = new std::map<std::string, Values (*)(const Call&)>{
      {"aten::_scaled_dot_product_cudnn_attention",
       [](const Call& call) -> Values {
         const Attention attention = Cudnn(call);
         const int64_t length = attention.query.size(2);
         return {attention.Output(call),
                 attention.LogSumExp().unsqueeze(3),
                 at::Tensor(),
                 at::Tensor(),
                 length,
                 length,
                 Nothing(),
                 Nothing(),
                 at::Tensor()};
       }},
      {"aten::_scaled_dot_product_cudnn_attention_backward",
       [](const Call& call) {
         return Cudnn(call).Gradients(call, "grad_out", call.Tensor("logsumexp"));
       }},
      {"aten::_flash_attention_forward",
       [](const Call& call) -> Values {
         const Attention attention = Flash(call);
         const at::Tensor sums = attention.LogSumExp();
         return {attention.Output(call), call.Tensor("query").dim() == 3 ? sums[0].clone() : sums,
                 Nothing(), Nothing(), Nothing()};
       }},
      {"aten::_flash_attention_backward",
       [](const Call& call) {
         return Flash(call).Gradients(call, "grad_out", call.Tensor("logsumexp"));
       }},
      {"aten::_scaled_dot_product_efficient_attention",
       [](const Call& call) -> Values {
         const Attention attention = MemoryEfficient(call);
         const int64_t length = attention.query.size(2);
         return {attention.Output(call),
                 at::constant_pad_nd(attention.LogSumExp(), {0, RoundUp(length, 32) - length}),
                 Nothing(), Nothing()};
       }},
      {"aten::_scaled_dot_product_efficient_attention_backward",
       [](const Call& call) {
         Values gradients = MemoryEfficient(call).Gradients(
             call, "grad_out_",
             call.Tensor("logsumexp").narrow(2, 0, call.Tensor("query").size(2)));
         gradients.emplace_back(at::Tensor());
         return gradients;
       }},
      {"aten::mm.dtype_out", [](const Call& call) { return WideMatmul(call, "self", {}); }},
      {"aten::addmm.dtype_out",
       [](const Call& call) { return WideMatmul(call, "mat1", call.Tensor("self")); }},
      {"aten::_grouped_mm", GroupedMatmul},
      {"aten::native_layer_norm_backward", LayerNormBackward},
      {"aten::_scaled_mm", [](const Call& call) -> Values { return {ScaledMatmul(call)}; }},
      {"aten::_scaled_mm.out",
       [](const Call& call) -> Values { return {call.Tensor("out").copy_(ScaledMatmul(call))}; }},
  };
  return *rules;
}

void RunRule(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  const Values results =
      Rules().at(c10::toString(op.operator_name()))({op.schema(), torch::jit::last(*stack, count)});
  torch::jit::drop(*stack, count);
  stack->insert(stack->end(), results.begin(), results.end());
}

}  // namespace

StandIn StandInFor(const c10::OperatorHandle& op) {
  return Rules().contains(c10::toString(op.operator_name())) ? RunRule : nullptr;
}

}  // namespace tessera::fake_gpu
