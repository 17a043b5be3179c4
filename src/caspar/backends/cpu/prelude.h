// What every unit starts with.
#include <math.h>
#include <time.h>

#define INLINE static inline __attribute__((always_inline))
#define QUAD_ALIGNMENT(T) sizeof(T)
enum { MOST_TASKS = 256 };

typedef struct Run Run;
typedef void Body(const long long *frame, long long first, long long last, double *totals);
struct Run {
  // Run a kernel's items. Task k leaves its `width` partial results at totals[k * width]. Returns the number of tasks.
  long long (*share)(Run *, Body *, const long long *frame, long long count, long long operations, double *totals, int width);
};

// A callee is its function's address, followed by its frame.
INLINE void call(Run *run, const long long *callee) { ((void (*)(Run *, const long long *))callee[0])(run, callee + 1); }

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
