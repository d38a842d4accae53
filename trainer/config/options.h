// Converts a config message to the plain options struct that a library takes, field by field.
//
// The struct holds the defaults, and names its fields in a ForEachField method:
//
//   struct Options {
//     void ForEachField(const auto& visit) { visit("dim", dim); }
//     int64_t dim = 128;
//   };
//   const auto options = OptionsFrom<Options>(message);
//
// A field is an int64_t, a double, a bool, a std::optional of one of those, another such struct, or
// an enum whose values are in the order of the message's. A field that the message lacks, or has
// with another type, throws.
#pragma once

#include <google/protobuf/message.h>

#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

namespace tessera {
namespace options_internal {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

template <typename T>
constexpr FieldDescriptor::CppType kType = FieldDescriptor::CPPTYPE_MESSAGE;
template <typename T>
  requires std::is_enum_v<T>
constexpr FieldDescriptor::CppType kType<T> = FieldDescriptor::CPPTYPE_ENUM;
template <>
inline constexpr FieldDescriptor::CppType kType<int64_t> = FieldDescriptor::CPPTYPE_INT64;
template <>
inline constexpr FieldDescriptor::CppType kType<double> = FieldDescriptor::CPPTYPE_DOUBLE;
template <>
inline constexpr FieldDescriptor::CppType kType<bool> = FieldDescriptor::CPPTYPE_BOOL;
template <typename T>
constexpr FieldDescriptor::CppType kType<std::optional<T>> = kType<T>;

const FieldDescriptor* FindField(const Message& message, std::string_view name,
                                 FieldDescriptor::CppType type);

template <typename T>
void Read(const Message& message, const FieldDescriptor* field, T& value) {
  const google::protobuf::Reflection& access = *message.GetReflection();
  if constexpr (kType<T> == FieldDescriptor::CPPTYPE_INT64) {
    value = access.GetInt64(message, field);
  } else if constexpr (kType<T> == FieldDescriptor::CPPTYPE_DOUBLE) {
    value = access.GetDouble(message, field);
  } else if constexpr (kType<T> == FieldDescriptor::CPPTYPE_BOOL) {
    value = access.GetBool(message, field);
  } else {
    value = static_cast<T>(access.GetEnum(message, field)->index());
  }
}

template <typename T>
void Write(Message& message, const FieldDescriptor* field, const T& value) {
  const google::protobuf::Reflection& access = *message.GetReflection();
  if constexpr (requires { value.has_value(); }) {
    if (value.has_value()) Write(message, field, value.value());
  } else if constexpr (kType<T> == FieldDescriptor::CPPTYPE_INT64) {
    access.SetInt64(&message, field, value);
  } else if constexpr (kType<T> == FieldDescriptor::CPPTYPE_DOUBLE) {
    access.SetDouble(&message, field, value);
  } else if constexpr (kType<T> == FieldDescriptor::CPPTYPE_BOOL) {
    access.SetBool(&message, field, value);
  } else {
    access.SetEnum(&message, field, field->enum_type()->value(static_cast<int>(value)));
  }
}

}  // namespace options_internal

// A field that the message does not set keeps the struct's default.
template <typename Options>
Options OptionsFrom(const google::protobuf::Message& message) {
  using options_internal::kType;
  Options options;
  options.ForEachField([&]<typename T>(std::string_view name, T& value) {
    const auto* const field = options_internal::FindField(message, name, kType<T>);
    if (!message.GetReflection()->HasField(message, field)) return;
    if constexpr (kType<T> == google::protobuf::FieldDescriptor::CPPTYPE_MESSAGE) {
      value = OptionsFrom<T>(message.GetReflection()->GetMessage(message, field));
    } else {
      options_internal::Read(message, field, value);
    }
  });
  return options;
}

// Sets each field that the message leaves out to the struct's default, unless that is std::nullopt.
template <typename Options>
void FillDefaults(google::protobuf::Message& message) {
  using options_internal::kType;
  Options().ForEachField([&]<typename T>(std::string_view name, const T& value) {
    const auto* const field = options_internal::FindField(message, name, kType<T>);
    if constexpr (kType<T> == google::protobuf::FieldDescriptor::CPPTYPE_MESSAGE) {
      FillDefaults<T>(*message.GetReflection()->MutableMessage(&message, field));
    } else if (!message.GetReflection()->HasField(message, field)) {
      options_internal::Write(message, field, value);
    }
  });
}

}  // namespace tessera
