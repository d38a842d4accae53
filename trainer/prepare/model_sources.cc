#include "trainer/prepare/model_sources.h"

#include <functional>
#include <map>
#include <regex>
#include <set>
#include <utility>
#include <vector>

#include "base/files.h"
#include "parallel/agree.h"
#include "parallel/status.h"
#include "trainer/checkpoint/adapters.h"
#include "trainer/checkpoint/peft_folder.h"
#include "trainer/job/stored_model.h"
#include "trainer/prepare/hub.h"

namespace tessera {
namespace {

bool OnFirstRank(const Group& everyone, const std::function<bool()>& holds) {
  return !FromFirstRank(everyone, [&] { return holds() ? "yes" : ""; }).value().empty();
}

bool IsAdapter(const Group& everyone, const std::string& path) {
  return !path.empty() && OnFirstRank(everyone, [&] { return IsPeftFolder(WithHome(path)); });
}

Fetch FetchFor(bool first_rank_reads) {
  return first_rank_reads ? Fetch::kWeightsOnFirstRank : Fetch::kWeights;
}

absl::StatusOr<ModelPlace> LocateBaseOf(World& world, const std::string& adapter, Fetch fetch) {
  const auto read = [&]() -> absl::StatusOr<std::string> {
    TESSERA_ASSIGN_OR_RETURN(const BaseName base, ReadBaseName(adapter));
    if (IsHubId(base.name) || (!base.name.empty() && Exists(base.name))) {
      return DumpJson(Json::array({base.name, base.revision}));
    }
    return BadInput("The adapter in ", adapter, " names the base \"", base.name,
                    "\", which is not here. Name the base in model.pretrained, and the adapter in "
                    "init.from.");
  };
  TESSERA_ASSIGN_OR_RETURN(const std::string text, FromFirstRank(world.Everyone(), read));
  const Json base = Json::parse(text);
  return Locate(world, base[0], base[1], fetch);
}

// Patterns for exactly the `adapted` layers, with * for the numbers of blocks and experts where all
// of them are adapted.
std::set<std::string> PatternsFor(const std::vector<std::string>& adapted, const PeftLayers& all) {
  const std::regex number(R"(\.\d+(?=\.))");
  const auto general = [&](const std::string& name) {
    return std::regex_replace(name, number, ".*");
  };
  const std::set<std::string> chosen(adapted.begin(), adapted.end());
  std::map<std::string, bool> is_complete;
  for (const PeftLayer& layer : all) {
    for (const auto& expert : layer.parts) {
      for (const PeftLayer::Part& part : expert) {
        is_complete.emplace(general(part.layer), true).first->second &= chosen.contains(part.layer);
      }
    }
  }
  std::set<std::string> patterns;
  for (const std::string& name : chosen)
    patterns.insert(is_complete[general(name)] ? general(name) : name);
  return patterns;
}

// Reads the adapter, and fills the unset fields of `lora` from it.
absl::StatusOr<Adapter> ImportAdapter(const std::string& folder, const Json& base_config,
                                      const Registry& registry, MergedConfig& config) {
  const config::Lora given = config.config().lora();
  TESSERA_ASSIGN_OR_RETURN(const PeftLayers layers,
                           registry.LayersInPeft(config.config().model(), base_config));
  TESSERA_ASSIGN_OR_RETURN(Adapter adapter,
                           ReadPeftFolder(folder, layers, given.has_rank() ? given.rank() : 0,
                                          given.has_alpha() ? given.alpha() : 0));
  config::Config stored;
  stored.mutable_lora()->set_rank(adapter.rank);
  stored.mutable_lora()->set_alpha(adapter.alpha);
  for (const std::string& pattern : PatternsFor(AdaptedLayers(adapter.factors), layers)) {
    stored.mutable_lora()->add_modules(pattern);
  }
  config.MergeUnder(std::move(stored), folder + "/" + kAdapterConfig);
  return adapter;
}

absl::StatusOr<InitialState> OpenWithAdapter(const std::string& folder, MergedConfig& config,
                                             const Registry& registry, const Group& everyone) {
  if (config.config().model().from_scratch()) {
    return BadInput("model.from_scratch is true, but an adapter is nothing without its base.");
  }
  TESSERA_ASSIGN_OR_RETURN(SideFiles base_files,
                           ReadSideFiles(everyone, WithHome(config.config().model().pretrained())));
  absl::StatusOr<Adapter> adapter = ImportAdapter(
      folder, ParseJsonObject(base_files[kModelConfig], "").value_or(Json()), registry, config);
  TESSERA_RETURN_IF_ERROR(Agree(everyone, adapter.status()));
  TESSERA_ASSIGN_OR_RETURN(InitialState initial,
                           InitialState::OfNewRun(config, registry, everyone));
  initial.stored.value().tensors.merge(adapter->factors.tensors);
  initial.has_trained_adapters = true;
  absl::StrAppend(&initial.description, ", with the adapter in ", folder);
  TESSERA_ASSIGN_OR_RETURN(SideFiles own, ReadSideFiles(everyone, folder));
  own.erase(kModelConfig);
  own.merge(initial.side_files);
  initial.side_files = std::move(own);
  return initial;
}

}  // namespace

absl::StatusOr<InitialState> OpenModel(MergedConfig& config, const Registry& registry, World& world,
                                       bool plans) {
  const Group everyone = world.Everyone();
  const config::Config given = config.config();
  std::string adapter =
      IsAdapter(everyone, given.init().from()) ? WithHome(given.init().from()) : "";
  if (!adapter.empty()) config.Clear("init.from");
  const bool needs_weights =
      !plans && !given.model().from_scratch() && config.config().init().from().empty();
  const Fetch fetch = needs_weights
                          ? FetchFor(given.parallelism().fsdp().load_monolith_rank0_only())
                          : Fetch::kNoWeights;
  absl::StatusOr<ModelPlace> place =
      Locate(world, given.model().pretrained(), given.model().revision(), fetch);
  if (absl::IsInvalidArgument(place.status())) {
    return config.Locate(BadInput("model.pretrained: ", place.status().message()));
  }
  TESSERA_RETURN_IF_ERROR(place.status());
  if (!place->commit.empty()) {
    config.mutable_config().mutable_model()->set_revision(place->commit);
  } else if (given.model().has_revision()) {
    return config.Locate(BadInput("model.revision is set, but model.pretrained is no hub id."));
  }
  const bool names_adapter = adapter.empty() && IsAdapter(everyone, place->folder);
  if (names_adapter) adapter = WithHome(place->folder);
  if (names_adapter || (!adapter.empty() && place->folder.empty())) {
    TESSERA_ASSIGN_OR_RETURN(place, LocateBaseOf(world, adapter, fetch));
  }
  if (!place->folder.empty())
    config.mutable_config().mutable_model()->set_pretrained(place->folder);

  TESSERA_RETURN_IF_ERROR(AddStoredModelFields(config, registry, everyone));
  if (plans) {
    InitialState initial;
    if (!adapter.empty()) config.mutable_config().mutable_lora();
    if (place->folder.empty()) return initial;
    TESSERA_ASSIGN_OR_RETURN(initial.side_files, ReadSideFiles(everyone, WithHome(place->folder)));
    return initial;
  }
  TESSERA_ASSIGN_OR_RETURN(InitialState initial,
                           adapter.empty() ? InitialState::OfNewRun(config, registry, everyone)
                                           : OpenWithAdapter(adapter, config, registry, everyone));
  if (!needs_weights || place->hub_id.empty()) return initial;
  initial.description = absl::StrCat(place->hub_id, " at ", place->commit,
                                     adapter.empty() ? "" : ", with the adapter in " + adapter);
  if (initial.base) {
    initial.base->hub_id = place->hub_id;
    initial.base->revision = place->commit;
  }
  return initial;
}

std::string TakeMovedBase(const Group& everyone, const RunNotes& notes, MergedConfig& config) {
  std::string given = WithHome(config.config().model().pretrained());
  // Beside init.from, the run's own `model.pretrained` supplied only the side files.
  const bool is_as_before =
      config.config().model().pretrained() == notes.config.model().pretrained();
  if (!notes.base || !notes.base->is_left_out || given.empty() ||
      (is_as_before && !notes.config.init().from().empty()) ||
      !OnFirstRank(everyone, [&] { return HasPublishedWeights(given); })) {
    return "";
  }
  config.Clear("model.pretrained");
  return given;
}

absl::StatusOr<std::string> FindBase(World& world, const InitialState& initial,
                                     const std::string& moved) {
  const Base& base = initial.base.value();
  if (!moved.empty()) return moved;
  const bool is_needed = world.rank() == 0 || !initial.options.first_rank_reads;
  const absl::Status is_here =
      !is_needed || HasPublishedWeights(base.path) ? absl::OkStatus() : absl::NotFoundError("");
  if (base.hub_id.empty() || Agree(world.Everyone(), is_here).ok()) return base.path;
  TESSERA_ASSIGN_OR_RETURN(
      const ModelPlace place,
      Download(world, base.hub_id, base.revision, FetchFor(initial.options.first_rank_reads)));
  return place.folder;
}

}  // namespace tessera
