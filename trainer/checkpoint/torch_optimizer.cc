#include "trainer/checkpoint/torch_optimizer.h"

#include <ATen/ATen.h>
#include <torch/optim.h>

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "parallel/status.h"

namespace tessera {
namespace {

namespace optim = torch::optim;

// A parameter's state, field by field. The tensors are shaped like the parameter, or undefined.
struct Fields {
  std::unique_ptr<optim::OptimizerParamState> state;
  std::map<std::string, at::Tensor*> tensors;
  int64_t* step = nullptr;
};

// Returns the fields of a copy of `known` that shares its tensors, or of a new state if it is null.
Fields FieldsOf(const optim::Optimizer& optimizer, const optim::OptimizerParamState* known) {
  Fields fields;
  const auto make = [&]<typename State>(State fresh) -> State& {
    fields.state = known ? known->clone() : std::make_unique<State>(std::move(fresh));
    return static_cast<State&>(*fields.state);
  };
  const auto adam = [&](auto& state) {
    fields.tensors = {{"exp_avg", &state.exp_avg()},
                      {"exp_avg_sq", &state.exp_avg_sq()},
                      {"max_exp_avg_sq", &state.max_exp_avg_sq()}};
    fields.step = &state.step();
  };
  if (dynamic_cast<const optim::Adam*>(&optimizer)) {
    adam(make(optim::AdamParamState()));
  } else if (dynamic_cast<const optim::AdamW*>(&optimizer)) {
    adam(make(optim::AdamWParamState()));
  } else if (dynamic_cast<const optim::RMSprop*>(&optimizer)) {
    auto& state = make(optim::RMSpropParamState());
    fields.tensors = {{"square_avg", &state.square_avg()},
                      {"momentum_buffer", &state.momentum_buffer()},
                      {"grad_avg", &state.grad_avg()}};
    fields.step = &state.step();
  } else if (dynamic_cast<const optim::Adagrad*>(&optimizer)) {
    auto& state = make(optim::AdagradParamState());
    fields.tensors = {{"sum", &state.sum()}};
    fields.step = &state.step();
  } else {
    TORCH_CHECK(dynamic_cast<const optim::SGD*>(&optimizer),
                "Only the state of SGD, Adam, AdamW, RMSprop and Adagrad is known. Add that of "
                "another optimizer to the shards yourself.");
    fields.tensors = {{"momentum_buffer", &make(optim::SGDParamState()).momentum_buffer()}};
  }
  return fields;
}

Shards UpdatedBy(const optim::Optimizer& optimizer, const Shards& model) {
  std::map<const void*, const Shard*> by_tensor;
  for (const Shard& shard : model) by_tensor[shard.values.unsafeGetTensorImpl()] = &shard;
  Shards updated;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      const auto shard = by_tensor.find(parameter.unsafeGetTensorImpl());
      TORCH_CHECK(shard != by_tensor.end(),
                  "The optimizer updates a tensor that is not the model's");
      updated.push_back(*shard->second);
    }
  }
  return updated;
}

std::string NameOf(std::string_view field, const Shard& parameter) {
  return absl::StrCat("optimizer/", field, "/", parameter.name);
}

}  // namespace

Shards WithOptimizer(Shards model, const optim::Optimizer& optimizer) {
  FieldsOf(optimizer, nullptr);  // Throws for an unknown optimizer, even before the first step.
  for (const Shard& parameter : UpdatedBy(optimizer, model)) {
    const auto state = optimizer.state().find(parameter.values.unsafeGetTensorImpl());
    if (state == optimizer.state().end()) continue;
    const Fields fields = FieldsOf(optimizer, state->second.get());
    for (const auto& [field, tensor] : fields.tensors) {
      if (tensor->defined()) model.push_back({NameOf(field, parameter), parameter.region, *tensor});
    }
    if (fields.step) {
      model.push_back(
          Shard::Whole(NameOf("step", parameter), at::scalar_tensor(*fields.step, at::kLong)));
    }
  }
  return model;
}

absl::Status LoadWithOptimizer(const Checkpoint& checkpoint, Shards model,
                               optim::Optimizer& optimizer) {
  struct Loaded {
    void* parameter;
    Fields fields;
    at::Tensor step;
  };
  std::vector<Loaded> states;
  for (const Shard& parameter : UpdatedBy(optimizer, model)) {
    Loaded loaded{parameter.values.unsafeGetTensorImpl(), FieldsOf(optimizer, nullptr),
                  at::zeros({}, at::kLong)};
    const size_t before = model.size();
    for (const auto& [field, tensor] : loaded.fields.tensors) {
      if (!checkpoint.stored().tensors.contains(NameOf(field, parameter))) continue;
      *tensor = at::zeros_like(parameter.values);
      model.push_back({NameOf(field, parameter), parameter.region, *tensor});
    }
    if (model.size() == before) continue;
    if (loaded.fields.step) model.push_back(Shard::Whole(NameOf("step", parameter), loaded.step));
    states.push_back(std::move(loaded));
  }
  TESSERA_RETURN_IF_ERROR(checkpoint.Load(model));
  for (auto& [parameter, fields, step] : states) {
    if (fields.step) *fields.step = step.item<int64_t>();
    optimizer.state()[parameter] = std::move(fields.state);
  }
  return absl::OkStatus();
}

}  // namespace tessera
