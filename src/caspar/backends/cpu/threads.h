// The threads of one run. They start when a kernel is first worth sharing and end with the run, so nothing is left
// to trouble a fork. A kernel is cut into tasks by its size alone: sums do not depend on the number of threads.
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#define INLINE static inline __attribute__((always_inline))
#define QUAD_ALIGNMENT(T) sizeof(T)
enum { MOST_TASKS = 256, OPERATIONS_PER_TASK = 100000, LEAST_SHARED = 400000, SPINS_BEFORE_YIELD = 2000 };

typedef struct Run Run;
typedef void Body(const long long *frame, long long first, long long last, double *totals);
struct Run {
  int threads, workers;
  pthread_t worker[MOST_TASKS];
  Body *body;
  const long long *frame;
  long long count, tasks, width;
  double *totals;
  _Alignas(64) atomic_llong waiting;  // tasks that nobody has taken; -1 ends the run
  _Alignas(64) atomic_llong finished;
};

static void relax(int *spins) {
  if (++*spins > SPINS_BEFORE_YIELD) sched_yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

// Do one task if any waits. Returns how many were waiting.
static long long take_task(Run *run) {
  long long waiting = atomic_load(&run->waiting);
  if (waiting > 0 && atomic_compare_exchange_strong(&run->waiting, &waiting, waiting - 1)) {
    long long task = run->tasks - waiting;
    long long first = run->count * task / run->tasks, last = run->count * (task + 1) / run->tasks;
    run->body(run->frame, first, last, run->totals + task * run->width);
    atomic_fetch_add(&run->finished, 1);
  }
  return waiting;
}

static void *work(void *run) {
  int spins = 0;
  for (long long waiting; (waiting = take_task(run)) >= 0;)
    if (waiting) spins = 0; else relax(&spins);
  return 0;
}

// Run a kernel's items. Task k leaves its `width` partial results at totals[k * width]. Returns the number of tasks.
static __attribute__((noinline)) long long share(
    Run *run, Body *body, const long long *frame, long long count, long long operations, double *totals, int width) {
  long long tasks = operations < LEAST_SHARED ? 1 : operations / OPERATIONS_PER_TASK;
  if (tasks > MOST_TASKS) tasks = MOST_TASKS;
  if (tasks > count) tasks = count;
  if (tasks < 2) return body(frame, 0, count, totals), 1;
  while (run->workers + 1 < run->threads && run->workers + 1 < tasks)
    if (pthread_create(&run->worker[run->workers], 0, work, run)) run->threads = 0; else ++run->workers;
  run->body = body, run->frame = frame, run->count = count, run->tasks = tasks, run->totals = totals, run->width = width;
  atomic_store(&run->finished, 0);
  atomic_store(&run->waiting, tasks);
  while (take_task(run)) {}
  for (int spins = 0; atomic_load(&run->finished) < tasks;) relax(&spins);
  return tasks;
}

// A callee is its function's address, followed by its frame.
INLINE void call(Run *run, const long long *callee) { ((void (*)(Run *, const long long *))callee[0])(run, callee + 1); }

static void dismiss(Run *run) {
  atomic_store(&run->waiting, -1);
  while (run->workers) pthread_join(run->worker[--run->workers], 0);
}

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

// The compiler makes one call of each pair.
INLINE void sincos_f32(float x, float *s, float *c) { *s = sinf(x), *c = cosf(x); }
INLINE void sincos_f64(double x, double *s, double *c) { *s = sin(x), *c = cos(x); }
#define reciprocal_f32(x) (1.0f / (x))
#define reciprocal_f64(x) (1.0 / (x))

#define USERS static
#define atomic_add(place, value) ({                                                                   \
  __typeof__(value) seen = *(place), sum;                                                             \
  do sum = seen + (value); while (!__atomic_compare_exchange((place), &seen, &sum, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED)); \
  seen; })
