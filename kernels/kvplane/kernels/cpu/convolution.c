/* The convolution before a recurrent layer's memory, and all else that precedes it. In place. */
#include <math.h>

#include "pool.h"
#include "recurrence.h"

#define SLAB 512 /* channels of one row make a task */
#define CHANNEL_VECTORS 4
#define UNIT_EPSILON 1e-6f

struct slab {
    const struct recur *operation;
    const struct step *step;
    int first_token, first_channel, width;
    float (*recent)[SLAB]; /* of the tokens before the row's first, with the oldest first */
};

/* A token's channels, which are not yet convolved. It may precede the row by up to taps - 1. */
INLINE float *channels_of(const struct slab *slab, int token) {
    const int before = slab->first_token - token;
    if (before > 0) return slab->recent[slab->operation->taps - 1 - before];
    return row_of(slab->operation->x, token) + slab->first_channel;
}

enum direction { FROM_STATE, TO_STATE };

/* Copies the channels of the taps - 1 tokens before `end`. */
static void copy_recent(const struct slab *slab, int end, enum direction direction, int table) {
    const struct recur *operation = slab->operation;
    const int memory = operation->value_heads * operation->key_size * operation->value_size;
    for (int i = 0; i < operation->taps - 1; i++) {
        float *channels = channels_of(slab, end - (operation->taps - 1) + i);
        const int item = memory + i * operation->channels + slab->first_channel;
        for (int done = 0; done < slab->width;) {
            const struct run run = run_at(operation, slab->step, table, item + done);
            const int count = min_int(run.count, slab->width - done);
            if (direction == TO_STATE) memcpy(run.data, channels + done, count * sizeof(float));
            else memcpy(channels + done, run.data, count * sizeof(float));
            done += count;
        }
    }
}

/* Some vectors of a token's channels, from `at` on. */
INLINE void convolve_some(const struct slab *slab, float *const *seen, int at, int vectors) {
    const struct recur *operation = slab->operation;
    const int width = slab->width;
    const float *filter = operation->filters + slab->first_channel;
    const float *bias = operation->filter_bias + slab->first_channel;
    vec sums[CHANNEL_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++)
        sums[v] = load_column(bias, at + v * LANES, width, vectors);
    for (int tap = 0; tap < operation->taps; tap++, filter += operation->channels)
        UNROLL for (int v = 0; v < vectors; v++) {
            vec x = load_column(seen[tap], at + v * LANES, width, vectors);
            sums[v] = multiply_add(x, load_column(filter, at + v * LANES, width, vectors), sums[v]);
        }
    float *out = seen[operation->taps - 1];
    UNROLL for (int v = 0; v < vectors; v++)
        store_column(out, at + v * LANES, width, vectors, silu(sums[v]));
}

static void convolve_token(const struct slab *slab, int token) {
    const int taps = slab->operation->taps;
    float *seen[taps];
    for (int tap = 0; tap < taps; tap++) seen[tap] = channels_of(slab, token - (taps - 1) + tap);
    int at = 0;
    for (; at + CHANNEL_VECTORS * LANES <= slab->width; at += CHANNEL_VECTORS * LANES)
        convolve_some(slab, seen, at, CHANNEL_VECTORS);
    for (; at < slab->width; at += LANES) convolve_some(slab, seen, at, 1);
}

static void convolve_slab(const void *argument, int task, int thread) {
    const struct job *job = argument;
    const struct recur *operation = job->operation;
    const struct step *step = job->step;
    const int slabs = divide_up(operation->channels, SLAB), row = task / slabs;
    const int first = step->row_offsets[row], end = step->row_offsets[row + 1];
    const int first_channel = task % slabs * SLAB;
    _Alignas(CACHE_LINE) float recent[operation->taps][SLAB];
    const struct slab slab = {
        .operation = operation,
        .step = step,
        .first_token = first,
        .first_channel = first_channel,
        .width = min_int(SLAB, operation->channels - first_channel),
        .recent = recent,
    };
    if (begins_request(step, row)) memset(recent, 0, sizeof recent);
    else copy_recent(&slab, first, FROM_STATE, row);
    copy_recent(&slab, end, TO_STATE, row);
    /* Backwards, so that a token is overwritten only when all that see it are done. */
    for (int token = end - 1; token >= first; token--) {
        const int checkpoint = step->checkpoints[token];
        if (checkpoint != NO_CHECKPOINT) copy_recent(&slab, token + 1, TO_STATE, checkpoint);
        const int ahead = token - operation->taps - 1;
        if (ahead >= first) prefetch(channels_of(&slab, ahead), slab.width * sizeof(float));
        convolve_token(&slab, token);
    }
}

static void scale_to_length(float *head, int size, float length) {
    const float factor = length / sqrtf(dot(head, head, size) + UNIT_EPSILON);
    for (int i = 0; i < size; i += LANES)
        store_within(head, i, size, load_padded(head, i, size) * factor);
}

static void finish_token(const void *argument, int token, int thread) {
    const struct recur *operation = argument;
    const int heads = operation->value_heads, size = operation->key_size;
    float *queries = row_of(operation->x, token), *keys = queries + operation->key_heads * size;
    float *steps = queries + operation->channels, *strengths = steps + heads;
    for (int i = 0; i < heads; i += LANES) {
        vec biased = load_padded(steps, i, heads) + load_padded(operation->step_bias, i, heads);
        store_within(steps, i, heads, softplus(biased));
    }
    if (operation->rule != DELTA) return;
    for (int i = 0; i < heads; i += LANES)
        store_within(strengths, i, heads, sigmoid(load_padded(strengths, i, heads)));
    for (int head = 0; head < operation->key_heads; head++) {
        scale_to_length(queries + head * size, size, 1 / sqrtf(size));
        scale_to_length(keys + head * size, size, 1);
    }
}

void convolve(const struct recur *operation, const struct step *step) {
    const int slabs = divide_up(operation->channels, SLAB);
    parallel_for(convolve_slab, &(struct job){operation, step}, step->rows * slabs);
    parallel_for(finish_token, operation, step->tokens);
}
