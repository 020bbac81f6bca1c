/* One pool of threads for the process. The caller of `parallel_for` is its thread 0. */
#pragma once

#define MAX_THREADS 256

typedef void task_function(const void *job, int task, int thread);

/* Takes the pool for a run of jobs on up to `threads` threads, and says how many there are. */
int pool_acquire(int threads);
void pool_release(void);

/* Runs tasks 0 to count - 1. Neighbouring tasks mostly run on one thread, in order. */
void parallel_for(task_function *function, const void *job, int count);
