#include "trainer/families/hugging_face/config_keys.h"

#include <utility>

#include "absl/base/no_destructor.h"
#include "parallel/status.h"

namespace tessera {
namespace {

const Json& NullJson() {
  static const absl::NoDestructor<Json> null;
  return *null;
}

}  // namespace

ConfigKeys::ConfigKeys(Mode mode, Json& json, const Json& defaults, std::string prefix,
                       absl::Status& error)
    : mode_(mode), json_(json), defaults_(defaults), prefix_(std::move(prefix)), error_(error) {}

const Json& ConfigKeys::operator[](const char* key) const {
  if (has(key)) return json_[key];
  return has_default(key) ? defaults_[key] : NullJson();
}

void ConfigKeys::Set(const char* key, Json value) const {
  if (!reads()) json_[key] = std::move(value);
}

void ConfigKeys::MapAliased(const char* key, const char* alias, int64_t& value) const {
  if (!reads()) json_.erase(alias);
  Map(has(alias) && !has(key) ? alias : key, value);
}

void ConfigKeys::Expect(const char* key, const Json& only) const {
  if ((*this)[key].is_null() || (*this)[key] == only) return;
  if (reads()) {
    Refuse(key, only.is_null() ? "that is not supported" : "only " + only.dump() + " is supported");
  } else {
    json_.erase(key);
  }
}

void ConfigKeys::Need(bool condition, std::string_view what) const {
  if (!reads() && !condition) error_.Update(BadInput(what));
}

void ConfigKeys::Refuse(const char* key, std::string_view why) const {
  error_.Update(
      BadInput(prefix_, key, " is ", DumpJson((*this)[key]).substr(0, 200), ", but ", why, "."));
}

void ConfigKeys::RefuseAbsent(const char* key) const {
  error_.Update(BadInput(prefix_, key, " is missing."));
}

ConfigKeys ConfigKeys::Inside(const char* key) const {
  // An absent object takes the default, which is copied in so that it can be read like any other.
  if (!json_.is_object()) json_ = Json::object();
  Json& inner = json_[key];
  if (inner.is_null() && has_default(key)) inner = defaults_[key];
  if (!inner.is_null() && !inner.is_object()) Refuse(key, "must be an object");
  return {Mode::kRead, inner, NullJson(), absl::StrCat(prefix_, key, "."), error_};
}

}  // namespace tessera
