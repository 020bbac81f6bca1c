/* Attention for a row's one new token. Memory bounds it, so it reads the cache in place, and asks
 * for a line of the next chunk for each line that it reads. In a burst, the requests would wait
 * for each other, and memory would then idle during the arithmetic.
 */
#include <math.h>

#include "attention.h"

#define DECODE_KEYS 32
/* A tile has the sums of some heads in registers, for 4 keys or 4 vectors of the values. */
#define TILE_HEADS (REGISTERS == 32 ? 4 : 2)
#define TILE_WIDTH 4

struct pass {
    const struct chunk *chunk, *next;
    int size; /* in whole vectors */
    struct decoding_head *heads;
    vec weights[TILE_HEADS][DECODE_KEYS / LANES]; /* first the scores */
};

INLINE void score(struct pass *pass, enum dtype dtype, int heads) {
    const size_t vector_bytes = LANES * size_of(dtype);
    for (int first = 0; first < pass->chunk->count; first += LANES) {
        vec products[TILE_HEADS][LANES];
        for (int key = 0; key < LANES; key += TILE_WIDTH) {
            const char *const *keys = pass->chunk->keys + first + key;
            const char *const *next = pass->next->keys + first + key;
            vec sums[TILE_HEADS][TILE_WIDTH];
            UNROLL for (int h = 0; h < heads; h++)
                UNROLL for (int k = 0; k < TILE_WIDTH; k++) sums[h][k] = splat(0);
            for (int v = 0; v < pass->size; v++) {
                if (v * vector_bytes % CACHE_LINE == 0)
                    UNROLL for (int k = 0; k < TILE_WIDTH; k++)
                        __builtin_prefetch(next[k] + v * vector_bytes);
                UNROLL for (int k = 0; k < TILE_WIDTH; k++) {
                    vec x = in_register(load_as(dtype, keys[k] + v * vector_bytes));
                    UNROLL for (int h = 0; h < heads; h++)
                        sums[h][k] = multiply_add(pass->heads[h].query[v], x, sums[h][k]);
                }
            }
            UNROLL for (int h = 0; h < heads; h++)
                UNROLL for (int k = 0; k < TILE_WIDTH; k++) products[h][key + k] = sums[h][k];
        }
        for (int h = 0; h < heads; h++) pass->weights[h][first / LANES] = sum_each(products[h]);
    }
}

/* Turns scores into weights. It returns what the sums so far must be multiplied by. */
static vec soften(struct decoding_head *head, vec *weights, int keys) {
    const int vectors = divide_up(keys, LANES);
    ivec spare = lane_numbers() >= keys - (vectors - 1) * LANES;
    weights[vectors - 1] = choose(spare, splat(-INFINITY), weights[vectors - 1]);
    vec peak = head->peak;
    for (int v = 0; v < vectors; v++) peak = larger(weights[v], peak);
    peak = largest_lane(peak);
    vec keep = power_of_two(head->peak - peak);
    head->peak = peak;
    head->total *= keep;
    for (int v = 0; v < vectors; v++) head->total += weights[v] = power_of_two(weights[v] - peak);
    return keep;
}

INLINE void add_values(const struct pass *pass, const vec *keep, int first, enum dtype dtype,
                       int heads, int vectors) {
    const size_t vector_bytes = LANES * size_of(dtype), offset = first * vector_bytes;
    vec sums[TILE_HEADS][TILE_WIDTH];
    UNROLL for (int h = 0; h < heads; h++)
        UNROLL for (int v = 0; v < vectors; v++)
            sums[h][v] = pass->heads[h].sums[first + v] * keep[h];
    for (int k = 0; k < pass->chunk->count; k++) {
        UNROLL for (size_t at = 0; at < vectors * vector_bytes; at += CACHE_LINE)
            __builtin_prefetch(pass->next->values[k] + offset + at);
        UNROLL for (int v = 0; v < vectors; v++) {
            vec x = in_register(load_as(dtype, pass->chunk->values[k] + offset + v * vector_bytes));
            UNROLL for (int h = 0; h < heads; h++) {
                vec weight = splat(((const float *)pass->weights[h])[k]);
                sums[h][v] = multiply_add(x, weight, sums[h][v]);
            }
        }
    }
    UNROLL for (int h = 0; h < heads; h++)
        UNROLL for (int v = 0; v < vectors; v++) pass->heads[h].sums[first + v] = sums[h][v];
}

