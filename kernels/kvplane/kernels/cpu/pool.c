/* Each thread has a portion of a job's tasks, and takes from the others' when its own is done.
 *
 * A job ends when its tasks are done, not when every thread has seen it. So a thread that is
 * asleep, or has lost its core to another process, holds nobody up.
 */
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

#include "vector.h"

#define YIELD_AFTER_NS 20000
#define SLEEP_AFTER_NS 200000
#define MOVE_AFTER_NS 4000000
#define OWN_LINE _Alignas(2 * CACHE_LINE)

static struct {
    OWN_LINE _Atomic uint64_t range; /* end << 32 | next, so that one addition claims a task */
} portions[MAX_THREADS];

static OWN_LINE atomic_int unfinished;
static OWN_LINE atomic_uint jobs_posted;
static task_function *current_function;
static const void *current_job;
static atomic_int posters_cpu;
static atomic_int thread_count, sleepers;

static pthread_mutex_t owner = PTHREAD_MUTEX_INITIALIZER, sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t job_posted = PTHREAD_COND_INITIALIZER;

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* One turn of a wait that began at `since`. Returns how long the wait has lasted. */
static int64_t spin(int64_t since) {
    for (int i = 0; i < 4; i++) relax();
    int64_t waited = now_ns() - since;
    if (waited > YIELD_AFTER_NS) sched_yield();
    return waited;
}

#ifdef __linux__
static int current_cpu(void) { return sched_getcpu(); }

static void leave_cpu(int cpu) {
    cpu_set_t allowed, others;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
    others = allowed;
    CPU_CLR(cpu, &others);
    if (sched_setaffinity(0, sizeof others, &others) == 0)
        sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
static int current_cpu(void) { return 0; }
static void leave_cpu(int cpu) {}
#endif

/* Linux may wake a worker on the poster's CPU, and leave the two there for 100 ms while another
 * CPU idles. `apart_at` is when the worker last saw them apart, or moved. */
static void keep_apart(int64_t now, int64_t *apart_at) {
    int cpu = current_cpu();
    if (cpu == atomic_load_explicit(&posters_cpu, memory_order_relaxed)) {
        if (now - *apart_at < MOVE_AFTER_NS) return;
        leave_cpu(cpu);
    }
    *apart_at = now;
}

static int claim(int portion) {
    uint64_t range = atomic_load(&portions[portion].range);
    if ((uint32_t)range >= range >> 32) return -1;
    range = atomic_fetch_add(&portions[portion].range, 1);
    return (uint32_t)range < range >> 32 ? (int)(uint32_t)range : -1;
}

static void work(int thread) {
    int threads = pool_size(), done = 0;
    for (int i = 0; i < threads; i++) {
        /* The job is read after the claim: it cannot change until `done` is reported. */
        for (int task; (task = claim((thread + i) % threads)) >= 0; done++)
            current_function(current_job, task, thread);
    }
    if (done) atomic_fetch_sub(&unfinished, done);
}

static void sleep_until_job_after(unsigned seen) {
    pthread_mutex_lock(&sleep_lock);
    atomic_fetch_add(&sleepers, 1);
    while (atomic_load(&jobs_posted) == seen) pthread_cond_wait(&job_posted, &sleep_lock);
    atomic_fetch_sub(&sleepers, 1);
    pthread_mutex_unlock(&sleep_lock);
}

static void *worker(void *thread) {
    int64_t apart_at = 0;
    while (true) {
        unsigned seen = atomic_load(&jobs_posted);
        work((int)(intptr_t)thread);
        int64_t since = now_ns();
        keep_apart(since, &apart_at);
        while (atomic_load(&jobs_posted) == seen)
            if (spin(since) > SLEEP_AFTER_NS) sleep_until_job_after(seen);
    }
    return NULL;
}

/* Workers block every signal, so that signals reach the threads that wait for them. */
static bool start_worker(int thread) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t handle;
    bool started = pthread_create(&handle, NULL, worker, (void *)(intptr_t)thread) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) pthread_detach(handle);
    return started;
}

void pool_start(int threads) {
    pool_acquire();
    if (pool_size() == 0) {
        int started = 1;
        while (started < min_int(threads, MAX_THREADS) && start_worker(started)) started++;
        atomic_store(&thread_count, started);
    }
    pool_release();
}

int pool_size(void) { return atomic_load(&thread_count); }
void pool_acquire(void) { pthread_mutex_lock(&owner); }
void pool_release(void) { pthread_mutex_unlock(&owner); }

void parallel_for(task_function *function, const void *job, int count) {
    int threads = pool_size();
    if (count <= 1 || threads == 1) {
        for (int task = 0; task < count; task++) function(job, task, 0);
        return;
    }
    current_function = function;
    current_job = job;
    atomic_store_explicit(&posters_cpu, current_cpu(), memory_order_relaxed);
    atomic_store(&unfinished, count);
    for (uint64_t i = 0; i < (uint64_t)threads; i++) {
        uint64_t first = count * i / threads, end = count * (i + 1) / threads;
        atomic_store_explicit(&portions[i].range, end << 32 | first, memory_order_release);
    }
    atomic_fetch_add(&jobs_posted, 1);
    if (atomic_load(&sleepers)) {
        pthread_mutex_lock(&sleep_lock);
        pthread_cond_broadcast(&job_posted);
        pthread_mutex_unlock(&sleep_lock);
    }
    work(0);
    for (int64_t since = now_ns(); atomic_load(&unfinished);) spin(since);
}
