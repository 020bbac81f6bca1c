/* Rotary positions, and the writing of new keys and values into the cache. */
#include <math.h>

#include "pool.h"
#include "step.h"

static void rotations_of_token(const void *argument, int token, int thread) {
    const struct job *job = argument;
    const struct operation *operation = job->operation;
    int pairs = operation->out->width / 2;
    float *out = row_of(operation->out, token);
    for (int i = 0; i < pairs; i++) {
        float angle = (float)job->step->positions[token] * operation->frequencies[i];
        out[i] = cosf(angle) * operation->scale;
        out[pairs + i] = sinf(angle) * operation->scale;
    }
}

void compute_rotations(const struct job *job) {
    parallel_for(rotations_of_token, job, job->step->tokens);
}

INLINE void rotate(float *restrict head, const float *restrict rotations, int pairs) {
    for (int i = 0; i < pairs; i++) {
        float low = head[i], high = head[pairs + i];
        head[i] = low * rotations[i] - high * rotations[pairs + i];
        head[pairs + i] = high * rotations[i] + low * rotations[pairs + i];
    }
}

INLINE void narrow(enum dtype dtype, char *to, const float *from, int count, float scale) {
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        store_as(dtype, to + i * size_of(dtype), load(from + i) / scale);
    if (i < count) {
        vec rest = load_some_as(FLOAT32, from + i, count - i) / scale;
        store_some_as(dtype, to + i * size_of(dtype), rest, count - i);
    }
}

static void rotate_and_cache_token(const void *argument, int token, int thread) {
    const struct job *job = argument;
    const struct step *step = job->step;
    const struct operation *operation = job->operation;
    const struct heads heads = operation->heads;
    float *qkv = row_of(operation->x, token);
    for (int head = 0; head < heads.query + heads.kv; head++) {
        const struct norm *norm = head < heads.query ? &operation->norm : &operation->key_norm;
        if (norm->weight) normalise(qkv + head * heads.size, heads.size, norm);
        rotate(qkv + head * heads.size, row_of(operation->rotations, token), heads.size / 2);
    }
    int block = step->block_tables[step->entries[token] + operation->group];
    int slot = step->positions[token] % step->block_size;
    for (int values = 0; values < 2; values++) {
        for (int head = 0; head < heads.kv; head++) {
            const float *from = qkv + (heads.query + values * heads.kv + head) * heads.size;
            char *to = cached(job, values, block, head, slot);
            narrow(step->cache_dtype, to, from, heads.size, operation->cache_scales[values]);
        }
    }
}

void rotate_and_cache(const struct job *job) {
    parallel_for(rotate_and_cache_token, job, job->step->tokens);
}
