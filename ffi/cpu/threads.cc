#include "cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <thread>
#include <vector>

#include "cpu/product.h"

namespace megamoe::cpu {
namespace {

// A waiting thread stays awake this long, which covers what XLA does between two calls of a
// decoding step. An idle worker yields its core meanwhile. A caller does not, or a busy neighbour
// would cost it a time slice in every loop.
constexpr std::chrono::microseconds kSpinTime(200);

using Clock = std::chrono::steady_clock;

// Each worker starts on a range of its own, then helps with the others.
class Loop {
 public:
  Loop(int count, int workers, const std::function<void(int, int)>& body)
      : ranges_(workers), unfinished_(count), body_(body) {
    for (int worker = 0; worker < workers; ++worker) {
      ranges_[worker].next = int64_t{count} * worker / workers;
      ranges_[worker].end = int64_t{count} * (worker + 1) / workers;
    }
  }

  // Nothing may unwind the caller while another thread follows `body_`, so `wait` throws it.
  template <class Action>
  void attempt(Action action) {
    try {
      action();
    } catch (...) {
      if (!has_failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  void work(int worker) {
    int finished = 0, previous = -1;
    for (size_t step = 0; step < ranges_.size(); ++step) {
      Range& range = ranges_[(worker + step) % ranges_.size()];
      for (int index; (index = range.next++) < range.end; ++finished) {
        attempt([&] { body_(index, previous); });
        previous = index;
      }
    }
    if (finished > 0 && (unfinished_ -= finished) == 0) unfinished_.notify_one();
  }

  void wait() {
    const auto deadline = Clock::now() + kSpinTime;
    while (const int left = unfinished_) {
      if (Clock::now() > deadline) unfinished_.wait(left);
    }
    if (error_) std::rethrow_exception(error_);
  }

 private:
  struct alignas(kCacheLine) Range {
    std::atomic<int> next;
    int end;
  };

  std::vector<Range> ranges_;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr error_;
  std::atomic<int> unfinished_;
  // A task that starts after the caller has returned finds no index, so it never follows this.
  const std::function<void(int, int)>& body_;
};

// Where a worker that has finished a loop looks for the next. Decoding a token is some hundred
// short loops, and the pool would often put the thread to sleep between them.
class alignas(kCacheLine) Mailbox {
 public:
  using Letter = std::shared_ptr<Loop>;

  // False if nobody is looking.
  bool deliver(const Letter& letter) {
    State expected = kOpen;
    if (!state_.compare_exchange_strong(expected, kFilling)) return false;
    letter_ = letter;
    state_ = kFull;
    return true;
  }

  // Null if none comes in time, or if another thread is looking already.
  Letter await() {
    State expected = kClosed;
    if (!state_.compare_exchange_strong(expected, kOpen)) return nullptr;
    const auto deadline = Clock::now() + kSpinTime;
    while (state_ != kFull) {
      expected = kOpen;
      if (Clock::now() > deadline && state_.compare_exchange_strong(expected, kClosed))
        return nullptr;
      std::this_thread::yield();
    }
    Letter letter = std::move(letter_);
    state_ = kClosed;
    return letter;
  }

 private:
  enum State { kClosed, kOpen, kFilling, kFull };

  std::atomic<State> state_ = kClosed;
  Letter letter_;
};

Mailbox& mailbox_of(int worker) {
  constexpr int kMailboxes = 256;
  static auto* const mailboxes = new Mailbox[kMailboxes];  // A worker may outlast `main`.
  return mailboxes[worker % kMailboxes];
}

}  // namespace

void parallel_for(const Threads& threads, int count, const std::function<void(int, int)>& body) {
  const int workers = std::max(1, std::min(threads.count, count));
  const auto loop = std::make_shared<Loop>(count, workers, body);
  for (int worker = 1; worker < workers; ++worker) {
    if (mailbox_of(worker).deliver(loop)) continue;
    const auto help = [loop, worker] {
      for (auto next = loop; next; next = mailbox_of(worker).await()) next->work(worker);
    };
    loop->attempt([&] { threads.schedule(help); });
  }
  loop->work(0);
  loop->wait();
}

}  // namespace megamoe::cpu
