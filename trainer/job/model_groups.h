// Connects a model with the meshes of a layout: the groups that it computes with, and those that
// hold its parameters.
//
// A parameter belongs to a module's mesh if its Sharding has that module's tensor group.
#pragma once

#include "absl/status/status.h"
#include "models/model.h"
#include "parallel/layout.h"
#include "parallel/world.h"
#include "trainer/data_parallel/options.h"
#include "trainer/job/stage_plan.h"

namespace tessera {

// Its other fields are the defaults. It is a collective.
ModelLayout ModelGroupsOf(World& world, const Layout& layout);

// It is an error if the model made no use of a degree.
absl::Status CheckUsesLayout(const Model& model, const Layout& layout);

// Adds `groups_of` and `elsewhere` to the options. It is a collective.
DataParallelOptions PlaceParameters(DataParallelOptions options, const Model& model,
                                    const StagePlan& plan, World& world, const Layout& layout);

}  // namespace tessera
