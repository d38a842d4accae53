#include "trainer/cli/exit_status.h"

#include <c10/util/Exception.h>

#include <cstdio>
#include <exception>
#include <new>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/catching.h"
#include "base/format.h"
#include "trainer/report/log.h"

namespace tessera {
namespace {

constexpr const char* kOutOfMemory =
    "Out of memory. A smaller data.micro_batch_size, recompute { every: 1 } or more ranks under "
    "FSDP take less, and the command plan predicts how much. ";

// The CPU's allocator throws a plain c10::Error.
bool IsOutOfMemory(const std::exception& error) {
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
         dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
         absl::StrContains(error.what(), "can't allocate memory");
}

}  // namespace

int ExitStatus(const absl::Status& status) {
  if (status.ok()) return 0;
  if (absl::IsCancelled(status)) return kResumable;
  return absl::IsInvalidArgument(status) || absl::IsDataLoss(status) ? kBadInput : kFailed;
}

int PrintError(const absl::Status& status) {
  if (!status.ok()) absl::FPrintF(stderr, "%s\n", PrintableLines(status.message()));
  return ExitStatus(status);
}

int Guarded(const std::function<int()>& run,
            const std::function<void(const std::string&)>& report) {
  std::string failure;
  try {
    const int status = run();
    if (status != 0 || (std::fflush(stdout) == 0 && std::ferror(stdout) == 0)) return status;
    return PrintError(absl::UnavailableError("Could not write to standard output."));
  } catch (const std::exception& error) {
    LogError(error.what());
    failure = (IsOutOfMemory(error) ? kOutOfMemory : "") + MessageOf(error);
  }
  report(failure);
  return kFailed;
}

}  // namespace tessera
