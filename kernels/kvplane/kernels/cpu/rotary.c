/* Rotary positions, and the writing of new keys and values into the cache. */
#include <math.h>

#include "attention.h"
#include "pool.h"

static void rotations_of_token(const void *argument, int token, int thread) {
    const struct job *job = argument;
    const struct rotations *operation = job->operation;
    const struct step *step = job->step;
    const int32_t *axes = step->rotary_positions ? operation->axes : NULL;
    int pairs = operation->out->width / 2;
    float *out = row_of(operation->out, token);
    for (int i = 0; i < pairs; i++) {
        int position = axes ? step->rotary_positions[token][axes[i]] : step->positions[token];
        float angle = (float)position * operation->frequencies[i];
        out[i] = cosf(angle) * operation->scale;
        out[pairs + i] = sinf(angle) * operation->scale;
    }
}

void compute_rotations(const struct rotations *operation, const struct step *step) {
    parallel_for(rotations_of_token, &(struct job){operation, step}, step->tokens);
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
    const struct attend *operation = job->operation;
    const struct step *step = job->step;
    const struct heads heads = operation->heads;
    const struct buffer *rotations = operation->rotations;
    const int new_heads = operation->borrows ? 0 : heads.kv;
    float *head = row_of(operation->qkv, token);
    for (int i = 0; i < heads.query + new_heads; i++, head += heads.size) {
        const struct norm *norm = i < heads.query ? &operation->query_norm : &operation->key_norm;
        apply_norm(head, heads.size, norm);
        if (rotations) rotate(head, row_of(rotations, token), rotations->width / 2);
    }
    for (int i = 0; i < new_heads; i++, head += heads.size)
        apply_norm(head, heads.size, &operation->value_norm);

    const int block = step->block_tables[step->entries[token] + operation->group];
    const int slot = step->positions[token] % step->block_size;
    const float *from = row_of(operation->qkv, token) + heads.query * heads.size;
    for (int values = 0; values < 2; values++) {
        for (int i = 0; i < new_heads; i++, from += heads.size) {
            char *to = cached(operation, step, values, block, i, slot);
            narrow(step->cache_dtype, to, from, heads.size, operation->cache_scales[values]);
        }
    }
}

void rotate_and_cache(const struct attend *operation, const struct step *step) {
    parallel_for(rotate_and_cache_token, &(struct job){operation, step}, step->tokens);
}
