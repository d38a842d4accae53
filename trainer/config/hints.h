// Guesses at what a user meant to write.
#pragma once

#include <google/protobuf/descriptor.h>

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tessera {

// The candidate that `word` is most likely a misspelling or a shortening of, if any is near.
std::optional<std::string> NearMiss(std::string_view word,
                                    const std::vector<std::string>& candidates);

// Every field under a message, by its path.
using Schema = std::map<std::string, const google::protobuf::FieldDescriptor*>;
Schema ListFields(const google::protobuf::Descriptor& root);

// For a path that is not in the schema: the field that was meant, or else those that could be.
std::string HintForUnknownField(const Schema& schema, const std::string& path);

// How a field's value is written.
std::string HintForValue(const google::protobuf::FieldDescriptor& field);

}  // namespace tessera
