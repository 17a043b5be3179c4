// All that differs between compilers and between systems. The rest is C99, or has a twin that is.
// It comes before any other header. CASPAR_BARE turns off the operating system, and CASPAR_NO_VECTORS the SIMD.
#ifndef CASPAR_PLATFORM_H
#define CASPAR_PLATFORM_H
#ifndef _DEFAULT_SOURCE  // for the clock under -std=c99
#define _DEFAULT_SOURCE 1
#endif
#ifndef _USE_MATH_DEFINES  // for M_PI in users' functions
#define _USE_MATH_DEFINES
#endif
#include <stddef.h>

// A freestanding compiler may have no headers for the C library. Its functions are then the linker's to find.
#if !__STDC_HOSTED__ && defined(__has_include)
#if !__has_include(<math.h>)
#define FREESTANDING 1
#endif
#endif
#ifdef FREESTANDING
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define MATHS(T, F)                                                                                               \
  T fabs##F(T), sqrt##F(T), floor##F(T), ceil##F(T), rint##F(T), exp##F(T), expm1##F(T), log##F(T), log1p##F(T),  \
      log10##F(T), sin##F(T), cos##F(T), tan##F(T), asin##F(T), acos##F(T), atan##F(T), sinh##F(T), cosh##F(T),   \
      tanh##F(T), asinh##F(T), acosh##F(T), atanh##F(T), erf##F(T), pow##F(T, T), atan2##F(T, T), hypot##F(T, T), \
      fmod##F(T, T), copysign##F(T, T);
MATHS(float, f)
MATHS(double, )
void *memcpy(void *, const void *, size_t), *memset(void *, int, size_t);
int strcmp(const char *, const char *);
#else
#include <math.h>
#endif

// The compiler. `Atomic` is a long, as a processor of 32 bits may have no wider atomics.
typedef volatile long Atomic;
#if defined(__GNUC__) || defined(__clang__)
#define GNU_C 1
#define INLINE static inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define RESTRICT __restrict__
#define PREFETCH(place) __builtin_prefetch(place, 0, 2)
#elif defined(_MSC_VER)
#define INLINE static __forceinline
#define NOINLINE __declspec(noinline)
#define ALIGNED(bytes) __declspec(align(bytes))
#define RESTRICT __restrict
#define PREFETCH(place)
#else
#define INLINE static inline
#define NOINLINE
#define ALIGNED(bytes)  // only speed depends on it
#define RESTRICT restrict
#define PREFETCH(place)
#endif

// Where a processor has no SIMD registers for doubles, GNU C's vectors only make the code longer.
#if (defined(__clang__) || __GNUC__ >= 9) && (defined(__SSE2__) || defined(__aarch64__) || defined(__wasm_simd128__))
#ifndef CASPAR_NO_VECTORS
#define HAS_VECTORS 1
#endif
#endif

// The system, which has a heap and a clock. Threads also need a compiler with atomics.
#if !defined(CASPAR_BARE) && (defined(_WIN32) || defined(__unix__) || defined(__APPLE__) || defined(__wasi__))
#define HAS_SYSTEM 1
#if (defined(GNU_C) || defined(_MSC_VER)) && !defined(__wasm__)
#define HAS_THREADS 1
#endif
#endif

#if defined(HAS_SYSTEM) && defined(_WIN32)
// <windows.h> takes longer to compile than a model does, and claims many common words.
#define KERNEL32(Result) __declspec(dllimport) Result __stdcall
KERNEL32(int) QueryPerformanceCounter(long long *);
KERNEL32(int) QueryPerformanceFrequency(long long *);
static inline double system_seconds(void) {
  long long ticks, rate;
  QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
  return (double)ticks / (double)rate;
}
#elif defined(HAS_SYSTEM)
#include <time.h>
static inline double system_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}
#endif

// Atomics, in sequential order. `atomic_replace` stores only if the place holds `old`, and says whether it did.
#if !defined(HAS_THREADS)
#define atomic_read(place) (*(place))
#define atomic_write(place, value) (*(place) = (value))
#define atomic_advance(place, step) ((*(place) += (step)) - (step))
#define atomic_replace(place, old, value) (*(place) == (old) && (*(place) = (value), 1))
#elif defined(GNU_C)
#define atomic_read(place) __atomic_load_n(place, __ATOMIC_SEQ_CST)
#define atomic_write(place, value) __atomic_store_n(place, value, __ATOMIC_SEQ_CST)
#define atomic_advance(place, step) __atomic_fetch_add(place, step, __ATOMIC_SEQ_CST)
#define atomic_replace(place, old, value) __sync_bool_compare_and_swap(place, old, value)
#else
#include <intrin.h>
#define atomic_read(place) _InterlockedOr(place, 0)
#define atomic_write(place, value) _InterlockedExchange(place, value)
#define atomic_advance(place, step) _InterlockedExchangeAdd(place, step)
#define atomic_replace(place, old, value) (_InterlockedCompareExchange(place, value, old) == (old))
#endif

