#include "trainer/registry.h"

#include <google/protobuf/json/json.h>

#include <algorithm>
#include <string_view>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "parallel/status.h"
#include "trainer/config/messages.h"

namespace tessera {
namespace {

using google::protobuf::Any;
using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using AnyMessage = Registry::AnyMessage;

// In the config.json that `export` writes by default, this key has the type of the message.
constexpr const char* kTypeKey = "@type";

// The message by which a block of the config chooses what to make, and what is registered for it.
template <typename Value>
struct Registered {
  std::unique_ptr<AnyMessage> message;
  const Value* value = nullptr;
};

// The field of the block's `oneof kind` that is set, or null.
const FieldDescriptor* KindOf(const AnyMessage& block) {
  return block.GetReflection()->GetOneofFieldDescriptor(
      block, block.GetDescriptor()->FindOneofByName("kind"));
}

// The first kind in config.proto.
const FieldDescriptor* DefaultModelKind() {
  return config::Model::descriptor()->FindOneofByName("kind")->field(0);
}

// Finds what is registered for the type of `chosen`, which is a message of config.proto, or the Any
// in the `custom` field of `block`.
template <typename Value>
absl::StatusOr<Registered<Value>> LookUp(const std::map<const Descriptor*, Value>& values,
                                         std::string_view block, const AnyMessage& chosen) {
  Registered<Value> found;
  if (const auto* const custom = google::protobuf::DynamicCastMessage<Any>(&chosen)) {
    found.message = Unpack(*custom);
  } else {
    found.message.reset(chosen.New());
    found.message->CopyFrom(chosen);
  }
  if (!found.message) {
    return BadInput(block,
                    ".custom must hold one message, as in: custom { [type.googleapis.com/my.Type] "
                    "{ ... } }");
  }
  const auto value = values.find(found.message->GetDescriptor());
  if (value == values.end()) {
    return BadInput(block, chosen.GetDescriptor() == Any::descriptor() ? ".custom" : "", " is a ",
                    found.message->GetTypeName(),
                    ", which this binary has not added to its Registry.");
  }
  found.value = &value->second;
  return found;
}

template <typename Family>
absl::StatusOr<Registered<Family>> FamilyOf(const std::map<const Descriptor*, Family>& families,
                                            const config::Model& model) {
  const FieldDescriptor* const kind = KindOf(model);
  return LookUp(
      families, "model",
      config::Model::GetReflection()->GetMessage(model, kind ? kind : DefaultModelKind()));
}

// Puts a model's message into the field of its type, or else into `custom`.
void SetKind(const AnyMessage& message, config::Model& model) {
  const auto& kinds = *config::Model::descriptor()->FindOneofByName("kind");
  for (int i = 0; i < kinds.field_count(); ++i) {
    if (kinds.field(i)->message_type() != message.GetDescriptor()) continue;
    return config::Model::GetReflection()
        ->MutableMessage(&model, kinds.field(i))
        ->CopyFrom(message);
  }
  std::ignore = model.mutable_custom()->PackFrom(message);
}

absl::StatusOr<Json> MessageToJson(const AnyMessage& message) {
  std::string text;
  TESSERA_RETURN_IF_ERROR(google::protobuf::json::MessageToJsonString(
      message, &text, {.preserve_proto_field_names = true, .unquote_int64_if_possible = true}));
  TESSERA_ASSIGN_OR_RETURN(Json json, ParseJsonObject(text, message.GetTypeName()));
  json[kTypeKey] = message.GetTypeName();
  return json;
}

// The inverse of MessageToJson. Returns false if the JSON is not of the message's type.
absl::StatusOr<bool> MessageFromJson(Json json, const std::string& file, AnyMessage& message) {
  if (json[kTypeKey] != message.GetTypeName()) return false;
  json.erase(kTypeKey);
  const absl::Status parsed = google::protobuf::json::JsonStringToMessage(DumpJson(json), &message);
  if (!parsed.ok()) return BadInput(file, ": ", parsed.message());
  return true;
}

}  // namespace

Registry::ModelOrError Registry::MakeModel(const config::Model& model,
                                           const ModelLayout& layout) const {
  TESSERA_ASSIGN_OR_RETURN(const auto family, FamilyOf(models_, model));
  return family.value->make(*family.message, layout);
}

Registry::SourceOrError Registry::MakeSource(const config::Model& model,
                                             const SourceRequest& request) const {
  const config::Data& data = *request.data;
  TESSERA_ASSIGN_OR_RETURN(const auto family, FamilyOf(models_, model));
  if (const auto& open = family.value->hooks.open_data; open && !data.has_custom()) {
    return open(*family.message, request);
  }
  const AnyMessage& chosen =
      data.has_custom() ? static_cast<const AnyMessage&>(data.custom()) : data;
  TESSERA_ASSIGN_OR_RETURN(const auto source, LookUp(sources_, "data", chosen));
  return (*source.value)(*source.message, request);
}

Registry::OptimizerOrError Registry::MakeOptimizer(const config::Optimizer& optimizer,
                                                   Kernels kernels) const {
  const FieldDescriptor* const kind = KindOf(optimizer);
  const AnyMessage& chosen =
      kind ? config::Optimizer::GetReflection()->GetMessage(optimizer, kind) : optimizer;
  TESSERA_ASSIGN_OR_RETURN(const auto found, LookUp(optimizers_, "optimizer", chosen));
  return (*found.value)(*found.message, kernels);
}

absl::StatusOr<config::Model> Registry::ImportConfig(const Json& json, const std::string& file,
                                                     const config::Model& given) const {
  std::vector<const Descriptor*> types;
  if (KindOf(given) != nullptr) {
    TESSERA_ASSIGN_OR_RETURN(const auto family, FamilyOf(models_, given));
    types.push_back(family.message->GetDescriptor());
  } else {
    for (const auto& [type, family] : models_) types.push_back(type);
    // The default kind comes last, so that its error can explain a file that no kind has
    // recognised.
    std::ranges::sort(types, {}, [](const Descriptor* type) {
      return std::pair(type == DefaultModelKind()->message_type(), type->full_name());
    });
  }
  config::Model model;
  for (const Descriptor* const type : types) {
    const std::unique_ptr<AnyMessage> message(
        google::protobuf::MessageFactory::generated_factory()->GetPrototype(type)->New());
    const auto& hook = models_.at(type).hooks.import_config;
    TESSERA_ASSIGN_OR_RETURN(const bool is_read, hook ? hook(json, file, *message)
                                                      : MessageFromJson(json, file, *message));
    if (!is_read) continue;
    SetKind(*message, model);
    break;
  }
  return model;
}

void Registry::AdaptConfig(const config::Model& given, config::Model& stored) const {
  if (KindOf(given) == nullptr || KindOf(stored) == nullptr) return;
  const auto own = FamilyOf(models_, given);
  const auto family = FamilyOf(models_, stored);
  if (!own.ok() || !family.ok() || own->value != family->value) return;
  if (const auto& hook = family->value->hooks.adapt_config) hook(*own->message, *family->message);
  SetKind(*family->message, stored);
}

absl::Status Registry::ImportWeights(const config::Model& model, ImportedWeights& weights) const {
  TESSERA_ASSIGN_OR_RETURN(const auto family, FamilyOf(models_, model));
  const auto& hook = family.value->hooks.import_weights;
  return hook ? hook(*family.message, weights) : absl::OkStatus();
}

absl::Status Registry::Export(const config::Model& model, ExportedModel& exported) const {
  TESSERA_ASSIGN_OR_RETURN(const auto family, FamilyOf(models_, model));
  if (const auto& hook = family.value->hooks.export_model) return hook(*family.message, exported);
  TESSERA_ASSIGN_OR_RETURN(exported.config, MessageToJson(*family.message));
  return absl::OkStatus();
}

absl::StatusOr<PeftLayers> Registry::LayersInPeft(const config::Model& model,
                                                  const Json& config) const {
  TESSERA_ASSIGN_OR_RETURN(const auto family, FamilyOf(models_, model));
  const auto& hook = family.value->hooks.peft_layers;
  return hook ? hook(*family.message, config) : PeftLayers();
}

absl::Status Registry::CheckPredicts(const config::Model& model) const {
  TESSERA_ASSIGN_OR_RETURN(const auto family, FamilyOf(models_, model));
  if (family.value->hooks.predict) return absl::OkStatus();
  return BadInput("predict is for model.alphafold, but this model is a ",
                  family.message->GetDescriptor()->name(), ". For text, use generate.");
}

absl::Status Registry::Predict(const config::Model& model, const PredictRequest& request) const {
  TESSERA_RETURN_IF_ERROR(CheckPredicts(model));
  TESSERA_ASSIGN_OR_RETURN(const auto family, FamilyOf(models_, model));
  return family.value->hooks.predict(*family.message, request);
}

config::Config Registry::WithDefaults(config::Config config) const {
  // A model that this binary does not know stays as it is.
  if (const auto family = FamilyOf(models_, config.model()); family.ok()) {
    WriteOutDefaults(*family->message);
    if (const auto& hook = family->value->hooks.fill_defaults) hook(*family->message);
    SetKind(*family->message, *config.mutable_model());
  }
  WriteOutDefaults(config);
  return config;
}

}  // namespace tessera
