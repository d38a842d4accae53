// What a job does about its kernels before it makes its weights.
#pragma once

#include "absl/status/statusor.h"
#include "models/model.h"
#include "parallel/layout.h"
#include "parallel/world.h"
#include "trainer/base/format.h"
#include "trainer/config/settings.h"
#include "trainer/data/batch_source.h"

namespace tessera {

// On a GPU, holds each fast op that the model will use on this data to its reference, and gives
// lines on the outcome: see SettleForms. Either source may be null. It is a collective.
absl::StatusOr<Facts> CheckKernels(World& world, const Settings& settings, const Layout& layout,
                                   const Model& model, const BatchSource* train,
                                   const BatchSource* validation);

}  // namespace tessera
