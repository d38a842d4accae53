// A config merged from several textprotos, which remembers where each field was set.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "configs/config.pb.h"

namespace tessera {

class MergedConfig {
 public:
  // `origin` is a flag or the like, for errors. After one, the config is unchanged.
  absl::Status MergeText(std::string_view text, const std::string& origin);
  absl::Status MergeFile(const std::string& file);

  // Takes from `base` what nothing has set.
  void MergeUnder(config::Config base, const std::string& origin);

  // Unsets a field, by its whole path.
  void Clear(const std::string& path);

  const config::Config& config() const { return config_; }

  // What last set a field: "FILE:LINE", or the origin of a text. Empty if nothing did.
  std::string WhereSet(const std::string& path) const;

  // Spells out the fields that an error names by the end of their path, such as "llama.heads", and
  // puts in front where the first of them that the user set was set.
  absl::Status Locate(const absl::Status& status) const;

 private:
  absl::Status Merge(std::string_view raw, const std::string& origin, bool has_lines);

  config::Config config_;
  std::map<std::string, std::string> places_;
};

}  // namespace tessera
