#include "trainer/config/options.h"

#include <stdexcept>

#include "absl/strings/str_cat.h"

namespace tessera::options_internal {

const FieldDescriptor* FindField(const Message& message, std::string_view name,
                                 FieldDescriptor::CppType type, bool is_list) {
  const FieldDescriptor* const field = message.GetDescriptor()->FindFieldByName(name);
  if (field != nullptr && field->cpp_type() == type && field->is_repeated() == is_list)
    return field;
  throw std::logic_error(absl::StrCat("An options struct lists the field ", name, ", so ",
                                      message.GetTypeName(), " needs ",
                                      is_list ? "a repeated " : "an optional ",
                                      FieldDescriptor::CppTypeName(type), " of that name."));
}

}  // namespace tessera::options_internal
