#include "trainer/registry.h"

#include <string_view>

#include "parallel/status.h"
#include "trainer/config/messages.h"

namespace tessera {
namespace {

// Calls the maker of `custom` if there is one, and otherwise that of `usual`.
template <typename Makers, typename Argument>
auto Make(const Makers& makers, std::string_view field, const google::protobuf::Any* custom,
          const google::protobuf::Message& usual, const Argument& argument)
    -> decltype(makers.begin()->second(usual, argument)) {
  const std::unique_ptr<google::protobuf::Message> unpacked = custom ? Unpack(*custom) : nullptr;
  if (custom && !unpacked) {
    return BadInput(
        field, " must hold one message, as in: custom { [type.googleapis.com/my.Type] { ... } }");
  }
  const google::protobuf::Message& message = custom ? *unpacked : usual;
  const auto maker = makers.find(message.GetDescriptor());
  if (maker == makers.end()) {
    return BadInput(field, " is a ", message.GetTypeName(),
                    ", which this binary has not added to its Registry.");
  }
  return maker->second(message, argument);
}

}  // namespace

Registry::ModelOrError Registry::MakeModel(const config::Model& model,
                                           const ModelLayout& layout) const {
  const google::protobuf::Message& built_in =
      model.has_evoformer() ? static_cast<const google::protobuf::Message&>(model.evoformer())
                            : model.llama();
  return Make(models_, "model.custom", model.has_custom() ? &model.custom() : nullptr, built_in,
              layout);
}

Registry::SourceOrError Registry::MakeSource(const SourceRequest& request) const {
  const config::Data& data = *request.data;
  return Make(sources_, "data.custom", data.has_custom() ? &data.custom() : nullptr, data, request);
}

}  // namespace tessera
