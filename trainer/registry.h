// What a trainer binary can run: its models, data sources and optimizers, each under the type of
// its config message, and the callbacks that follow each step.
//
//   Registry registry;
//   registry.AddModel<MyNetConfig>([](const MyNetConfig& config, const ModelLayout& layout) {
//     return std::make_shared<MyNet>(config.width(), layout.tensor);
//   });
//   return TrainerMain(argc, argv, registry);
//
// A config then chooses it with:
//
//   model { custom { [type.googleapis.com/MyNetConfig] { width: 8 } } }
#pragma once

#include <google/protobuf/message.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "configs/config.pb.h"
#include "models/model.h"
#include "trainer/checkpoint/peft_folder.h"
#include "trainer/checkpoint/stored_tensors.h"
#include "trainer/data/batch_source.h"
#include "trainer/optimizer/optimizer.h"
#include "trainer/report/metrics.h"

namespace tessera {

struct SourceRequest {
  const config::Data* data = nullptr;
  bool validation = false;
  uint64_t seed = 0;
  Model::Input input = Model::Input::kTokens;
  std::optional<int64_t> vocab_size;  // The model's.
  bool has_tokenizer = false;         // Whether a tokenizer came with the model's weights.
  // Set by `plan`, which looks at no values. The source should then open no file.
  bool shapes_only = false;
  bool trains = true;  // False if the command only evaluates.
  // Whether the loss is DPO's. models/layers/dpo.h describes its batches.
  bool wants_pairs = false;
  // The number that seeds the order of each part of a mixture, if that is not its index. A part
  // keeps its number through the phases of a run.
  std::vector<int64_t> streams;
};

// The tensors of safetensors files that a new run starts from.
struct ImportedWeights {
  StoredTensors stored;  // Rename or erase entries to match the model's parameters.
  // Only the first rank matches names, so the others can skip work that reads values.
  bool is_first_rank = true;
  // If set, a parameter for which it is true may be absent, and then starts as in a new model.
  std::function<bool(const std::string&)> may_be_missing;
  Json config;  // The config.json beside the weights, or null.
};

// The folder that `export` is about to write.
struct ExportedModel {
  StoredTensors weights;  // Under the parameters' names. Rename entries for another library.
  Json config;            // config.json. It starts as the one that the weights came with, or {}.
  at::ScalarType dtype = at::kFloat;
  int64_t sequence_length = 0;  // The length that the model was trained on.
  // The published weights that the run, or an earlier one, started from, for tensors that were not
  // trained. Empty if there were none.
  std::filesystem::path origin;
};

// The `predict` command, as each rank sees it.
struct PredictRequest {
  std::string input;  // The flags --input and --to.
  std::string to;
  const config::Data* data = nullptr;
  uint64_t seed = 0;
  Group everyone;
  // Returns the model's prediction for a batch, on the CPU. All ranks must give it the same batch.
  std::function<at::Tensor(Batch)> run;
  std::function<void(const std::string&)> say;  // Prints a line, on the first rank.
};

// A model's import, export and data. Each hook is optional, and gets the model's config message.
template <typename Message>
struct ModelHooks {
  // Reads the config.json beside stored weights into the message, for `model.pretrained` and
  // `init.from`. It returns false if the file describes another kind of model.
  std::function<absl::StatusOr<bool>(const Json&, const std::string& file, Message&)> import_config;
  // Adapts stored tensors to the model. Without it, they must already have the parameters' names.
  std::function<absl::Status(const Message&, ImportedWeights&)> import_weights;
  // By default, `export` writes the parameters under their own names, and the message as JSON, from
  // which `model.pretrained` and `init.from` read the model back.
  std::function<absl::Status(const Message&, ExportedModel&)> export_model;
  // Opens the config's `data`, unless that names a custom source. It returns null for a validation
  // request if there is no validation data. By default, Model::input chooses one of Tessera's own
  // readers.
  std::function<absl::StatusOr<std::unique_ptr<BatchSource>>(const Message&, const SourceRequest&)>
      open_data;
  // Sets the unset fields whose defaults the .proto file does not declare. A run stores its config
  // with these values, so that it resumes unchanged even if a default changes later.
  std::function<void(Message&)> fill_defaults;
  // Adapts the message that is stored with the weights to the fields that the config sets, before
  // those are merged over it. It is for stored fields that were derived from others.
  std::function<void(const Message& given, Message& stored)> adapt_config;
  // Says how the linear layers are named and fused in the model that the config.json describes, for
  // PEFT's adapters. Without it, they have the same names there.
  std::function<absl::StatusOr<PeftLayers>(const Message&, const Json&)> peft_layers;
  // Reads the request's input, and writes its predictions. It runs on every rank, and must return
  // the same status on each.
  std::function<absl::Status(const Message&, const PredictRequest&)> predict;
};

// Runs on every rank after each training step, with the metrics of that step, and may use
// collectives of the group of all ranks. On a GPU the next step may have begun. If it returns an
// error or throws on any rank, the run saves and stops with that error.
using StepCallback = std::function<absl::Status(const StepMetrics&, const Group& everyone)>;

// The `make` functions run on every rank. They report a mistake in the config as
// absl::InvalidArgumentError.
class Registry {
 public:
  using AnyMessage = google::protobuf::Message;
  using ModelOrError = absl::StatusOr<std::shared_ptr<Model>>;
  using SourceOrError = absl::StatusOr<std::unique_ptr<BatchSource>>;
  using OptimizerOrError = absl::StatusOr<std::shared_ptr<Optimizer>>;

