// The models and data sources that a trainer binary knows, by the type of their config message.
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
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "configs/config.pb.h"
#include "models/model.h"
#include "trainer/data/batch_source.h"

namespace tessera {

struct SourceRequest {
  const config::Data* data = nullptr;
  bool validation = false;
  uint64_t seed = 0;
  Model::Input input = Model::Input::kTokens;
  std::optional<int64_t> vocab_size;  // The model's.
  bool has_tokenizer = false;         // Whether one came with its weights.
  // For `plan`, which looks at no values. The source is to open no file.
  bool shapes_only = false;
  bool trains = true;  // If not, the command only evaluates.
};

// Makers run on every rank. They report a mistake in the config as absl::InvalidArgumentError.
class Registry {
 public:
  using ModelOrError = absl::StatusOr<std::shared_ptr<Model>>;
  using SourceOrError = absl::StatusOr<std::unique_ptr<BatchSource>>;

  template <typename Message>
  void AddModel(std::function<ModelOrError(const Message&, const ModelLayout&)> make) {
    models_[Message::descriptor()] = [make = std::move(make)](const auto& message,
                                                              const auto& layout) {
      return make(google::protobuf::DynamicCastMessage<Message>(message), layout);
    };
  }

  // `make` gives null if there is no validation data.
  template <typename Message>
  void AddSource(std::function<SourceOrError(const Message&, const SourceRequest&)> make) {
    sources_[Message::descriptor()] = [make = std::move(make)](const auto& message,
                                                               const auto& request) {
      return make(google::protobuf::DynamicCastMessage<Message>(message), request);
    };
  }

  ModelOrError MakeModel(const config::Model& model, const ModelLayout& layout) const;
  SourceOrError MakeSource(const SourceRequest& request) const;

 private:
  template <typename Result, typename Argument>
  using Makers = std::map<const google::protobuf::Descriptor*,
                          std::function<Result(const google::protobuf::Message&, const Argument&)>>;

  Makers<ModelOrError, ModelLayout> models_;
  Makers<SourceOrError, SourceRequest> sources_;
};

}  // namespace tessera
