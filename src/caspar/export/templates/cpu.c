// The runtime for a CPU. A worker is a copy of all that a solve writes, with the frames that point into it.
// What a solve only reads stays among the program's constants, which a microcontroller has in flash.
#ifndef _GNU_SOURCE  // so that Linux says which cores are ours
#define _GNU_SOURCE
#endif
#include "pool.h"

#include "common.h"

typedef struct { @name@_solver *solver; char *own; wide frames[WORDS_COUNT]; } Worker;
typedef struct { Thread thread; Semaphore start, done; Job *job; void *argument; } Helper;

struct @name@_solver {
  void *allocated;  // NULL if the memory is the user's
  int workers, helpers;
  Helper *helper;
  // The batch that is running.
  Atomic next;
  long count;
  double *x;
  const double *parameters;
  const @name@_options *options;
  @name@_result *results;
  double kept[MEMORY_SIZE + 1];
  Worker worker[];
};

// One block holds the workers' own parts from the start of a cache line on, and then the solver.
enum { LINE = 64 };
#define BLOCK_BYTES(workers) (LINE + sizeof(@name@_solver) + (workers) * (BYTES - OWN + sizeof(Worker)))
typedef char the_header_asks_for_enough[BLOCK_BYTES(1) <= @NAME@_BYTES ? 1 : -1];

static void prepare(@name@_solver *solver, Worker *worker, char *own) {
  worker->solver = solver, worker->own = memset(own, 0, BYTES - OWN);
  for (const Piece *piece = pieces; piece->bytes; ++piece)
    if (piece->place >= OWN) memcpy(own + (piece->place - OWN), @name@_data + piece->at, piece->bytes);
  for (wide k = 0; k < WORDS_COUNT; ++k) {
    const wide value = words[k].value;
    worker->frames[k] = words[k].kind == NUMBER     ? value
                        : words[k].kind == FUNCTION ? (wide)(size_t)functions[value]
                        : words[k].kind == CALLEE   ? (wide)(size_t)(worker->frames + value)
                        : value < OWN               ? (wide)(size_t)(STORED(char, SHARED) + value)
                                                    : (wide)(size_t)(own + (value - OWN));
  }
}

static @name@_solver *lay_out(char *block, int workers) {
  char *own = block + (LINE - (size_t)block % LINE);
  @name@_solver *solver = memset(own + workers * (BYTES - OWN), 0, sizeof *solver);
  for (; solver->workers < workers; own += BYTES - OWN) prepare(solver, solver->worker + solver->workers++, own);
  return solver;
}

@name@_solver *@name@_create_in(void *block, size_t bytes) { return block && bytes >= @NAME@_BYTES ? lay_out(block, 1) : 0; }

// A solver's helpers last as long as it does, so that a solve allocates nothing.
static int hire(void *helpers, int k, Job *job, void *argument) {
  Helper *helper = (Helper *)helpers + k;
  helper->job = job, helper->argument = argument;
  return post(&helper->start), 1;
}

static void dismiss(void *helpers, int k) { await(&((Helper *)helpers)[k].done); }

#ifdef HAS_SYSTEM
static void help(void *own) {
  for (Helper *helper = own; await(&helper->start), helper->job; post(&helper->done)) helper->job(helper->argument);
}

static int start_helper(Helper *helper) {
  if (!open_semaphore(&helper->start)) return 0;
  if (open_semaphore(&helper->done)) {
    if (start_thread(&helper->thread, help, helper)) return 1;
    close_semaphore(&helper->done);
  }
  return close_semaphore(&helper->start), 0;
}

@name@_solver *@name@_create(int threads, long batch) {
  if (threads < 1) threads = count_cores();
  const int workers = batch < 1 ? 1 : batch < threads ? (int)batch : threads;
  const unsigned long long bytes = BLOCK_BYTES(workers) + (unsigned long long)threads * sizeof(Helper);
  void *block = bytes == (size_t)bytes ? malloc((size_t)bytes) : 0;
  if (!block) return 0;
  @name@_solver *solver = lay_out(block, workers);
  solver->allocated = block, solver->helper = (Helper *)(solver->worker + workers);
  while (solver->helpers < threads - 1 && start_helper(solver->helper + solver->helpers)) ++solver->helpers;
  if (workers > solver->helpers + 1) solver->workers = solver->helpers + 1;
  return solver;
}

void @name@_destroy(@name@_solver *solver) {
  if (!solver) return;
  for (Helper *helper = solver->helper; solver->helpers; --solver->helpers, ++helper) {
    hire(helper, 0, 0, 0), join_thread(&helper->thread);
    close_semaphore(&helper->start), close_semaphore(&helper->done);
  }
  free(solver->allocated);
}
#define OWN_CLOCK system_seconds
#else
#define OWN_CLOCK 0
#endif

static double (*time_source)(void) = OWN_CLOCK;
void @name@_set_clock(double (*now)(void)) { time_source = now ? now : OWN_CLOCK; }
double @name@_read_clock(void) { return time_source ? time_source() : 0; }

static @name@_result solve(Worker *worker, double *x, const double *parameters, const @name@_options *options, int warm, int threads) {
  double *own = (double *)worker->own, *state = own + STATE_PLACE / 8;
  const Move *unknown = STORED(Move, UNKNOWNS), *parameter = STORED(Move, PARAMETERS);
  if (!parameters) parameters = STORED(double, FIRST_P);
  memcpy(state, STORED(double, STATE), 8 * STATE_COUNT);
  begin(state, options);
  if (!time_source && state[TIME_LIMIT_SLOT] < INFINITY) return (@name@_result){@NAME@_NO_CLOCK, 0, NAN, NAN, NAN, NAN};
  for (wide k = 0; k < UNKNOWNS_COUNT; ++k) own[unknown[k].place] = x[unknown[k].entry];
  for (wide k = 0; k < PARAMETERS_COUNT; ++k) own[parameter[k].place] = parameters[parameter[k].entry];
  for (wide k = 0; k < MEMORY_COUNT && !warm; ++k) memset(worker->own + memory[k].place, 0xff, 8 * memory[k].count);  // NaN
  do run_in_pool(MAIN_UNIT, worker->frames + MAIN_FRAME, threads, worker->solver->helper);
  while (!state[0]);  // it returns with no reason where it has left a saddle
  for (wide k = 0; k < UNKNOWNS_COUNT; ++k) x[unknown[k].entry] = own[unknown[k].place];
  return result_of(state);
}

@name@_result @name@_solve(@name@_solver *solver, double *x, const double *parameters, const @name@_options *options) {
  return solve(solver->worker, x, parameters, options, options && options->warm, solver->helpers + 1);
}

static void take_members(void *own) {
  @name@_solver *s = ((Worker *)own)->solver;
  for (wide k; (k = atomic_advance(&s->next, 1)) < s->count;) {
    const double *parameters = s->parameters ? s->parameters + k * @NAME@_PARAMETERS : 0;
    s->results[k] = solve(own, s->x + k * @NAME@_UNKNOWNS, parameters, s->options, 0, 1);
  }
}

long @name@_solve_batch(@name@_solver *solver, long count, double *x, const double *parameters,
                        const @name@_options *options, @name@_result *results) {
  solver->next = 0, solver->count = count, solver->x = x, solver->parameters = parameters;
  solver->options = options, solver->results = results;
  exchange_memory(solver, 0);  // the first worker's is that of the last single solve
  for (int k = 1; k < solver->workers; ++k) hire(solver->helper, k - 1, take_members, solver->worker + k);
  take_members(solver->worker);
  for (int k = 1; k < solver->workers; ++k) dismiss(solver->helper, k - 1);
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
