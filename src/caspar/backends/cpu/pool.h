// How threads share the kernels of one run. A kernel is cut into tasks by its size alone: sums do not depend on the
// number of threads. The includer says where threads come from.
#define WANTS_THREADS
#include "prelude.h"

enum { OPERATIONS_PER_TASK = 100000, LEAST_SHARED = 400000, SPINS_BEFORE_YIELD = 2000 };

typedef struct {
  Run run;
  int threads, hired;
  void *source;  // of the threads
  Body *body;
  const long long *frame;
  long long count, tasks, width;
  double *totals;
  ALIGNED(64) Atomic waiting;  // tasks that nobody has taken; -1 ends the run
  ALIGNED(64) Atomic finished;
} Pool;

// Have thread k of the source do a job, or return 0 if it cannot; and wait until it has done it.
static int hire(void *source, int k, Job *job, void *argument);
static void dismiss(void *source, int k);

static void relax(int *spins) {
  if (*spins < SPINS_BEFORE_YIELD) ++*spins; else yield_thread();
  spin();
}

// Do one task if any waits. Returns how many were waiting.
static long take_task(Pool *pool) {
  const long waiting = atomic_read(&pool->waiting);
  if (waiting > 0 && atomic_replace(&pool->waiting, waiting, waiting - 1)) {
    long long task = pool->tasks - waiting;
    long long first = pool->count * task / pool->tasks, last = pool->count * (task + 1) / pool->tasks;
    pool->body(pool->frame, first, last, pool->totals + task * pool->width);
    (void)atomic_advance(&pool->finished, 1);
  }
  return waiting;
}

static void work(void *pool) {
  int spins = 0;
  for (long waiting; (waiting = take_task(pool)) >= 0;)
    if (waiting) spins = 0; else relax(&spins);
}

static long long share(
    Run *run, Body *body, const long long *frame, long long count, long long operations, double *totals, int width) {
  Pool *pool = (Pool *)run;
  long long tasks = operations < LEAST_SHARED ? 1 : operations / OPERATIONS_PER_TASK;
  if (tasks > MOST_TASKS) tasks = MOST_TASKS;
  if (tasks > count) tasks = count;
  if (tasks < 2) return body(frame, 0, count, totals), 1;
  while (pool->hired + 1 < pool->threads && pool->hired + 1 < tasks)
    if (hire(pool->source, pool->hired, work, pool)) ++pool->hired; else pool->threads = 0;
  pool->body = body, pool->frame = frame, pool->count = count, pool->tasks = tasks, pool->totals = totals, pool->width = width;
  atomic_write(&pool->finished, 0);
  atomic_write(&pool->waiting, (long)tasks);
  while (take_task(pool)) {}
  for (int spins = 0; atomic_read(&pool->finished) < tasks;) relax(&spins);
  return tasks;
}

static void run_in_pool(Unit *unit, const long long *frame, int threads, void *source) {
  Pool pool = {.run = {share}, .threads = threads, .source = source};
  unit(&pool.run, frame);
  atomic_write(&pool.waiting, -1);
  while (pool.hired) dismiss(source, --pool.hired);
}
