// Ends all ranks of a job when one fails, and has just that one say why.
//
// Each rank has a thread that waits at the store for an alarm, which the first rank to fail raises.
// The threads answer with what their ranks are doing, which shows who has kept the others waiting,
// and then end their processes, however stuck those are.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "parallel/call_history.h"
#include "parallel/rendezvous.h"

namespace tessera {

// `history` is null while the rank is joining the job.
std::string AnswerToRollCall(const CallHistory* history);

// A line for each distinct answer, the ranks that wait for others last. `answers` is by rank, and
// empty for one that gave none.
std::string DescribeRollCall(const std::vector<std::string>& answers);

class FailureWatch {
 public:
  // Of the ranks that share `has_spoken`, one at most prints a failure, even if they cannot reach
  // the store.
  FailureWatch(Rendezvous place, std::atomic_flag& has_spoken);

  void Start(const c10::intrusive_ptr<c10d::Store>& store);
  void Follow(std::shared_ptr<const CallHistory> history);

  // Prints the failure if it is the job's first, and ends the process with the first's status.
  [[noreturn]] void Fail(const std::string& failure, int status);

  // Whether the job of that store has raised its alarm. It throws if the store has gone.
  static bool HasFailed(c10d::Store& store);
  // Ends the job's ranks without a word, for a process that is none of them.
  static void Abandon(c10d::Store& store, int status);

 private:
  struct Shared;

  Rendezvous place_;
  std::atomic_flag& has_spoken_;
  c10::intrusive_ptr<c10d::Store> store_;
  // On the rank that serves the store, it keeps that alive.
  c10::intrusive_ptr<c10d::Store> server_;
  std::shared_ptr<Shared> shared_;  // With the thread, which outlives this.
};

}  // namespace tessera
