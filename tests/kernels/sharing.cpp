// Counts how work is shared among 16 threads, on any number of cores. Each line is a name and some counts.
#include <cstdio>
#include <vector>

#include "threads.cpp"

// The tasks that are done while every thread but the caller's is held up in the first task that it takes.
int done_beside_slow_threads(int tasks) {
  std::atomic<int> done = 0, held = 0;
  auto caller = std::this_thread::get_id();
  edge::parallel(tasks, [&](int) {
    if (std::this_thread::get_id() == caller) return void(++done);
    for (++held; done + held < tasks;) std::this_thread::yield();
  });
  return done;
}

// From here on, a job is counted and not run. The light jobs, which work on single rows, are left out.
int last_job;
#define parallel(count, ...) (last_job = (count))
#define each_row(...)
#include "attention.cpp"
#include "cache.cpp"
#include "product.cpp"
#include "rounding.cpp"

using namespace edge;

int main() {
  set_threads(16);
  std::printf("beside-slow-threads %d\n", done_beside_slow_threads(128));
  // The shapes are MiniCPM5's.
  std::printf("products");
  for (int outputs : {2048, 2560, 12288, 130560}) {
    project({{{Matrix(outputs, 2048, Format::bf16, 8), {}}}, 2048, outputs}, nullptr, 1, nullptr);
    std::printf(" %d", last_job);
  }
  for (int length : {512, 2048, 8192}) {
    std::printf("\nattention-%d", length);
    for (int rows : {1, 8, 32}) {
      Cache cache{nullptr, nullptr, length, true};
      attend(Pass({16, 2, 128, 1e-6f, 5e6f}, {{0, length - rows, rows, rows}}, true), {&cache, 1}, {}, false, nullptr);
      std::printf(" %d", last_job);
    }
  }
}
