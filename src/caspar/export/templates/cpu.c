// The runtime for a CPU. A worker is a copy of all that a solve writes, with the frames that point into it.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>

#include "common.h"

typedef struct { @name@_solver *solver; char *own; wide frames[WORDS_COUNT]; } Worker;
typedef struct { pthread_t thread; sem_t start, done; void *(*work)(void *), *argument; } Helper;

struct @name@_solver {
  char *shared;
  int workers, helpers, lent;
  Worker *worker;
  Helper *helper;
  // The batch that is running.
  atomic_long next;
  long count;
  double *x;
  const double *parameters;
  const @name@_options *options;
  @name@_result *results;
  double kept[MEMORY_SIZE + 1];
};

static _Thread_local @name@_solver *current;

static void *help(void *own) {
  for (Helper *helper = own;; sem_post(&helper->done)) {
    while (sem_wait(&helper->start)) {}
    if (!helper->work) return 0;
    helper->work(helper->argument);
  }
}

int @name@_lend(pthread_t *thread, const void *attributes, void *(*work)(void *), void *argument) {
  Helper *helper = current->helper + current->lent++;
  helper->work = work, helper->argument = argument;
  return sem_post(&helper->start);
}

// They come back in the reverse order.
int @name@_await(pthread_t thread, void **result) {
  while (sem_wait(&current->helper[current->lent - 1].done)) {}
  return --current->lent, 0;
}

static char *filled(wide first, wide last) {
  char *block = aligned_alloc(256, last - first);
  if (!block) return 0;
  memset(block, 0, last - first);
  for (const Piece *piece = pieces; piece->bytes; ++piece)
    if (piece->place >= first && piece->place < last) memcpy(block + piece->place - first, @name@_data + piece->at, piece->bytes);
  return block;
}

static int prepare(@name@_solver *solver, Worker *worker) {
  worker->solver = solver;
  if (!(worker->own = filled(OWN, BYTES))) return 0;
  for (wide k = 0; k < WORDS_COUNT; ++k) {
    const wide value = words[k].value;
    worker->frames[k] = words[k].kind == NUMBER     ? value
                        : words[k].kind == FUNCTION ? (wide)functions[value]
                        : words[k].kind == CALLEE   ? (wide)(worker->frames + value)
                        : value < OWN               ? (wide)(solver->shared + value)
                                                    : (wide)(worker->own + value - OWN);
  }
  return 1;
}

@name@_solver *@name@_create(int threads, long batch) {
  cpu_set_t cores;
  if (threads < 1) threads = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
  const int workers = batch < 1 ? 1 : batch < threads ? batch : threads;
  @name@_solver *solver = calloc(1, sizeof *solver);
  if (!solver) return 0;
  solver->shared = filled(0, OWN), solver->worker = calloc(workers, sizeof(Worker)), solver->helper = calloc(threads, sizeof(Helper));
  int ready = solver->shared && solver->worker && solver->helper;
  while (ready && solver->workers < workers) ready = prepare(solver, solver->worker + solver->workers++);
  while (ready && solver->helpers < threads - 1) {
    Helper *helper = solver->helper + solver->helpers;
    sem_init(&helper->start, 0, 0), sem_init(&helper->done, 0, 0);
    solver->helpers += ready = !pthread_create(&helper->thread, 0, help, helper);
  }
  return ready ? solver : (@name@_destroy(solver), (@name@_solver *)0);
}

void @name@_destroy(@name@_solver *solver) {
  if (!solver) return;
  for (Helper *helper = solver->helper; solver->helpers--; ++helper) helper->work = 0, sem_post(&helper->start), pthread_join(helper->thread, 0);
  while (solver->workers--) free(solver->worker[solver->workers].own);
  free(solver->helper), free(solver->worker), free(solver->shared), free(solver);
}

static @name@_result solve(Worker *worker, double *x, const double *parameters, const @name@_options *options, int warm, int threads) {
  double *own = (double *)worker->own, *state = own + STATE_PLACE / 8;
  const Move *unknown = STORED(Move, UNKNOWNS), *parameter = STORED(Move, PARAMETERS);
  if (!parameters) parameters = STORED(double, FIRST_P);
  memcpy(state, STORED(double, STATE), 8 * STATE_COUNT);
  begin(state, options);
  for (wide k = 0; k < UNKNOWNS_COUNT; ++k) own[unknown[k].place] = x[unknown[k].entry];
  for (wide k = 0; k < PARAMETERS_COUNT; ++k) own[parameter[k].place] = parameters[parameter[k].entry];
  for (wide k = 0; k < MEMORY_COUNT && !warm; ++k) memset(worker->own + memory[k].place, 0xff, 8 * memory[k].count);  // NaN
  RUN(worker->frames + MAIN_FRAME, threads);
  for (wide k = 0; k < UNKNOWNS_COUNT; ++k) x[unknown[k].entry] = own[unknown[k].place];
  return result_of(state);
}

@name@_result @name@_solve(@name@_solver *solver, double *x, const double *parameters, const @name@_options *options) {
  current = solver;
  return solve(solver->worker, x, parameters, options, options && options->warm, solver->helpers + 1);
}

static void *take_members(void *own) {
  @name@_solver *s = ((Worker *)own)->solver;
  for (long k; (k = atomic_fetch_add(&s->next, 1)) < s->count;) {
    const double *parameters = s->parameters ? s->parameters + k * @NAME@_PARAMETERS : 0;
    s->results[k] = solve(own, s->x + k * @NAME@_UNKNOWNS, parameters, s->options, 0, 1);
  }
  return 0;
}

long @name@_solve_batch(@name@_solver *solver, long count, double *x, const double *parameters,
                        const @name@_options *options, @name@_result *results) {
  current = solver;
  solver->next = 0, solver->count = count, solver->x = x, solver->parameters = parameters;
  solver->options = options, solver->results = results;
  exchange_memory(solver, 0);  // the first worker's is that of the last single solve
  for (int k = 1; k < solver->workers; ++k) @name@_lend(0, 0, take_members, solver->worker + k);
  take_members(solver->worker);
  while (solver->lent) @name@_await(0, 0);
  exchange_memory(solver, 1);
  long converged = 0;
  for (long k = 0; k < count; ++k) converged += results[k].status == @NAME@_CONVERGED;
  return converged;
}

static double *exchange_memory(@name@_solver *solver, int back) {
  for (wide k = 0, at = 0; k < MEMORY_COUNT; at += memory[k++].count) {
    void *own = solver->worker->own + memory[k].place, *kept = solver->kept + at;
    memcpy(back ? own : kept, back ? kept : own, 8 * memory[k].count);
  }
  return solver->kept;
}