INLINE void update_tile(struct pass *pass, enum dtype dtype, int heads) {
    score(pass, dtype, heads);
    vec keep[TILE_HEADS];
    for (int h = 0; h < heads; h++)
        keep[h] = soften(&pass->heads[h], pass->weights[h], pass->chunk->count);
    int v = 0;
    for (; v + TILE_WIDTH <= pass->size; v += TILE_WIDTH)
        add_values(pass, keep, v, dtype, heads, TILE_WIDTH);
    for (; v < pass->size; v++) add_values(pass, keep, v, dtype, heads, 1);
}

INLINE void update_heads_as(struct pass *pass, enum dtype dtype, int heads) {
    switch (heads) {
    case 1: update_tile(pass, dtype, 1); break;
    case 2: update_tile(pass, dtype, 2); break;
#if TILE_HEADS == 4
    case 3: update_tile(pass, dtype, 3); break;
    case 4: update_tile(pass, dtype, 4); break;
#endif
    }
}

static void update_heads(struct pass *pass, enum dtype dtype, int heads) {
    switch (dtype) {
    case FLOAT32: update_heads_as(pass, FLOAT32, heads); break;
    case BFLOAT16: update_heads_as(pass, BFLOAT16, heads); break;
    case FLOAT16: update_heads_as(pass, FLOAT16, heads); break;
    case FLOAT8: update_heads_as(pass, FLOAT8, heads); break;
    }
}

/* Each tile of heads widens the cache anew, which must then be quick. */
static int reads_in_place(const struct task *task) {
    if (task->size % LANES) return 0;
    return task->queries <= TILE_HEADS || widens_quickly(task->step->cache_dtype);
}

/* Points a chunk at a copy of itself in float32, whose heads are whole vectors. */
static void move_to_workspace(const struct task *task, struct chunk *chunk) {
    int slots = round_up(chunk->count, LANES), size = padded_size(task->size);
    widen(task, chunk->keys, slots, task->space->keys);
    widen(task, chunk->values, slots, task->space->values);
    for (int k = 0; k < slots; k++) {
        chunk->keys[k] = (const char *)(task->space->keys + k * size);
        chunk->values[k] = (const char *)(task->space->values + k * size);
    }
}

static void start_head(const struct task *task, struct decoding_head *head, int query) {
    const float *from = head_of(task, task->operation->qkv, query);
    for (int d = 0; d < task->size; d += LANES) {
        head->query[d / LANES] = load_padded(from, d, task->size) * task->scale;
        head->sums[d / LANES] = splat(0);
    }
    head->peak = splat(sink_of(task, query));
    head->total = (vec){1};
}

static void finish_head(const struct task *task, const struct decoding_head *head, int query) {
    float *out = head_of(task, task->operation->out, query);
    float inverse = task->value_scale / sum_lanes(head->total);
    for (int d = 0; d < task->size; d += LANES)
        store_within(out, d, task->size, head->sums[d / LANES] * inverse);
}

void decode(const struct task *task) {
    struct decoding_head *heads = task->space->heads;
    const int context = position_of(task, 0) + 1, start = first_seen(task, context - 1);
    const int in_place = reads_in_place(task);
    const enum dtype dtype = in_place ? (enum dtype)task->step->cache_dtype : FLOAT32;
    struct chunk chunks[2] = {0};
    locate(task, start, min_int(start + DECODE_KEYS, context), &chunks[0]);
    for (int q = 0; q < task->queries; q++) start_head(task, &heads[q], task->first_query + q);
    struct pass pass;
    pass.size = divide_up(task->size, LANES);
    for (int end = start + DECODE_KEYS, turn = 0; end - DECODE_KEYS < context;
         end += DECODE_KEYS, turn ^= 1) {
        if (end < context) locate(task, end, min_int(end + DECODE_KEYS, context), &chunks[!turn]);
        if (!in_place) move_to_workspace(task, &chunks[turn]);
        pass.chunk = &chunks[turn];
        pass.next = &chunks[!turn];
        for (int q = 0; q < task->queries; q += TILE_HEADS) {
            pass.heads = heads + q;
            update_heads(&pass, dtype, min_int(TILE_HEADS, task->queries - q));
        }
    }
    for (int q = 0; q < task->queries; q++) finish_head(task, &heads[q], task->first_query + q);
}
