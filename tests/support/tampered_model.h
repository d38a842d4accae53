// Wraps a model, with the same parameters and stages, so that a test can inject a fault.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "models/model.h"

namespace tessera {

class TamperedModel final : public Model {
 public:
  // Called in place of each stage of the inner model.
  using Run = std::function<Stage::Output(const Stage&, const std::vector<at::Tensor>& inputs,
                                          const MicroBatch&)>;

  TamperedModel(std::shared_ptr<Model> inner, Run run)
      : inner_(std::move(inner)), run_(std::move(run)) {
    for (const auto& child : inner_->named_children()) register_module(child.key(), child.value());
  }

  std::vector<Stage> Stages() override {
    std::vector<Stage> stages = inner_->Stages();
    for (Stage& stage : stages) {
      stage.run = [this, own = stage](const auto& inputs, const MicroBatch& batch) {
        return run_(own, inputs, batch);
      };
    }
    return stages;
  }

  std::vector<LossTerm> LossTerms() const override { return inner_->LossTerms(); }
  bool splits_context() const override { return inner_->splits_context(); }
  std::optional<int64_t> vocab_size() const override { return inner_->vocab_size(); }

 private:
  std::shared_ptr<Model> inner_;
  Run run_;
};

}  // namespace tessera
