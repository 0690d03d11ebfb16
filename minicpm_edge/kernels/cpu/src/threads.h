// The threads that share a kernel's work, and their scratch memory.
#pragma once

#include <cstddef>
#include <memory>
#include <new>

namespace edge {

constexpr size_t kCacheLine = 64;

// The caller counts as one of them.
void set_threads(int count);
int thread_count();

void run_tasks(int count, void (*run)(const void* context, int task), const void* context);

// Calls `run(0)` to `run(count - 1)`, on any threads and in any order.
template <class Run>
void parallel(int count, const Run& run) {
  run_tasks(count, [](const void* context, int task) { (*static_cast<const Run*>(context))(task); }, &run);
}

// The same, for light work on rows of `width` values: a little of it is not worth handing out.
template <class Run>
void each_row(int rows, size_t width, const Run& run) {
  if (rows * width >= 8192) return parallel(rows, run);
  for (int row = 0; row < rows; ++row) run(row);
}

// Kept from call to call as a `thread_local`, since fresh pages cost more than the work done on them.
template <class T>
class Scratch {
 public:
  // What it held before is lost.
  T* reserve(size_t count) {
    if (count > count_) {
      data_.reset(static_cast<T*>(::operator new(count * sizeof(T), std::align_val_t(kCacheLine))));
      count_ = count;
    }
    return data_.get();
  }

 private:
  struct Free {
    void operator()(T* data) const { ::operator delete(data, std::align_val_t(kCacheLine)); }
  };
  std::unique_ptr<T, Free> data_;
  size_t count_ = 0;
};

}  // namespace edge
