// The threads that share a step.
//
// There is no barrier: a round ends when its tasks are done, by whichever threads were running. So
// on a busy machine nobody waits for a thread that has no core, unless it holds a task.
#pragma once

#include <pthread.h>
#include <stdint.h>

#include <atomic>

#include "system.h"

namespace txl {

class Team {
 public:
  ~Team() { stop(); }

  // Does nothing if the threads are running.
  txl_status start(int threads);
  // After a fork, the child has none of the threads.
  void forget_threads();

  int size() const { return size_; }
  // Each thread starts on a run of its own, in order, so it can tell what to prefetch.
  int first_task(int thread, int tasks) const { return int(int64_t{tasks} * thread / size_); }

  // Calls work(task, thread) for each task. The caller is thread 0.
  template <class Work>
  void run(int tasks, bool worth_sharing, const Work& work) {
    if (!worth_sharing || tasks == 1 || size_ == 1) {
      for (int task = 0; task < tasks; ++task) work(task, 0);
      return;
    }
    share(tasks, &work, [](const void* w, int task, int thread) {
      (*static_cast<const Work*>(w))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int, int);

  struct alignas(64) Member {
    std::atomic<uint64_t> tasks;  // the next one, and in the high half the end
    Team* team;
    pthread_t thread;
  };

  // Something to wait for: by spinning at first, then by yielding the core, then asleep.
  struct alignas(64) Signal {
    std::atomic<int> value{0}, sleepers{0};
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

    void add(int amount);
    template <class Ready>
    int await(Ready ready);
  };

  void share(int tasks, const void* work, Call call);
  void help(int thread);
  void stop();
  static void* serve(void* member);

  int size_ = 1, running_ = 1;
  Array<Member> members_;
  std::atomic<bool> stopping_{false};
  Signal round_, unfinished_;
  // Read only after claiming a task, when the round can't end.
  alignas(64) const void* work_ = nullptr;
  Call call_ = nullptr;
};

}  // namespace txl
