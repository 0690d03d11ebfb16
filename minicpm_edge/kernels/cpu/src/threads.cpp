// A job waits for its tasks and never for a thread. So a worker that is asleep, that has lost its core to another
// program, or that did not survive a fork holds nobody up: the others take its share.
#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <system_error>
#include <thread>

namespace edge {
namespace {

constexpr int kMaxThreads = 256;
// Long enough to bridge the gaps within a pass, and short enough to leave the cores to Python between passes.
constexpr std::chrono::microseconds kSpin{100};

// A thread's own tasks are neighbours, so that it reads one stream of weights.
struct alignas(kCacheLine) Share {
  std::atomic<int> left{0};
  int end = 0;
};

struct Pool {
  std::mutex busy;
  int started = 1;
  std::atomic<int> threads{1};
  void (*run)(const void*, int) = nullptr;
  const void* context = nullptr;
  Share shares[kMaxThreads];
  alignas(kCacheLine) std::atomic<unsigned> jobs{0};
  alignas(kCacheLine) std::atomic<unsigned> unfinished{0};
};

// Never destroyed, since its workers outlive `main`.
Pool& pool = *new Pool;

void wait_for_change(const std::atomic<unsigned>& value, unsigned from) {
  auto until = std::chrono::steady_clock::now() + kSpin;
  while (value.load(std::memory_order_acquire) == from) {
    if (std::chrono::steady_clock::now() > until) value.wait(from);
  }
}

// The job is read only after a task has been claimed, and until that task is reported the job cannot change.
void help(int self) {
  unsigned done = 0;
  for (int threads = pool.threads, turn = 0; turn < threads; ++turn) {
    Share& share = pool.shares[(self + turn) % threads];
    for (int left = share.left; left > 0;) {
      if (share.left.compare_exchange_weak(left, left - 1)) {
        pool.run(pool.context, share.end - left);
        ++done;
        left = share.left;
      }
    }
  }
  if (done && (pool.unfinished -= done) == 0) pool.unfinished.notify_one();
}

void serve(int self) {
  while (true) {
    unsigned job = pool.jobs;
    if (self < pool.threads) help(self);
    wait_for_change(pool.jobs, job);
  }
}

}  // namespace

void set_threads(int count) {
  std::lock_guard lock(pool.busy);
  count = std::clamp(count, 1, kMaxThreads);
  try {
    for (; pool.started < count; ++pool.started) std::thread(serve, pool.started).detach();
  } catch (const std::system_error&) {
    // A container may limit them. Those that started will do.
  }
  pool.threads = std::min(count, pool.started);
}

int thread_count() { return pool.threads; }

void run_tasks(int count, void (*run)(const void*, int), const void* context) {
  std::unique_lock lock(pool.busy, std::try_to_lock);
  int threads = pool.threads;
  if (!lock || threads == 1 || count <= 1) {
    for (int task = 0; task < count; ++task) run(context, task);
    return;
  }
  pool.run = run;
  pool.context = context;
  pool.unfinished = count;
  for (int thread = 0, begin = 0; thread < threads; ++thread) {
    int end = static_cast<int>(int64_t{count} * (thread + 1) / threads);
    pool.shares[thread].end = end;
    pool.shares[thread].left = end - begin;
    begin = end;
  }
  ++pool.jobs;
  pool.jobs.notify_all();
  help(0);
  while (unsigned left = pool.unfinished) wait_for_change(pool.unfinished, left);
}

}  // namespace edge
