/* One pool of threads for the process. The caller of `parallel_for` is its thread 0. */
#pragma once

#define MAX_THREADS 256

typedef void task_function(const void *job, int task, int thread);

/* The first call fixes the pool's size, which may fall short if the system refuses a thread. */
void pool_start(int threads);
int pool_size(void);

/* Only one caller at a time may post jobs. */
void pool_acquire(void);
void pool_release(void);

/* Runs tasks 0 to count - 1. Neighbouring tasks mostly run on one thread, in order. */
void parallel_for(task_function *function, const void *job, int count);
