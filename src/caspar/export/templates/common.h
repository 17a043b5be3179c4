// What the runtimes for the CPU and the GPU share. tables.h describes the solve in these terms.
#ifndef FREESTANDING
#include <math.h>
#include <stdlib.h>
#include <string.h>
#endif

#include "@name@.h"

typedef long long wide;
typedef struct { wide place, at, bytes; } Piece;         // of the memory, and where the data has it
typedef struct { wide place, count; } Span;
typedef struct { unsigned place, entry; } Move;          // `place` counts doubles within a worker's own memory
typedef struct { const char *name; wide first, size; } Named;
enum { NUMBER, ADDRESS, FUNCTION, CALLEE, HANDLE, LAUNCH, ONCE, REPEAT };
typedef struct { int kind; wide value; } Word;           // an argument of generated code

#ifdef __cplusplus
extern "C"
#else
extern
#endif
const char *const @name@_data;
#define STORED(Type, name) ((const Type *)(@name@_data + name##_AT))

#include "tables.h"

// A program's variables as a solve begins, and the first of them as it ends.
static void begin(double *state, const @name@_options *options) {
  const @name@_options own = options ? *options : @name@_defaults();
  state[MAX_ITER_SLOT] = own.max_iter, state[TOL_SLOT] = own.tol;
  state[TOL_GRAD_SLOT] = own.tol_grad, state[TIME_LIMIT_SLOT] = own.time_limit;
}

enum { OUTCOME = 6 };
static @name@_result result_of(const double *state) {
  const @name@_result result = {(@name@_status)status_of[(int)state[0]], (long)state[1], state[2], state[3], state[4], state[5]};
  return result;
}

void @name@_initial(double *x, double *parameters) {
  if (x) memcpy(x, STORED(double, FIRST_X), 8 * FIRST_X_COUNT);
  if (parameters) memcpy(parameters, STORED(double, FIRST_P), 8 * FIRST_P_COUNT);
}

@name@_options @name@_defaults(void) {
  const @name@_options options = {DEFAULT_MAX_ITER, DEFAULT_TOL, DEFAULT_TOL_GRAD, DEFAULT_TIME_LIMIT, 0};
  return options;
}

long @name@_find(const char *name, long *size) {
  const Named *lists[] = {unknowns_by_name, parameters_by_name};
  for (int k = 0; k < 2; ++k)
    for (const Named *array = lists[k]; array->name; ++array)
      if (!strcmp(array->name, name)) {
        if (size) *size = array->size;
        return array->first;
      }
  return -1;
}

const char *@name@_status_name(@name@_status status) {
  static const char *const names[] = {"converged", "max_iterations", "time_limit", "cancelled", "stalled", "infeasible",
                                      "unbounded", "not_finite", "device_error", "no_clock"};
  return (unsigned)status <= @NAME@_NO_CLOCK ? names[status] : "unknown";
}

// Copy what a solve leaves for the next to one array on the host, or back. Returns that array, or NULL after an error.
static double *exchange_memory(@name@_solver *solver, int back);

void @name@_multipliers(@name@_solver *solver, double *multipliers) {
  const double *kept = exchange_memory(solver, 0);
  for (wide k = 0; k < MULTIPLIERS; ++k) multipliers[k] = kept ? kept[MULTIPLIERS_START + k] : NAN;
}

int @name@_bound_multipliers(@name@_solver *solver, double *of_bounds) {
  const double *kept = UPPER ? exchange_memory(solver, 0) : 0;
  if (!kept) return -1;
  const Move *bound = STORED(Move, BOUNDS);
  memset(of_bounds, 0, 8 * FIRST_X_COUNT);
  for (wide k = 0; k < BOUNDS_COUNT; ++k) of_bounds[bound[k].entry] = kept[bound[k].place + UPPER] - kept[bound[k].place];
  return 0;
}

int @name@_set_multipliers(@name@_solver *solver, const double *multipliers, const double *of_bounds) {
  double *kept = exchange_memory(solver, 0);
  if (!kept || (of_bounds && !UPPER)) return -1;
  if (multipliers) memcpy(kept + MULTIPLIERS_START, multipliers, 8 * MULTIPLIERS);
  const Move *bound = STORED(Move, BOUNDS);
  for (wide k = 0; of_bounds && k < BOUNDS_COUNT; ++k) {
    const double z = of_bounds[bound[k].entry];
    kept[bound[k].place] = z > 0 ? 0 : -z, kept[bound[k].place + UPPER] = z > 0 ? z : 0;
  }
  for (wide k = 0; k < MEMORY_SIZE; ++k)
    if (!(fabs(kept[k]) < INFINITY)) return -1;
  return exchange_memory(solver, 1) ? 0 : -1;
}

static void shift_in_place(double *numbers, const Move *moves, wide count, long steps) {
  for (long step = 0; step < steps && step < count; ++step)
    for (wide k = 0; k < count; ++k) numbers[moves[k].place] = numbers[moves[k].entry];
}

int @name@_shift(@name@_solver *solver, double *x, long steps) {
  double *kept = X_SHIFT_COUNT && steps >= 0 ? exchange_memory(solver, 0) : 0;
  if (!kept) return -1;
  shift_in_place(x, STORED(Move, X_SHIFT), X_SHIFT_COUNT, steps);
  shift_in_place(kept, STORED(Move, MEMORY_SHIFT), MEMORY_SHIFT_COUNT, steps);
  return exchange_memory(solver, 1) ? 0 : -1;
}
