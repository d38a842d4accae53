// What the config needs to do with any protobuf message.
#pragma once

#include <google/protobuf/any.pb.h>
#include <google/protobuf/message.h>

#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace tessera {

// As MergeFrom, but a list replaces a list, and two Anys of one type are merged too.
void MergeOver(const google::protobuf::Message& overlay, google::protobuf::Message& base);

// Empties the list at a path such as "data.files", if there is one.
void ClearList(google::protobuf::Message& message, std::string_view path);

// Sets the unset fields that declare a default, also in unset blocks that are not alternatives.
void WriteOutDefaults(google::protobuf::Message& message);

// Every field that is set or declares a default, as text, by a path such as
// "data.sources[0].weight".
std::map<std::string, std::string> Flatten(const google::protobuf::Message& message);

// As a textproto.
std::string ToText(const google::protobuf::Message& message);

// Null if the Any is empty or damaged, or its type is not in this binary.
std::unique_ptr<google::protobuf::Message> Unpack(const google::protobuf::Any& any);

}  // namespace tessera
