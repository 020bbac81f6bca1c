/* What a decode and a prefill share. A task serves queries of one row that share a KV head. It
 * takes the keys a chunk at a time, with a running softmax. Scores are in base 2.
 */
#pragma once

#include <float.h>

#include "operations.h"

#define KEY_CHUNK 64

/* A prefill puts one query in each lane of a band, so its softmax needs no sums across lanes. */
#define BAND_VECTORS 3
#define BAND (BAND_VECTORS * LANES)
#define TASK_QUERIES 384

struct band {
    vec queries[MAX_HEAD_SIZE][BAND_VECTORS], sums[MAX_HEAD_SIZE][BAND_VECTORS];
    vec peak[BAND_VECTORS], total[BAND_VECTORS];
    vec query_units[BAND_VECTORS]; /* in fixed point, what 1 stands for */
    ivec positions[BAND_VECTORS], last_seen[BAND_VECTORS];
};

/* A decode, even with a draft, has too few queries for that. It spreads a head over the lanes. */
#define DECODE_TOKENS 17
#define DECODE_HEADS 8 /* of one token, in a task */
#define DRAFT_HEADS 32 /* of several */

struct decoding_head {
    vec query[MAX_HEAD_SIZE / LANES], sums[MAX_HEAD_SIZE / LANES], total;
    vec peak; /* the same in every lane */
    int first_seen, last_seen;
};

struct workspace {
    _Alignas(CACHE_LINE) float keys[KEY_CHUNK * MAX_HEAD_SIZE];
    float values[KEY_CHUNK * MAX_HEAD_SIZE];
    float key_units[KEY_CHUNK], value_units[KEY_CHUNK];
    struct band bands[TASK_QUERIES / BAND];
    struct decoding_head heads[DRAFT_HEADS];
};

/* A row's queries for one KV head are numbered by token, then by head within the group. */
struct task {
    const struct attend *operation;
    const struct step *step;
    struct workspace *space;
    const int32_t *block_table, *last_seen;
    int first_token, kv_head, group, size;
    int first_query, queries, window;
    float scale, value_scale;
};

/* Where some consecutive positions are in the cache. Spare places repeat the first one. */
struct chunk {
    const char *keys[KEY_CHUNK], *values[KEY_CHUNK];
    int count;
};

INLINE int position_of(const struct task *task, int query) {
    return task->step->positions[task->first_token + query / task->group];
}

/* It never falls from one query to the next. */
INLINE int last_seen_by(const struct task *task, int query) {
    return task->last_seen[task->first_token + query / task->group];
}

INLINE int first_seen(const struct task *task, int position) {
    return max_int(0, position - task->window + 1);
}

INLINE int head_number(const struct task *task, int query) {
    return task->kv_head * task->group + query % task->group;
}

INLINE float *head_of(const struct task *task, const struct buffer *buffer, int query) {
    float *row = row_of(buffer, task->first_token + query / task->group);
    return row + head_number(task, query) * task->size;
}

/* A softmax starts with its sink as the peak, and a total of 1. Without a sink, the first key
 * scales that total to 0. The peak is finite, as a window may hide all of a chunk from a query. */
INLINE float sink_of(const struct task *task, int query) {
    const float *sinks = task->operation->sinks;
    float sink = sinks ? LOG2_E * sinks[head_number(task, query)] : -FLT_MAX;
    return sink < -FLT_MAX ? -FLT_MAX : sink;
}

/* The keys of one KV head in one slot of the cache, or its values. */
INLINE char *cached(const struct attend *operation, const struct step *step, int values, int block,
                    int kv_head, int slot) {
    const int size = operation->heads.size;
    int item = (operation->page_column + kv_head * size) * step->block_size + slot * size;
    return page_of(step, block, 2 * operation->layer + values) + item * size_of(step->cache_dtype);
}

/* In the workspace, zeros fill a head to whole pairs of vectors. */
INLINE int padded_size(int size) { return round_up(size, 2 * LANES); }

/* The chunk begins with `lead` spare places, and others fill its last vector. */
void locate(const struct task *task, int first, int end, int lead, struct chunk *chunk);
void widen(const struct task *task, const char *const *slots, int count, float *to);

void rotate_and_cache(const struct attend *operation, const struct step *step);
void decode(const struct task *task);
void prefill(const struct task *task);
