// A stream is a thread that does its tasks in order. Device memory is the process's own.
#pragma once
#include <cuda_runtime_api.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

using Task = std::function<void()>;
using Graph = std::vector<Task>;

class Stream {
 public:
  Graph* capture = nullptr;  // While it is set, tasks are recorded there and not run.

  static Stream& of(cudaStream_t handle);

  // Like a real launch, it blocks while the queue is full.
  void add(Task task) {
    if (capture) return capture->push_back(task);
    std::call_once(started_, [this] { std::thread(&Stream::work, this).detach(); });
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return tasks_.size() < 1024; });
    tasks_.push_back(task);
    changed_.notify_all();
  }

  // How many tasks it has been given.
  size_t end() {
    std::lock_guard lock(mutex_);
    return finished_ + tasks_.size();
  }

  bool has_reached(size_t position) {
    std::lock_guard lock(mutex_);
    return finished_ >= position;
  }

  void wait_for(size_t position) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return finished_ >= position; });
  }

 private:
  void work() {
    for (std::unique_lock lock(mutex_);;) {
      changed_.wait(lock, [this] { return !tasks_.empty(); });
      Task task = tasks_.front();
      lock.unlock();
      task();
      lock.lock();
      tasks_.pop_front();
      finished_++;
      changed_.notify_all();
    }
  }

  std::once_flag started_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  size_t finished_ = 0;
};
