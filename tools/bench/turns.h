// Times steps side by side. Ranks are threads with a core each, the sides take turns step by step,
// and a step is a forward and a backward pass.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "parallel/world.h"
#include "trainer/job/job.h"

namespace tessera {

using Step = std::function<void()>;

double Now();  // In seconds.

// The milliseconds of [sides, rounds], after a round to warm up.
at::Tensor TakeTurns(World& world, const std::vector<Step>& sides, int rounds);

double Median(const at::Tensor& values);
// The median, and the range of the middle half.
std::string Spread(const at::Tensor& ratios);

// The medium workload with a vocabulary of bytes, under these pieces of config.
std::shared_ptr<Job> Llama(World& world, const std::string& text, const std::string& more = "");
Step StepOf(const std::shared_ptr<Job>& job);

// A main function that takes [ROUNDS [TABLE]], and prints that table or all.
int PrintTables(std::span<char*> arguments,
                const std::map<std::string, void (*)(int rounds)>& tables);

}  // namespace tessera
