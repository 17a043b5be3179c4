// Solves an export named `solver`, and says the bits of each number that it finds. A controller also runs in a loop.
#include <string.h>

#include "solver.h"

#ifdef __ARM_ARCH_7EM__
void say(const char *text);
#else
#include <stdio.h>
#define say(text) fputs(text, stdout)
#endif

static void say_number(double number) {
  char text[] = "0123456789abcdef\n";
  unsigned long long bits;
  memcpy(&bits, &number, 8);
  for (int k = 16; k--; bits /= 16) text[k] = "0123456789abcdef"[bits % 16];
  say(text);
}

static double x[SOLVER_UNKNOWNS], parameters[SOLVER_PARAMETERS + 1];

static void say_solution(solver_result result) {
  say_number(result.status), say_number(result.cost);
  for (int k = 0; k < SOLVER_UNKNOWNS; ++k) say_number(x[k]);
}

// The plant follows the plan, but for a push.
static void control(solver_solver *solver) {
  solver_options options = solver_defaults();
  options.warm = 1, options.max_iter = 2;
  long size, now = solver_find("now", &size);
  for (int step = 0; now >= 0 && step < 10 && !solver_shift(solver, x, 1); ++step) {
    for (long k = 0; k < size; ++k) parameters[now + k] = x[solver_find("x", 0) + k] + 0.01;
    say_solution(solver_solve(solver, x, parameters, &options));
  }
}

static double ticks;
static double tick(void) { return ++ticks; }

static double status_within(solver_solver *solver, double seconds) {
  solver_options options = solver_defaults();
  options.time_limit = seconds;
  solver_initial(x, parameters);
  return solver_solve(solver, x, parameters, &options).status;
}

#ifdef THREADS
// A batch, and a solve with one thread, must give the same bits.
static int threads_agree(solver_solver *solver) {
  static double rows[5][SOLVER_UNKNOWNS];
  solver_result results[5];
  for (int k = 0; k < 5; ++k) solver_initial(rows[k], 0);
  int agree = solver_solve_batch(solver, 5, (double *)rows, 0, 0, results) == 5;
  for (int k = 0; k < 5; ++k) agree &= !memcmp(rows[k], x, sizeof x);
  return agree;
}
#endif

int main(void) {
#ifdef THREADS
  solver_solver *solver = solver_create(THREADS, 2);
#else
  static char block[SOLVER_BYTES + 1];
  if (solver_create_in(block, SOLVER_BYTES - 1)) return 2;
  solver_solver *solver = solver_create_in(block + 1, SOLVER_BYTES);
#endif
  solver_initial(x, parameters);
  say_solution(solver_solve(solver, x, parameters, 0));
#ifdef THREADS
  if (!threads_agree(solver)) return 3;
#endif
  control(solver);
  say_number(status_within(solver, 1e4));
  solver_set_clock(tick);
  say_number(status_within(solver, 0.5));
#ifdef THREADS
  solver_destroy(solver);
#endif
  return 0;
}
