// Prints docs/config.md from the comments of config.proto. It fails on a field that has none.
//
//   tools/bazel run //tools:config_reference >docs/config.md
#include <google/protobuf/compiler/importer.h>
#include <google/protobuf/descriptor.h>
#include <google/protobuf/descriptor.pb.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <iostream>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "trainer/families/built_ins.h"

namespace {

namespace protobuf = google::protobuf;

constexpr const char* kHeading = R"(# Config reference

`tools/bazel run //tools:config_reference` prints this page from [config.proto](../configs/config.proto). Every field
may be left out. [The trainer](trainer.md#configs) says how configs merge, and [how large](trainer.md#limits) a value may be.
)";

// As one line of Markdown.
template <typename Descriptor>
std::string CommentOn(const Descriptor& described) {
  protobuf::SourceLocation place;
  described.GetSourceLocation(&place);
  std::string text = absl::StrReplaceAll(place.leading_comments + place.trailing_comments,
                                         {{"\n", " "}, {"*", "\\*"}, {"|", "\\|"}});
  absl::RemoveExtraAsciiWhitespace(&text);
  return text;
}

bool HasSection(const protobuf::FieldDescriptor& field) {
  return field.message_type() != nullptr && field.message_type()->file() == field.file();
}

std::string TypeOf(const protobuf::FieldDescriptor& field) {
  std::string type(field.message_type() != nullptr ? field.message_type()->name()
                                                   : field.type_name());
  if (HasSection(field)) type = absl::StrCat("[", type, "](#", absl::AsciiStrToLower(type), ")");
  return field.is_repeated() ? "list of " + type : type;
}

void AddValues(const protobuf::Message& message, std::map<std::string, std::string>& values) {
  std::vector<const protobuf::FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  for (const protobuf::FieldDescriptor* const field : fields) {
    if (field->message_type() != nullptr) {
      AddValues(message.GetReflection()->GetMessage(message, field), values);
    } else if (!values.contains(std::string(field->full_name()))) {  // Of the first model with it.
      protobuf::TextFormat::PrintFieldValueToString(message, field, -1,
                                                    &values[std::string(field->full_name())]);
    }
  }
}

// The defaults that the built-in models keep in their options structs, by the field's full name.
std::map<std::string, std::string> ModelDefaults() {
  tessera::Registry registry;
  tessera::AddBuiltIns(registry);
  std::map<std::string, std::string> values;
  const auto& kinds = *tessera::config::Model::descriptor()->FindOneofByName("kind");
  for (int i = 0; i < kinds.field_count(); ++i) {
    tessera::config::Config config;
    tessera::config::Model::GetReflection()->MutableMessage(config.mutable_model(), kinds.field(i));
    AddValues(registry.WithDefaults(config).model(), values);
  }
  return values;
}

std::string DefaultOf(const protobuf::FieldDescriptor& field) {
  protobuf::FieldDescriptorProto proto;
  field.CopyTo(&proto);
  static const auto* const of_models = new std::map(ModelDefaults());
  if (const auto value = of_models->find(std::string(field.full_name()));
      value != of_models->end()) {
    proto.set_default_value(value->second);
  }
  return proto.has_default_value() ? absl::StrCat("`", proto.default_value(), "`") : "";
}

std::string MeaningOf(const protobuf::FieldDescriptor& field) {
  std::string text = CommentOn(field);
  if (text.empty() && !HasSection(field)) {
    throw std::runtime_error(absl::StrCat(field.full_name(), " has no comment."));
  }
  if (const protobuf::OneofDescriptor* const choice = field.real_containing_oneof()) {
    std::vector<std::string> others;
    for (int i = 0; i < choice->field_count(); ++i) {
      if (choice->field(i) != &field)
        others.push_back(absl::StrCat("`", choice->field(i)->name(), "`"));
    }
    if (!others.empty()) {
      absl::StrAppend(&text, text.empty() ? "" : " ", "It replaces ",
                      absl::StrJoin(others, " and "), ".");
    }
  }
  for (int i = 0; field.enum_type() != nullptr && i < field.enum_type()->value_count(); ++i) {
    const protobuf::EnumValueDescriptor& value = *field.enum_type()->value(i);
    const std::string comment = CommentOn(value);
    absl::StrAppend(&text, "<br>`", value.name(), "`", comment.empty() ? "" : ": ", comment);
  }
  return text;
}

// Each message comes after the first that holds it.
void PrintSections(const protobuf::Descriptor& message,
                   std::vector<const protobuf::Descriptor*>& printed) {
  if (std::ranges::count(printed, &message) > 0) return;
  printed.push_back(&message);
  const std::string comment = CommentOn(message);
  std::cout << "\n## " << message.name() << "\n\n"
            << comment << (comment.empty() ? "" : "\n\n")
            << "| Field | Type | Default | Meaning |\n|---|---|---|---|\n";
  for (int i = 0; i < message.field_count(); ++i) {
    const protobuf::FieldDescriptor& field = *message.field(i);
    std::cout << "| `" << field.name() << "` | " << TypeOf(field) << " | " << DefaultOf(field)
              << " | " << MeaningOf(field) << " |\n";
  }
  for (int i = 0; i < message.field_count(); ++i) {
    if (HasSection(*message.field(i))) PrintSections(*message.field(i)->message_type(), printed);
  }
}

}  // namespace

int main() try {
  protobuf::compiler::DiskSourceTree tree;
  tree.MapPath("", ".");
  protobuf::DescriptorPoolDatabase built_in(*protobuf::DescriptorPool::generated_pool());
  protobuf::compiler::SourceTreeDescriptorDatabase files(&tree, &built_in);
  const protobuf::DescriptorPool pool(&files);
  const protobuf::FileDescriptor* const file = pool.FindFileByName("configs/config.proto");
  if (file == nullptr) throw std::runtime_error("Cannot read configs/config.proto.");
  std::cout << kHeading;
  std::vector<const protobuf::Descriptor*> printed;
  PrintSections(*file->FindMessageTypeByName("Config"), printed);
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
