/* A solver that Caspar has exported. Its sizes and its sparsity pattern are fixed.
 *
 * Unknowns and parameters are flat arrays of double, row-major, in the order of the model: `@name@_find` has their places.
 * Only `@name@_create` allocates. One solver takes one call at a time. */
#ifndef @NAME@_H
#define @NAME@_H
#include <stddef.h>
#ifdef __cplusplus
extern "C" {
#endif

#define @NAME@_UNKNOWNS @unknowns@
#define @NAME@_PARAMETERS @parameters@
#define @NAME@_MULTIPLIERS @multipliers@

typedef enum {
  @NAME@_CONVERGED, /* the only success */
  @NAME@_MAX_ITERATIONS,
  @NAME@_TIME_LIMIT,
  @NAME@_CANCELLED,
  @NAME@_STALLED,
  @NAME@_INFEASIBLE,
  @NAME@_UNBOUNDED,
  @NAME@_NOT_FINITE,
  @NAME@_DEVICE_ERROR,
  @NAME@_NO_CLOCK /* there is a time limit but no clock, so nothing was done */
} @name@_status;

typedef struct {
  double max_iter, tol, tol_grad, time_limit; /* seconds, for each solve; a GPU's batch has none */
  int warm;                                   /* take over the multipliers and the barrier of the last single solve */
} @name@_options;

typedef struct {
  @name@_status status;
  long iterations;
  double cost, initial_cost, optimality, violation;
} @name@_result;

typedef struct @name@_solver @name@_solver;

/* `threads` is for the CPU, and 0 takes all cores. `batch` is the most members to hold at once, or 0; a larger batch
 * takes turns. Returns NULL if there is no memory, or no GPU. With no operating system, these two do not exist. */
@name@_solver *@name@_create(int threads, long batch);
void @name@_destroy(@name@_solver *solver);

#if @on_cpu@ /* for a CPU */
#define @NAME@_BYTES @bytes@

/* A solver with one thread, in a block of at least @NAME@_BYTES bytes at any address. It uses no other memory but the
 * stack, and need not be destroyed. The block must not move. Returns NULL if it is too small. */
@name@_solver *@name@_create_in(void *block, size_t bytes);

/* Have all solvers of this export read the time, in seconds from any origin, from `now`. NULL is the system's clock. */
void @name@_set_clock(double (*now)(void));
#endif

/* The start, the parameters and the options at export. Either pointer may be NULL. */
void @name@_initial(double *x, double *parameters);
@name@_options @name@_defaults(void);

/* The place of a symbol's or a parameter's first entry, or -1. `size` may be NULL. */
long @name@_find(const char *name, long *size);
const char *@name@_status_name(@name@_status status);

/* x is the start, and gets the last accepted point. NULL parameters or options are those at export. */
@name@_result @name@_solve(@name@_solver *solver, double *x, const double *parameters, const @name@_options *options);

/* x and the parameters have a row for each member. Returns how many have converged. */
long @name@_solve_batch(@name@_solver *solver, long count, double *x, const double *parameters,
                        const @name@_options *options, @name@_result *results);

/* Of the last single solve: for each constraint but bounds, in order, the multiplier of lesser - greater. */
void @name@_multipliers(@name@_solver *solver, double *multipliers);

/* The next three return 0, or -1 if they cannot do it. */

/* For each unknown, the multiplier of x - bound; zero where its bounds are equal. Only `sqp` and `interior-point` keep
 * these. */
int @name@_bound_multipliers(@name@_solver *solver, double *of_bounds);

/* Replace them for the next warm solve. Either pointer may be NULL. They must be finite, and there must have been a
 * single solve; max_iter = 0 will do. */
int @name@_set_multipliers(@name@_solver *solver, const double *multipliers, const double *of_bounds);

/* Move x and the multipliers so many stages along the horizon, if the problem has one. The last stage is repeated. */
int @name@_shift(@name@_solver *solver, double *x, long steps);

#ifdef __cplusplus
}
#endif
#endif
