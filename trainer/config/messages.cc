#include "trainer/config/messages.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/text_format.h>

#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"

namespace tessera {
namespace {

using google::protobuf::Any;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

void MergeAnyOver(const Any& overlay, Any& base) {
  const std::unique_ptr<Message> top = Unpack(overlay);
  const std::unique_ptr<Message> bottom = Unpack(base);
  if (top && bottom && top->GetDescriptor() == bottom->GetDescriptor()) {
    MergeOver(*top, *bottom);
    std::ignore = base.PackFrom(*bottom);
  } else if (!overlay.type_url().empty()) {
    base = overlay;
  }
}

// Reading an unset field gives its default.
void WriteOutDefault(Message& message, const FieldDescriptor* field) {
  const Reflection& access = *message.GetReflection();
  const auto rewrite = [&](auto get, auto set) {
    (access.*set)(&message, field, (access.*get)(message, field));
  };
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return rewrite(&Reflection::GetInt32, &Reflection::SetInt32);
    case FieldDescriptor::CPPTYPE_INT64:
      return rewrite(&Reflection::GetInt64, &Reflection::SetInt64);
    case FieldDescriptor::CPPTYPE_UINT64:
      return rewrite(&Reflection::GetUInt64, &Reflection::SetUInt64);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return rewrite(&Reflection::GetDouble, &Reflection::SetDouble);
    case FieldDescriptor::CPPTYPE_BOOL:
      return rewrite(&Reflection::GetBool, &Reflection::SetBool);
    case FieldDescriptor::CPPTYPE_ENUM:
      return rewrite(&Reflection::GetEnum, &Reflection::SetEnum);
    case FieldDescriptor::CPPTYPE_UINT32:
      return rewrite(&Reflection::GetUInt32, &Reflection::SetUInt32);
    case FieldDescriptor::CPPTYPE_FLOAT:
      return rewrite(&Reflection::GetFloat, &Reflection::SetFloat);
    case FieldDescriptor::CPPTYPE_STRING:
      return access.SetString(&message, field, access.GetString(message, field));
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return;
  }
}

std::unique_ptr<Message> WithOwnDefaults(const Message& message) {
  std::unique_ptr<Message> whole(message.New());
  whole->CopyFrom(message);
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* const field = message.GetDescriptor()->field(i);
    if (field->has_default_value() && field->real_containing_oneof() == nullptr) {
      WriteOutDefault(*whole, field);
    }
  }
  return whole;
}

void Flatten(const Message& message, const std::string& prefix,
             std::map<std::string, std::string>& values) {
  const auto* const any = google::protobuf::DynamicCastMessage<Any>(&message);
  if (const std::unique_ptr<Message> inner = any ? Unpack(*any) : nullptr) {
    values[prefix + "type"] = inner->GetTypeName();
    Flatten(*inner, prefix, values);
    return;
  }
  const std::unique_ptr<Message> whole = WithOwnDefaults(message);
  const Reflection& access = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  access.ListFields(*whole, &fields);
  for (const FieldDescriptor* const field : fields) {
    const bool is_list = field->is_repeated();
    for (int i = 0; i < (is_list ? access.FieldSize(*whole, field) : 1); ++i) {
      const std::string path =
          absl::StrCat(prefix, field->name(), is_list ? absl::StrCat("[", i, "]") : "");
      if (field->message_type() == nullptr) {
        google::protobuf::TextFormat::Printer printer;
        printer.SetUseUtf8StringEscaping(true);
        printer.PrintFieldValueToString(*whole, field, is_list ? i : -1, &values[path]);
      } else {
        Flatten(is_list ? access.GetRepeatedMessage(*whole, field, i)
                        : access.GetMessage(*whole, field),
                path + ".", values);
      }
    }
  }
}

}  // namespace

std::map<std::string, std::string> Flatten(const Message& message) {
  std::map<std::string, std::string> values;
  Flatten(message, "", values);
  return values;
}

void MergeOver(const Message& overlay, Message& base) {
  if (const auto* const any = google::protobuf::DynamicCastMessage<Any>(&overlay)) {
    MergeAnyOver(*any, google::protobuf::DynamicCastMessage<Any>(base));
    return;
  }
  const Reflection& access = *base.GetReflection();
  const std::unique_ptr<Message> rest(overlay.New());
  rest->CopyFrom(overlay);
  std::vector<const FieldDescriptor*> fields;
  access.ListFields(overlay, &fields);
  for (const FieldDescriptor* const field : fields) {
    if (field->is_repeated()) {
      access.ClearField(&base, field);
    } else if (field->message_type() != nullptr) {
      MergeOver(access.GetMessage(overlay, field), *access.MutableMessage(&base, field));
      access.ClearField(rest.get(), field);
    }
  }
  base.MergeFrom(*rest);
}

void ClearList(Message& message, std::string_view path) {
  const size_t dot = path.find('.');
  const FieldDescriptor* const field =
      message.GetDescriptor()->FindFieldByName(path.substr(0, dot));
  if (field == nullptr) return;
  const Reflection& access = *message.GetReflection();
  if (field->is_repeated()) {
    access.ClearField(&message, field);
  } else if (dot != std::string_view::npos && field->message_type() != nullptr &&
             access.HasField(message, field)) {
    ClearList(*access.MutableMessage(&message, field), path.substr(dot + 1));
  }
}

void WriteOutDefaults(Message& message) {
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  const Reflection& access = *message.GetReflection();
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor* const field = type.field(i);
    const auto* const choice = field->real_containing_oneof();
    if (field->has_default_value() && (choice == nullptr || !access.HasOneof(message, choice))) {
      WriteOutDefault(message, field);
    }
    if (field->is_repeated() || field->message_type() == nullptr ||
        field->message_type()->file() != type.file()) {
      continue;
    }
    if (choice == nullptr || access.HasField(message, field)) {
      WriteOutDefaults(*access.MutableMessage(&message, field));
    }
  }
}

std::string ToText(const Message& message) {
  google::protobuf::TextFormat::Printer printer;
  printer.SetExpandAny(true);
  printer.SetUseUtf8StringEscaping(true);
  std::string text;
  std::ignore = printer.PrintToString(message, &text);
  return text;
}

std::unique_ptr<Message> Unpack(const Any& any) {
  std::string name;
  if (!Any::ParseAnyTypeUrl(any.type_url(), &name)) return nullptr;
  const auto* const type =
      google::protobuf::DescriptorPool::generated_pool()->FindMessageTypeByName(name);
  if (type == nullptr) return nullptr;
  std::unique_ptr<Message> message(
      google::protobuf::MessageFactory::generated_factory()->GetPrototype(type)->New());
  return any.UnpackTo(message.get()) ? std::move(message) : nullptr;
}

}  // namespace tessera
