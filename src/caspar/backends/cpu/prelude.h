// What every unit starts with.
#include "platform.h"

#define QUAD_ALIGNED
#ifdef HAS_THREADS
enum { MOST_TASKS = 256 };
#else
enum { MOST_TASKS = 1 };  // their partial results lie on the stack
#endif

typedef struct Run Run;
typedef void Body(const long long *frame, long long first, long long last, double *totals);
struct Run {
  // Run a kernel's items. Task k leaves its `width` partial results at totals[k * width]. Returns the number of tasks.
  long long (*share)(Run *, Body *, const long long *frame, long long count, long long operations, double *totals, int width);
};

// A frame's words have 64 bits, whatever a pointer has. A callee is its function's address, followed by its frame.
#define POINTER(word) ((void *)(size_t)(word))
typedef void Unit(Run *, const long long *frame);
INLINE void call(Run *run, const long long *callee) { ((Unit *)(size_t)callee[0])(run, callee + 1); }

#ifndef seconds  // an export may have its user's clock
#define seconds system_seconds
#endif

// The compiler makes one call of each pair.
INLINE void sincos_f32(float x, float *s, float *c) { *s = sinf(x), *c = cosf(x); }
INLINE void sincos_f64(double x, double *s, double *c) { *s = sin(x), *c = cos(x); }
#define reciprocal_f32(x) (1.0f / (x))
#define reciprocal_f64(x) (1.0 / (x))

#define USERS static
// For `launch`, whose kernels are never exported.
#define ATOMICALLY(place, value, update) ({                                                           \
  __typeof__(value) given = (value), seen = *(place), next;                                           \
  do next = (update); while (!__atomic_compare_exchange((place), &seen, &next, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED)); \
  seen; })
#define atomic_add(place, value) ATOMICALLY(place, value, seen + given)
#define atomic_minimum(place, value) ATOMICALLY(place, value, seen <= given || seen != seen ? seen : given)
#define atomic_maximum(place, value) ATOMICALLY(place, value, seen >= given || seen != seen ? seen : given)
