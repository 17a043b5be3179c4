// A program's entry. Its threads start when a kernel is first worth sharing and end with the run, so nothing is left
// to trouble a fork. Only the main unit has this: compiling it takes longer than a small model does.
#include "pool.h"

static int hire(void *threads, int k, Job *job, void *argument) { return start_thread((Thread *)threads + k, job, argument); }
static void dismiss(void *threads, int k) { join_thread((Thread *)threads + k); }

static Unit sequence;

void run(const long long *frame, int threads) {
  Thread started[MOST_TASKS];
  run_in_pool(sequence, frame, threads, started);
}
