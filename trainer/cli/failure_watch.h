// Ends all ranks of a job when one fails, so that only the first failure is printed.
//
// Each rank has a thread that polls for an alarm key in the c10d store, which the first rank to
// fail sets. In a roll call, each thread then writes what its rank is doing, which shows the rank
// that kept the others waiting. Finally each thread ends its process, even if the main thread is
// stuck.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "parallel/call_history.h"
#include "parallel/rendezvous.h"

namespace tessera {

// Describes what a rank is doing, from its collectives. `history` is null while the rank is joining
// the job.
std::string AnswerToRollCall(const CallHistory* history);

// Returns a line for each distinct answer, with the ranks that wait in a collective last. `answers`
// is indexed by rank, and has an empty string for a rank that did not answer.
std::string DescribeRollCall(const std::vector<std::string>& answers);

class FailureWatch {
 public:
  // At most one of the ranks that share `has_reported` prints a failure, even if they cannot reach
  // the store.
  FailureWatch(Rendezvous place, std::atomic_flag& has_reported);

  void Start(const c10::intrusive_ptr<c10d::Store>& store);
  void Follow(std::shared_ptr<const CallHistory> history);

  // Prints the failure if it is the job's first, and ends the process with the first failure's
  // status.
  [[noreturn]] void Fail(const std::string& failure, int status);

  // Whether the job that uses `store` has raised its alarm. Throws if the store has gone.
  static bool HasFailed(c10d::Store& store);
  // Ends the job's ranks without printing anything. For a process that is not one of those ranks.
  static void Abandon(c10d::Store& store, int status);

 private:
  struct Shared;

  Rendezvous place_;
  std::atomic_flag& has_reported_;
  c10::intrusive_ptr<c10d::Store> store_;
  // Keeps the store alive, on the rank that serves it.
  c10::intrusive_ptr<c10d::Store> server_;
  std::shared_ptr<Shared> shared_;  // Shared with the watching thread, which outlives this object.
};

}  // namespace tessera
