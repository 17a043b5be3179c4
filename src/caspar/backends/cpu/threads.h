// The threads of one run. They start when a kernel is first worth sharing and end with the run, so nothing is left
// to trouble a fork. A kernel is cut into tasks by its size alone: sums do not depend on the number of threads.
// Only a program's main unit has this: compiling it takes longer than a small model does.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

enum { OPERATIONS_PER_TASK = 100000, LEAST_SHARED = 400000, SPINS_BEFORE_YIELD = 2000 };

typedef struct {
  Run run;
  int threads, workers;
  pthread_t worker[MOST_TASKS];
  Body *body;
  const long long *frame;
  long long count, tasks, width;
  double *totals;
  _Alignas(64) atomic_llong waiting;  // tasks that nobody has taken; -1 ends the run
  _Alignas(64) atomic_llong finished;
} Pool;

static void relax(int *spins) {
  if (++*spins > SPINS_BEFORE_YIELD) sched_yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

// Do one task if any waits. Returns how many were waiting.
static long long take_task(Pool *pool) {
  long long waiting = atomic_load(&pool->waiting);
  if (waiting > 0 && atomic_compare_exchange_strong(&pool->waiting, &waiting, waiting - 1)) {
    long long task = pool->tasks - waiting;
    long long first = pool->count * task / pool->tasks, last = pool->count * (task + 1) / pool->tasks;
    pool->body(pool->frame, first, last, pool->totals + task * pool->width);
    atomic_fetch_add(&pool->finished, 1);
  }
  return waiting;
}

static void *work(void *pool) {
  int spins = 0;
  for (long long waiting; (waiting = take_task(pool)) >= 0;)
    if (waiting) spins = 0; else relax(&spins);
  return 0;
}

static long long share(
    Run *run, Body *body, const long long *frame, long long count, long long operations, double *totals, int width) {
  Pool *pool = (Pool *)run;
  long long tasks = operations < LEAST_SHARED ? 1 : operations / OPERATIONS_PER_TASK;
  if (tasks > MOST_TASKS) tasks = MOST_TASKS;
  if (tasks > count) tasks = count;
  if (tasks < 2) return body(frame, 0, count, totals), 1;
  while (pool->workers + 1 < pool->threads && pool->workers + 1 < tasks)
    if (pthread_create(&pool->worker[pool->workers], 0, work, pool)) pool->threads = 0; else ++pool->workers;
  pool->body = body, pool->frame = frame, pool->count = count, pool->tasks = tasks, pool->totals = totals, pool->width = width;
  atomic_store(&pool->finished, 0);
  atomic_store(&pool->waiting, tasks);
  while (take_task(pool)) {}
  for (int spins = 0; atomic_load(&pool->finished) < tasks;) relax(&spins);
  return tasks;
}

static void sequence(Run *run, const long long *frame);

void run(const long long *frame, int threads) {
  Pool pool = {.run = {share}, .threads = threads};
  sequence(&pool.run, frame);
  atomic_store(&pool.waiting, -1);
  while (pool.workers) pthread_join(pool.worker[--pool.workers], 0);
}
