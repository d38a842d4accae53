// Converts between a config message and the plain options struct that a library takes, field by
// field.
//
// The struct holds the defaults, and names its fields in a ForEachField method:
//
//   struct Options {
//     void ForEachField(const auto& visit) { visit("dim", dim); }
//     int64_t dim = 128;
//   };
//   const auto options = OptionsFrom<Options>(message);
//
// A field is an int64_t, a double, a bool, another such struct, an enum whose values are in the
// order of the message's, or a std::optional or std::vector of one of those. A field that the
// message lacks, or has with another type, throws.
#pragma once

#include <google/protobuf/message.h>

#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>
#include <vector>

namespace tessera {

// A field that the message does not set keeps its value in `options`.
template <typename Options>
Options OptionsFrom(const google::protobuf::Message& message, Options options = {});

// Sets each field that the message leaves out to its value in `options`, unless that is
// std::nullopt.
template <typename Options>
void FillFrom(Options options, google::protobuf::Message& message);

template <typename Options>
void FillDefaults(google::protobuf::Message& message) {
  FillFrom(Options(), message);
}

namespace options_internal {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// The type of a member's values, without any std::optional or std::vector around it.
template <typename T>
struct ElementOf : std::type_identity<T> {};
template <typename T>
  requires requires { typename T::value_type; }
struct ElementOf<T> : std::type_identity<typename T::value_type> {};
template <typename T>
using Element = ElementOf<T>::type;

template <typename T>
constexpr bool kIsList = std::is_same_v<T, std::vector<Element<T>>>;

template <typename T>
constexpr FieldDescriptor::CppType TypeOf() {
  if (std::is_same_v<Element<T>, int64_t>) return FieldDescriptor::CPPTYPE_INT64;
  if (std::is_same_v<Element<T>, double>) return FieldDescriptor::CPPTYPE_DOUBLE;
  if (std::is_same_v<Element<T>, bool>) return FieldDescriptor::CPPTYPE_BOOL;
  return std::is_enum_v<Element<T>> ? FieldDescriptor::CPPTYPE_ENUM
                                    : FieldDescriptor::CPPTYPE_MESSAGE;
}

const FieldDescriptor* FindField(const Message& message, std::string_view name,
                                 FieldDescriptor::CppType type, bool is_list);

// `index` is that of a list's element, or -1.
template <typename T>
T Read(const Message& message, const FieldDescriptor* field, int index) {
  const google::protobuf::Reflection& access = *message.GetReflection();
  if constexpr (std::is_same_v<T, int64_t>) {
    return index < 0 ? access.GetInt64(message, field)
                     : access.GetRepeatedInt64(message, field, index);
  } else if constexpr (std::is_same_v<T, double>) {
    return index < 0 ? access.GetDouble(message, field)
                     : access.GetRepeatedDouble(message, field, index);
  } else if constexpr (std::is_same_v<T, bool>) {
    return index < 0 ? access.GetBool(message, field)
                     : access.GetRepeatedBool(message, field, index);
  } else if constexpr (std::is_enum_v<T>) {
    return static_cast<T>(
        (index < 0 ? access.GetEnum(message, field) : access.GetRepeatedEnum(message, field, index))
            ->index());
  } else {
    return OptionsFrom<T>(index < 0 ? access.GetMessage(message, field)
                                    : access.GetRepeatedMessage(message, field, index));
  }
}

// Sets the field, or appends to a list.
template <typename T>
void Write(Message& message, const FieldDescriptor* field, const T& value) {
  const google::protobuf::Reflection& access = *message.GetReflection();
  const bool adds = field->is_repeated();
  if constexpr (std::is_same_v<T, int64_t>) {
    adds ? access.AddInt64(&message, field, value) : access.SetInt64(&message, field, value);
  } else if constexpr (std::is_same_v<T, double>) {
    adds ? access.AddDouble(&message, field, value) : access.SetDouble(&message, field, value);
  } else if constexpr (std::is_same_v<T, bool>) {
    adds ? access.AddBool(&message, field, value) : access.SetBool(&message, field, value);
  } else if constexpr (std::is_enum_v<T>) {
    const auto* const named = field->enum_type()->value(static_cast<int>(value));
    adds ? access.AddEnum(&message, field, named) : access.SetEnum(&message, field, named);
  } else {
    FillFrom(value,
             adds ? *access.AddMessage(&message, field) : *access.MutableMessage(&message, field));
  }
}

}  // namespace options_internal

template <typename Options>
Options OptionsFrom(const google::protobuf::Message& message, Options options) {
  namespace internal = options_internal;
  const google::protobuf::Reflection& access = *message.GetReflection();
  options.ForEachField([&]<typename T>(std::string_view name, T& value) {
    const auto* const field =
        internal::FindField(message, name, internal::TypeOf<T>(), internal::kIsList<T>);
    if constexpr (internal::kIsList<T>) {
      for (int i = 0; i < access.FieldSize(message, field); ++i) {
        value.push_back(internal::Read<internal::Element<T>>(message, field, i));
      }
    } else if constexpr (std::is_aggregate_v<T>) {
      value = OptionsFrom(access.GetMessage(message, field), value);
    } else if (access.HasField(message, field)) {
      value = internal::Read<internal::Element<T>>(message, field, -1);
    }
  });
  return options;
}

template <typename Options>
void FillFrom(Options options, google::protobuf::Message& message) {
  namespace internal = options_internal;
  const google::protobuf::Reflection& access = *message.GetReflection();
  options.ForEachField([&]<typename T>(std::string_view name, const T& value) {
    const auto* const field =
        internal::FindField(message, name, internal::TypeOf<T>(), internal::kIsList<T>);
    if constexpr (internal::kIsList<T>) {
      if (access.FieldSize(message, field) > 0) return;
      for (const auto& element : value) internal::Write(message, field, element);
    } else if (field->message_type() != nullptr || !access.HasField(message, field)) {
      if constexpr (std::is_same_v<T, internal::Element<T>>) {
        internal::Write(message, field, value);
      } else if (value.has_value()) {
        internal::Write(message, field, value.value());
      }
    }
  });
}

}  // namespace tessera
