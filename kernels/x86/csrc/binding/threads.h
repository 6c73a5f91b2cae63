// The drivers' threads, which are torch's.
#pragma once

#include "../drivers/team.h"
#include "tensor.h"

namespace pq {

inline thread_local Team* own_team = nullptr;  // that this thread leads

int thread_count() { return own_team ? own_team->size() : torch::stable::get_num_threads(); }

void run_on_threads(int threads, const std::function<void(int)>& body) {
  if (Team* const team = std::exchange(own_team, nullptr)) {  // a body that asks for threads gets only its own
    const std::unique_ptr<Team, void (*)(Team*)> restore(team, [](Team* led) { own_team = led; });
    return team->run(threads, body);
  }
  torch::stable::parallel_for(0, threads, 1, [&](int64_t begin, int64_t end) {
    for (int64_t thread = begin; thread < end; ++thread) body(thread);
  });
}

// Runs calls one after the other, and wakes the threads only once.
inline void run_as_team(const std::vector<Call>& calls) {
  Team team(thread_count());
  std::exception_ptr error;
  torch::stable::parallel_for(0, team.size(), 1, [&](int64_t seat, int64_t) {
    if (seat > 0) return team.follow(seat);
    own_team = &team;
    try {
      for (const Call& call : calls) call();
    } catch (...) {
      error = std::current_exception();
    }
    own_team = nullptr;
    team.dismiss();
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace pq
