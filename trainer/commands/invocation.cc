#include "trainer/commands/invocation.h"

#include <ATen/Parallel.h>

#include <iostream>
#include <sstream>

#include "parallel/cuda/runtime.h"
#include "parallel/status.h"
#include "trainer/agree.h"
#include "trainer/report/log.h"
#include "trainer/report/out_folder.h"

namespace tessera {
namespace {

// While it lives, takes the lines that Gloo prints on connecting out of std::cout.
class WithoutGlooChatter {
 public:
  WithoutGlooChatter() : real_(std::cout.rdbuf(held_.rdbuf())) {}
  WithoutGlooChatter(const WithoutGlooChatter&) = delete;
  WithoutGlooChatter& operator=(const WithoutGlooChatter&) = delete;
  ~WithoutGlooChatter() {
    std::cout.rdbuf(real_);
    for (std::string line; std::getline(held_, line);) {
      if (!line.starts_with("[Gloo]")) std::cout << line << '\n';
    }
  }

 private:
  std::stringstream held_;
  std::streambuf* real_;
};

std::string Several(size_t count, std::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

}  // namespace

absl::Status Invocation::LogInto(const std::string& folder) const {
  TESSERA_RETURN_IF_ERROR(Agree(world.Everyone(), CreateFolder(folder)));
  StartLog(folder, world.rank());
  return absl::OkStatus();
}

void Invocation::Introduce(const Job& job) const {
  console.Say(absl::StrCat("Layout:     ", DescribeLayout(job), "; ", world.DescribeBackends(),
                           "; ",
                           world.device().is_cuda() ? "one " + cuda::NameOf(world.device())
                                                    : Several(at::get_num_threads(), "thread"),
                           " a rank\n", job.Describe()));
}

absl::StatusOr<Job> CreateJob(const MergedConfig& config, const Registry& registry, World& world,
                              Job::Purpose purpose) {
  const WithoutGlooChatter quiet;
  absl::StatusOr<Job> job = Job::Create(config.config(), registry, world, purpose);
  if (!job.ok()) return config.Locate(job.status());
  return job;
}

std::string DescribeLayout(const Job& job) {
  const Layout& layout = job.layout();
  const size_t ranks = layout.mesh().ranks().size();
  if (ranks == 1) return "1 rank";
  const bool by_sequence = layout.tensor_degree() > 1 && job.settings().sequence_parallel;
  return absl::StrCat(ranks, " ranks as ", layout.ToString(),
                      by_sequence ? " with sequence parallelism" : "");
}

}  // namespace tessera
