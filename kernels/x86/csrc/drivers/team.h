// Threads that stay in one parallel region for many drivers, and spin between them.
#pragma once

#include <exception>
#include <thread>
#include <utility>

#include "runtime.h"

namespace pq {

// The leader offers each follower its share, and takes back what was not begun by the time that it has done its own.
// It therefore never waits for a thread that the system has not let start.
class Team {
 public:
  explicit Team(int size) : seats_(size) {}

  int size() const { return seats_.size(); }

  // As run_on_threads, for at most size() threads. Only the leader calls it.
  void run(int threads, const std::function<void(int)>& body) {
    for (int i = 1; i < threads; ++i)
      seats_[i].body = &body, seats_[i].state.store(kOffered, std::memory_order_release);
    seats_[0].body = &body;
    work(0);
    for (int i = 1; i < threads; ++i) take(i);
    for (int i = 1; i < threads; ++i) wait(i, [](State state) { return state == kIdle; });
    std::exception_ptr error;
    for (int i = 0; i < threads; ++i) {
      if (seats_[i].error) error = std::exchange(seats_[i].error, nullptr);
    }
    if (error) std::rethrow_exception(error);
  }

  void follow(int seat) {
    while (wait(seat, [](State state) { return state == kOffered || state == kDismissed; }) == kOffered) take(seat);
  }

  void dismiss() {
    for (Seat& seat : seats_) seat.state.store(kDismissed, std::memory_order_release);
  }

 private:
  enum State { kIdle, kOffered, kTaken, kDismissed };

  struct alignas(128) Seat {
    std::atomic<State> state = kIdle;
    const std::function<void(int)>* body = nullptr;
    std::exception_ptr error;
  };

  void take(int seat) {
    std::atomic<State>& state = seats_[seat].state;
    State offered = kOffered;
    if (state.load(std::memory_order_relaxed) != kOffered || !state.compare_exchange_strong(offered, kTaken)) return;
    work(seat);
    state.store(kIdle, std::memory_order_release);
  }

  void work(int seat) {
    try {
      (*seats_[seat].body)(seat);
    } catch (...) {
      seats_[seat].error = std::current_exception();
    }
  }

  template <class Condition>
  State wait(int seat, Condition condition) const {
    constexpr int kSpins = 1000;  // after which the thread that it waits for may need this very core
    for (int64_t spins = 0;; ++spins) {
      if (const State state = seats_[seat].state.load(std::memory_order_acquire); condition(state)) return state;
      if (spins > kSpins) std::this_thread::yield();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
  }

  std::vector<Seat> seats_;
};

}  // namespace pq