  template <typename Message>
  void AddModel(std::function<ModelOrError(const Message&, const ModelLayout&)> make,
                ModelHooks<Message> hooks = {}) {
    Family& family = models_[Message::descriptor()] = {
        .make = Erased(std::move(make)),
        .hooks = {.import_weights = Erased(std::move(hooks.import_weights)),
                  .export_model = Erased(std::move(hooks.export_model)),
                  .open_data = Erased(std::move(hooks.open_data)),
                  .peft_layers = Erased(std::move(hooks.peft_layers)),
                  .predict = Erased(std::move(hooks.predict))}};
    if (hooks.import_config) {
      family.hooks.import_config = [hook = std::move(hooks.import_config)](
                                       const Json& json, const std::string& file, AnyMessage& any) {
        return hook(json, file, google::protobuf::DynamicCastMessage<Message>(any));
      };
    }
    if (hooks.adapt_config) {
      family.hooks.adapt_config = [hook = std::move(hooks.adapt_config)](const AnyMessage& given,
                                                                         AnyMessage& stored) {
        hook(google::protobuf::DynamicCastMessage<Message>(given),
             google::protobuf::DynamicCastMessage<Message>(stored));
      };
    }
    if (hooks.fill_defaults) {
      family.hooks.fill_defaults = [hook = std::move(hooks.fill_defaults)](AnyMessage& any) {
        hook(google::protobuf::DynamicCastMessage<Message>(any));
      };
    }
  }

  // For a validation request, `make` returns null if there is no validation data.
  template <typename Message>
  void AddSource(std::function<SourceOrError(const Message&, const SourceRequest&)> make) {
    sources_[Message::descriptor()] = Erased(std::move(make));
  }

  // `make` also gets the config's `kernels`, which most optimizers have no use for.
  template <typename Message>
  void AddOptimizer(std::function<OptimizerOrError(const Message&, Kernels)> make) {
    optimizers_[Message::descriptor()] = Erased(std::move(make));
  }

  void AddStepCallback(StepCallback callback) { callbacks_.push_back(std::move(callback)); }

  // The rest is for the trainer.

  ModelOrError MakeModel(const config::Model& model, const ModelLayout& layout) const;
  SourceOrError MakeSource(const config::Model& model, const SourceRequest& request) const;
  OptimizerOrError MakeOptimizer(const config::Optimizer& optimizer, Kernels kernels) const;
  const std::vector<StepCallback>& step_callbacks() const { return callbacks_; }

  // Returns the model that a config.json describes. If `given` names a kind of model, only that
  // kind is tried. The result has no kind set if none of the kinds tried recognises the file.
  absl::StatusOr<config::Model> ImportConfig(const Json& json, const std::string& file,
                                             const config::Model& given) const;
  void AdaptConfig(const config::Model& given, config::Model& stored) const;
  absl::Status ImportWeights(const config::Model& model, ImportedWeights& weights) const;
  absl::Status Export(const config::Model& model, ExportedModel& exported) const;
  absl::StatusOr<PeftLayers> LayersInPeft(const config::Model& model, const Json& config) const;
  absl::Status CheckPredicts(const config::Model& model) const;
  absl::Status Predict(const config::Model& model, const PredictRequest& request) const;

  // Returns `config` with the kind of model, and every field that has a default, set explicitly.
  config::Config WithDefaults(config::Config config) const;

 private:
  template <typename Result, typename Argument>
  using Maker = std::function<Result(const AnyMessage&, Argument)>;
  template <typename Value>
  using ByType = std::map<const google::protobuf::Descriptor*, Value>;

  struct Family {
    Maker<ModelOrError, const ModelLayout&> make;
    ModelHooks<AnyMessage> hooks;
  };

  // Wraps `function` to take a message whose type is known only at run time.
  template <typename Result, typename Message, typename Argument>
  static Maker<Result, Argument> Erased(std::function<Result(const Message&, Argument)> function) {
    if (!function) return nullptr;
    return [function = std::move(function)](const AnyMessage& any, Argument argument) {
      return function(google::protobuf::DynamicCastMessage<Message>(any), argument);
    };
  }

  ByType<Family> models_;
  ByType<Maker<SourceOrError, const SourceRequest&>> sources_;
  ByType<Maker<OptimizerOrError, Kernels>> optimizers_;
  std::vector<StepCallback> callbacks_;
};

}  // namespace tessera
