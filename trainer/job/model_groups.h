// Connects a model with the meshes of a Layout: the process groups that it computes with, and those
// over which its parameters are sharded and replicated.
//
// A module with its own tensor-parallel degree has its own mesh. A parameter belongs to that mesh
// if its Sharding has the module's tensor group.
#pragma once

#include "absl/status/status.h"
#include "models/model.h"
#include "parallel/layout.h"
#include "parallel/world.h"
#include "trainer/data_parallel/options.h"
#include "trainer/job/stage_plan.h"

namespace tessera {

// Creates the groups that a model is constructed with. The result's other fields keep their
// defaults. A collective.
ModelLayout ModelGroupsOf(World& world, const Layout& layout);

// It is an error if the layout has a context, module or expert degree that the model does not use.
absl::Status CheckUsesLayout(const Model& model, const Layout& layout);

// It is an error unless each data-parallel rank, with its tensor and axial groups, computes the
// whole gradient of its own samples, as clipping each sample's gradient needs.
absl::Status CheckKeepsSamplesApart(const Model& model, const Layout& layout);

// Returns `options` with `groups_of` (the parameters that need their own data-parallel groups) and
// `elsewhere` (the tensors of other pipeline stages) filled in. A collective.
DataParallelOptions PlaceParameters(DataParallelOptions options, const Model& model,
                                    const StagePlan& plan, World& world, const Layout& layout);

}  // namespace tessera
