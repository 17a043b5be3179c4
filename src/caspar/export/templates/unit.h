// What every unit starts with.
#define LANES @lanes@
double @name@_read_clock(void);
#define seconds @name@_read_clock

#ifdef __clang__  // `maximum` tests for NaN, even of integers
#pragma clang diagnostic ignored "-Wtautological-compare"
#endif

#include "prelude.h"
#include "scalar.h"
#if LANES > 1 && defined(HAS_VECTORS)
#pragma GCC diagnostic ignored "-Wpsabi"  // no vector leaves its file
#include "simd.h"
#include "vector_math.h"
#elif LANES > 1
#include "lanes.h"
#endif
