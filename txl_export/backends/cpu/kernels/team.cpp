#include "team.h"

#include <sched.h>
#include <signal.h>
#include <string.h>
#include <time.h>

#include <new>

namespace txl {
namespace {

// The second covers a host's own work between two steps.
constexpr int64_t kSpinNanoseconds = 20'000, kYieldNanoseconds = 500'000;
constexpr size_t kStackBytes = 512 << 10;

int64_t now() {
  timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * int64_t{1'000'000'000} + t.tv_nsec;
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

}  // namespace

void Team::Signal::add(int amount) {
  value += amount;
  if (sleepers.load()) {
    pthread_mutex_lock(&mutex);
    pthread_mutex_unlock(&mutex);
    pthread_cond_broadcast(&changed);
  }
}

template <class Ready>
int Team::Signal::await(Ready ready) {
  int seen;
  for (int64_t start = 0, waited = 0; waited < kYieldNanoseconds;) {
    for (int i = 0; i < 32; ++i, relax()) {
      if (ready(seen = value.load(std::memory_order_acquire))) return seen;
    }
    if (!start) start = now();
    if ((waited = now() - start) > kSpinNanoseconds) sched_yield();
  }
  pthread_mutex_lock(&mutex);
  ++sleepers;
  while (!ready(seen = value.load())) pthread_cond_wait(&changed, &mutex);
  --sleepers;
  pthread_mutex_unlock(&mutex);
  return seen;
}

txl_status Team::start(int threads) {
  if (running_ == threads) return TXL_OK;
  TXL_TRY(members_.reserve(threads));
  size_ = threads;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  // Signals are the host's business.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int error = 0;
  for (; running_ < threads; ++running_) {
    Member& member = members_[running_];
    member.team = this;
    if ((error = pthread_create(&member.thread, &attributes, serve, &member))) break;
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  pthread_attr_destroy(&attributes);
  if (!error) return TXL_OK;
  stop();
  return fail(TXL_UNAVAILABLE, "%d threads can't be started (%s); use fewer threads", threads,
              strerror(error));
}

void Team::forget_threads() {
  running_ = 1;
  new (&round_) Signal;
  new (&unfinished_) Signal;
}

void Team::stop() {
  stopping_ = true;
  round_.add(1);
  while (running_ > 1) pthread_join(members_[--running_].thread, nullptr);
  stopping_ = false;
}

void* Team::serve(void* argument) {
  Member* member = static_cast<Member*>(argument);
  Team& team = *member->team;
  for (int round = team.round_.value; !team.stopping_;) {
    team.help(int(member - team.members_.data()));
    round = team.round_.await([round](int latest) { return latest != round; });
  }
  return nullptr;
}

void Team::share(int tasks, const void* work, Call call) {
  work_ = work, call_ = call;
  unfinished_.value.store(tasks, std::memory_order_relaxed);
  for (int i = 0; i < size_; ++i) {
    const uint64_t run = first_task(i, tasks) | uint64_t(first_task(i + 1, tasks)) << 32;
    members_[i].tasks.store(run, std::memory_order_release);
  }
  round_.add(1);
  help(0);
  unfinished_.await([](int left) { return left == 0; });
}

// A thread takes its own tasks from the front, and then others' from the back.
void Team::help(int thread) {
  int done = 0;
  for (int i = 0; i < size_; ++i) {
    std::atomic<uint64_t>& tasks = members_[(thread + i) % size_].tasks;
    for (uint64_t run = tasks.load(); uint32_t(run) < run >> 32;) {
      if (!tasks.compare_exchange_weak(run, i ? run - (uint64_t{1} << 32) : run + 1)) continue;
      call_(work_, i ? int(run >> 32) - 1 : int(uint32_t(run)), thread);
      ++done;
      run = tasks.load();
    }
  }
  if (done) unfinished_.add(-done);
}

}  // namespace txl
