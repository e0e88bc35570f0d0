#include "cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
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

  bool is_finished() const { return unfinished_ == 0; }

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
  // False if no worker attends it, or if that worker's loop is still under way.
  bool deliver(const std::shared_ptr<Loop>& loop) {
    {
      const std::lock_guard lock(mutex_);
      if (!loop_ || !loop_->is_finished()) return false;
      loop_ = loop;
    }
    ++deliveries_;
    return true;
  }

  // Works on `loop`, and then on each that is delivered in time.
  void attend(std::shared_ptr<Loop> loop, int worker) {
    std::unique_lock lock(mutex_);
    if (loop_) {  // Another thread attends it.
      lock.unlock();
      return loop->work(worker);
    }
    for (loop_ = loop; loop; loop = loop_) {
      const unsigned seen = deliveries_;
      lock.unlock();
      loop->work(worker);
      const auto deadline = Clock::now() + kSpinTime;
      while (deliveries_ == seen && Clock::now() < deadline) std::this_thread::yield();
      lock.lock();
      if (loop_ == loop) loop_ = nullptr;
    }
  }

 private:
  std::mutex mutex_;
  std::shared_ptr<Loop> loop_;
  std::atomic<unsigned> deliveries_ = 0;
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
    const auto help = [loop, worker] { mailbox_of(worker).attend(loop, worker); };
    loop->attempt([&] { threads.schedule(help); });
  }
  loop->work(0);
  loop->wait();
}

}  // namespace megamoe::cpu
