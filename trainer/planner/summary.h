// Formats a prediction or a search as text, JSON, a Chrome trace or an HTML page.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "trainer/planner/hardware.h"
#include "trainer/planner/prediction.h"
#include "trainer/planner/search.h"
#include "trainer/report/page.h"
#include "trainer/report/trace.h"

namespace tessera {

std::string Describe(const Prediction& prediction, const Hardware& hardware);
nlohmann::ordered_json ToJson(const Prediction& prediction, const Hardware& hardware);
Trace TraceOf(const Prediction& prediction);
Page PageOf(const Prediction& prediction, const Hardware& hardware, const Search* search = nullptr);

std::string Describe(const Search& search, const Hardware& hardware);
nlohmann::ordered_json ToJson(const Search& search, const Hardware& hardware);

}  // namespace tessera
