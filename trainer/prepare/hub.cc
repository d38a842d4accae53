#include "trainer/prepare/hub.h"

#include <algorithm>
#include <regex>

#include "absl/strings/ascii.h"
#include "base/files.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/prepare/helper.h"
#include "trainer/prepare/shared_folder.h"

namespace tessera {

bool IsHubId(const std::string& name) {
  constexpr size_t kMaxLength = 200;
  return name.size() <= kMaxLength &&
         std::regex_match(name, std::regex(R"(\w[\w.-]*/\w[\w.-]*)")) &&
         !Exists(name.substr(0, name.find('/')));
}

bool IsCommit(const std::string& revision) {
  return revision.size() == 40 && std::ranges::all_of(revision, absl::ascii_isxdigit);
}

absl::StatusOr<ModelPlace> Download(World& world, const std::string& id,
                                    const std::string& revision, Fetch fetch) {
  TESSERA_ASSIGN_OR_RETURN(const Json reply,
                           AskHelper(world.Everyone(), {{"command", "download"},
                                                        {"id", id},
                                                        {"revision", revision},
                                                        {"weights", fetch != Fetch::kNoWeights}}));
  ModelPlace place{reply.at("folder"), id, reply.at("revision")};
  // The first rank reads the side files for all.
  if (fetch != Fetch::kWeights) return place;
  TESSERA_ASSIGN_OR_RETURN(place.folder, ShareFolder(world, place.folder, CacheFolder()));
  return place;
}

absl::StatusOr<ModelPlace> Locate(World& world, const std::string& name,
                                  const std::string& revision, Fetch fetch) {
  const std::string id = BroadcastText(world.Everyone(), IsHubId(name) ? name : "", 0);
  if (id.empty()) return ModelPlace{name};
  return Download(world, id, revision, fetch);
}

}  // namespace tessera