// Threads, only for a file that asks: their headers are slow to compile. What returns an int returns 0 if it fails.
#ifdef WANTS_THREADS
enum { THREAD_STACK = 8 << 20 };  // as on Linux; other systems give as little as 128 KB
typedef void Job(void *);

#if !defined(HAS_THREADS)
typedef char Thread, Semaphore;
static inline int start_thread(Thread *thread, Job *job, void *argument) { return 0; }
static inline void join_thread(Thread *thread) {}
static inline void yield_thread(void) {}
static inline int count_cores(void) { return 1; }
static inline int open_semaphore(Semaphore *s) { return 1; }
static inline void close_semaphore(Semaphore *s) {}
static inline void post(Semaphore *s) {}
static inline void await(Semaphore *s) {}

#elif defined(_WIN32)
KERNEL32(void *) CreateThread(void *, size_t, unsigned long(__stdcall *)(void *), void *, unsigned long, unsigned long *);
KERNEL32(void *) CreateSemaphoreW(void *, long, long, const void *);
KERNEL32(int) ReleaseSemaphore(void *, long, long *);
KERNEL32(unsigned long) WaitForSingleObject(void *, unsigned long);
KERNEL32(int) CloseHandle(void *);
KERNEL32(int) SwitchToThread(void);
KERNEL32(unsigned long) GetActiveProcessorCount(unsigned short);
enum { ONLY_RESERVE_STACK = 0x10000, EVERY_GROUP = 0xffff };
typedef struct { void *handle; Job *job; void *argument; } Thread;
typedef void *Semaphore;
static inline unsigned long __stdcall enter_thread(void *own) { return ((Thread *)own)->job(((Thread *)own)->argument), 0; }
static inline int start_thread(Thread *thread, Job *job, void *argument) {
  thread->job = job, thread->argument = argument;
  return (thread->handle = CreateThread(0, THREAD_STACK, enter_thread, thread, ONLY_RESERVE_STACK, 0)) != 0;
}
static inline void join_thread(Thread *thread) { WaitForSingleObject(thread->handle, ~0ul), CloseHandle(thread->handle); }
static inline void yield_thread(void) { SwitchToThread(); }
static inline int count_cores(void) { return (int)GetActiveProcessorCount(EVERY_GROUP); }
static inline int open_semaphore(Semaphore *s) { return (*s = CreateSemaphoreW(0, 0, 0x7fffffff, 0)) != 0; }
static inline void close_semaphore(Semaphore *s) { CloseHandle(*s); }
static inline void post(Semaphore *s) { ReleaseSemaphore(*s, 1, 0); }
static inline void await(Semaphore *s) { WaitForSingleObject(*s, ~0ul); }

#else
#include <pthread.h>
#include <sched.h>
#include <unistd.h>
typedef struct { pthread_t handle; Job *job; void *argument; } Thread;
typedef struct { pthread_mutex_t lock; pthread_cond_t posted; int count; } Semaphore;  // macOS has no sem_init
static inline void *enter_thread(void *own) { return ((Thread *)own)->job(((Thread *)own)->argument), (void *)0; }
static inline int start_thread(Thread *thread, Job *job, void *argument) {
  pthread_attr_t settings;
  thread->job = job, thread->argument = argument;
  pthread_attr_init(&settings), pthread_attr_setstacksize(&settings, THREAD_STACK);
  const int error = pthread_create(&thread->handle, &settings, enter_thread, thread);
  return pthread_attr_destroy(&settings), !error;
}
static inline void join_thread(Thread *thread) { pthread_join(thread->handle, 0); }
static inline void yield_thread(void) { sched_yield(); }
static inline int count_cores(void) {
#ifdef CPU_COUNT  // those that this process may use
  cpu_set_t own;
  if (!sched_getaffinity(0, sizeof own, &own)) return CPU_COUNT(&own);
#endif
  return (int)sysconf(_SC_NPROCESSORS_ONLN);
}
static inline int open_semaphore(Semaphore *s) {
  return s->count = 0, !pthread_mutex_init(&s->lock, 0) && !pthread_cond_init(&s->posted, 0);
}
static inline void close_semaphore(Semaphore *s) { pthread_cond_destroy(&s->posted), pthread_mutex_destroy(&s->lock); }
static inline void post(Semaphore *s) {
  pthread_mutex_lock(&s->lock), ++s->count, pthread_mutex_unlock(&s->lock);
  pthread_cond_signal(&s->posted);
}
static inline void await(Semaphore *s) {
  for (pthread_mutex_lock(&s->lock); !s->count;) pthread_cond_wait(&s->posted, &s->lock);
  --s->count, pthread_mutex_unlock(&s->lock);
}
#endif

// One turn of a loop that waits.
#if defined(GNU_C) && defined(__x86_64__)
#define spin() __builtin_ia32_pause()
#elif defined(HAS_THREADS) && defined(_M_X64)
#define spin() _mm_pause()
#else
#define spin() ((void)0)
#endif
#endif
#endif
