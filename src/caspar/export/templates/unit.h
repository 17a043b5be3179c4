// Generated code starts threads when it needs them. Here it is lent those of its solver, so that it allocates nothing.
#include <pthread.h>
int @name@_lend(pthread_t *thread, const void *attributes, void *(*work)(void *), void *argument);
int @name@_await(pthread_t thread, void **result);
#define pthread_create @name@_lend
#define pthread_join @name@_await
