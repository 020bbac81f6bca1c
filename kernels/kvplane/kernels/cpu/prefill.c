/* Attention for a row's chunk of new tokens. Arithmetic bounds it, so each chunk of keys and values
 * is widened once for all of a task's queries, which also hides the blocks and the dtype.
 *
 * Where 16-bit integers multiply twice as fast as floats, a cache of 16 bits or fewer is multiplied
 * in fixed point: two dimensions at a time for the scores, and two keys for the output. Each query,
 * key and value has a unit of its own, which makes its length FULL_SCALE. So a dot product is at
 * most FULL_SCALE squared, and fits 32 bits. The error is about that of rounding to float16.
 */
#include <float.h>
#include <math.h>

#include "attention.h"

#define BAND_ROWS (REGISTERS == 32 ? 8 : 4)
#define FULL_SCALE 32000.0f
#define LEAST_UNIT 1e-18f /* so that zeros have one too */

typedef vec lanes[BAND_VECTORS];

INLINE int in_fixed_point(const struct task *task) {
    return FIXED_POINT && task->step->cache_dtype != FLOAT32;
}

/* The next chunk is fetched a few slots at a time, between the tiles of this one. */
struct ahead {
    struct chunk chunk;
    int fetched, slots_per_tile;
    size_t slot_bytes;
};

INLINE void fetch_some(struct ahead *ahead) {
    int end = min_int(ahead->fetched + ahead->slots_per_tile, ahead->chunk.count);
    for (; ahead->fetched < end; ahead->fetched++) {
        prefetch(ahead->chunk.keys[ahead->fetched], ahead->slot_bytes);
        prefetch(ahead->chunk.values[ahead->fetched], ahead->slot_bytes);
    }
}

/* The units of LANES heads. */
static vec units_of(const float *heads, int size) {
    vec squares[LANES];
    UNROLL for (int i = 0; i < LANES; i++) squares[i] = splat(0);
    for (int d = 0; d < size; d += LANES)
        UNROLL for (int i = 0; i < LANES; i++) {
            vec x = load(heads + i * size + d);
            squares[i] += x * x;
        }
    vec lengths = sum_each(squares);
    for (int i = 0; i < LANES; i++) lengths[i] = sqrtf(lengths[i]);
    return lengths / FULL_SCALE + LEAST_UNIT;
}

/* Makes LANES heads half as long, by pairing each vector with the next. It returns their units. */
static vec pair_dimensions(const float *from, float *to, int size) {
    const vec units = units_of(from, size), inverses = 1 / units;
    for (int i = 0; i < LANES; i++)
        for (int d = 0; d < size; d += 2 * LANES, from += 2 * LANES, to += LANES)
            store(to, pair_integers(load(from) * inverses[i], load(from + LANES) * inverses[i]));
    return units;
}

/* Makes LANES heads half as many, by pairing each with the next. It returns their units. */
static vec pair_heads(const float *from, float *to, int size) {
    const vec units = units_of(from, size), inverses = 1 / units;
    for (int i = 0; i < LANES; i += 2, from += 2 * size, to += size)
        for (int d = 0; d < size; d += LANES) {
            vec second = load(from + size + d) * inverses[i + 1];
            store(to + d, pair_integers(load(from + d) * inverses[i], second));
        }
    return units;
}

static void stage_chunk(const struct task *task, const struct chunk *chunk) {
    struct workspace *space = task->space;
    const int size = padded_size(task->size);
    for (int k = 0; k < chunk->count; k += LANES) {
        float *keys = space->keys + (k * size >> in_fixed_point(task));
        float *values = space->values + (k * size >> in_fixed_point(task));
        widen(task, chunk->keys + k, LANES, keys);
        widen(task, chunk->values + k, LANES, values);
        if (in_fixed_point(task)) {
            store(space->key_units + k, pair_dimensions(keys, keys, size));
            store(space->value_units + k, pair_heads(values, values, size));
        }
    }
}

/* sums[r] = the sum over i of scalars[r * row_step + i * depth_step] * vectors[i]. */
INLINE void multiply_band(lanes sums[BAND_ROWS], const float *scalars, size_t row_step,
                          size_t depth_step, lanes *vectors, int depth, int fixed) {
    UNROLL for (int r = 0; r < BAND_ROWS; r++)
        UNROLL for (int v = 0; v < BAND_VECTORS; v++) sums[r][v] = splat(0);
    for (int i = 0; i < depth; i++, scalars += depth_step) {
        lanes loaded;
        UNROLL for (int v = 0; v < BAND_VECTORS; v++) loaded[v] = in_register(vectors[i][v]);
        UNROLL for (int r = 0; r < BAND_ROWS; r++)
            UNROLL for (int v = 0; v < BAND_VECTORS; v++) {
                const float *scalar = scalars + r * row_step;
                sums[r][v] = fixed ? add_integer_products(sums[r][v], loaded[v], scalar)
                                   : sums[r][v] + loaded[v] * *scalar;
            }
    }
    UNROLL for (int r = 0; r < BAND_ROWS; r++)
        UNROLL for (int v = 0; v < BAND_VECTORS; v++)
            if (fixed) sums[r][v] = __builtin_convertvector((ivec)sums[r][v], vec);
}

INLINE void score(const struct workspace *space, struct band *band, lanes *scores, int keys,
                  struct ahead *ahead, int size, int fixed) {
    const int depth = size >> fixed;
    for (int k = 0; k < keys; k += BAND_ROWS) {
        fetch_some(ahead);
        lanes sums[BAND_ROWS];
        multiply_band(sums, space->keys + k * depth, depth, 1, band->queries, depth, fixed);
        UNROLL for (int r = 0; r < BAND_ROWS; r++)
            UNROLL for (int v = 0; v < BAND_VECTORS; v++) {
                if (fixed) sums[r][v] = sums[r][v] * band->query_units[v] * space->key_units[k + r];
                scores[k + r][v] = sums[r][v];
            }
    }
}

/* Hides from each query the keys after the last that it sees, and those behind its window. */
static void mask(const struct band *band, lanes *scores, int first_key, int keys, int window) {
    const vec hidden = splat(-INFINITY);
    for (int k = max_int(0, band->last_seen[0][0] + 1 - first_key); k < keys; k++)
        UNROLL for (int v = 0; v < BAND_VECTORS; v++)
            scores[k][v] = choose(band->last_seen[v] < first_key + k, hidden, scores[k][v]);
    int last_hidden = band->positions[BAND_VECTORS - 1][LANES - 1] - window;
    for (int k = 0; k < keys && first_key + k <= last_hidden; k++)
        UNROLL for (int v = 0; v < BAND_VECTORS; v++) {
            ivec behind = band->positions[v] - window >= first_key + k;
            scores[k][v] = choose(behind, hidden, scores[k][v]);
        }
}

/* Turns scores into weights, and gives what the sums so far must be multiplied by. */
static void soften(struct band *band, lanes *scores, int keys, lanes keep) {
    lanes peak, total;
    UNROLL for (int v = 0; v < BAND_VECTORS; v++) peak[v] = band->peak[v];
    for (int k = 0; k < keys; k++)
        UNROLL for (int v = 0; v < BAND_VECTORS; v++) peak[v] = larger(scores[k][v], peak[v]);
    UNROLL for (int v = 0; v < BAND_VECTORS; v++) {
        keep[v] = power_of_two(band->peak[v] - peak[v]);
        total[v] = band->total[v] * keep[v];
        band->peak[v] = peak[v];
    }
    for (int k = 0; k < keys; k++)
        UNROLL for (int v = 0; v < BAND_VECTORS; v++)
            total[v] += scores[k][v] = power_of_two(scores[k][v] - peak[v]);
    UNROLL for (int v = 0; v < BAND_VECTORS; v++) band->total[v] = total[v];
}

/* Pairs each weight with the next. The weights take over the values' units, and then get a unit
 * for each query, in which they add up to FULL_SCALE. */
static void pair_weights(const float *value_units, lanes *weights, int keys, lanes units) {
    lanes total = {0}, inverses;
    for (int k = 0; k < keys; k++)
        UNROLL for (int v = 0; v < BAND_VECTORS; v++) total[v] += weights[k][v] *= value_units[k];
    UNROLL for (int v = 0; v < BAND_VECTORS; v++) {
        units[v] = total[v] / FULL_SCALE + FLT_MIN;
        inverses[v] = 1 / units[v];
        if (keys % 2) weights[keys][v] = splat(0);
    }
    for (int k = 0; k < keys; k += 2)
        UNROLL for (int v = 0; v < BAND_VECTORS; v++)
            weights[k / 2][v] =
                pair_integers(weights[k][v] * inverses[v], weights[k + 1][v] * inverses[v]);
}

INLINE void update_band(const struct task *task, struct band *band, int first_key, int keys,
                        struct ahead *ahead, int fixed) {
    const struct workspace *space = task->space;
    const int size = padded_size(task->size);
    lanes weights[KEY_CHUNK], keep, units;
    score(space, band, weights, keys, ahead, size, fixed);
    mask(band, weights, first_key, keys, task->window);
    soften(band, weights, keys, keep);
    if (fixed) pair_weights(space->value_units, weights, keys, units);
    for (int d = 0; d < task->size; d += BAND_ROWS) {
        lanes sums[BAND_ROWS];
        multiply_band(sums, space->values + d, 1, size, weights, (keys + fixed) >> fixed, fixed);
        UNROLL for (int r = 0; r < BAND_ROWS; r++)
            UNROLL for (int v = 0; v < BAND_VECTORS; v++) {
                if (fixed) sums[r][v] *= units[v];
                band->sums[d + r][v] = band->sums[d + r][v] * keep[v] + sums[r][v];
            }
    }
}

/* Lanes past the last query repeat it. */
static void start_band(const struct task *task, struct band *band, int first, int count) {
    const int size = padded_size(task->size), depth = size >> in_fixed_point(task);
    float *queries = task->space->keys; /* which no chunk needs yet */
    const float *heads[BAND];
    for (int lane = 0; lane < BAND; lane++) {
        int query = first + min_int(lane, count - 1);
        heads[lane] = head_of(task, task->operation->qkv, query);
        prefetch(heads[lane], task->size * sizeof(float));
        prefetch(head_of(task, task->operation->out, query), task->size * sizeof(float));
        band->positions[lane / LANES][lane % LANES] = position_of(task, query);
        band->last_seen[lane / LANES][lane % LANES] = last_seen_by(task, query);
        band->peak[lane / LANES][lane % LANES] = sink_of(task, query);
    }
    for (int v = 0; v < BAND_VECTORS; v++) {
        for (int lane = 0; lane < LANES; lane++) {
            const float *from = heads[v * LANES + lane];
            for (int d = 0; d < size; d += LANES)
                store(queries + lane * size + d, load_padded(from, d, task->size) * task->scale);
        }
        if (in_fixed_point(task)) band->query_units[v] = pair_dimensions(queries, queries, size);
        for (int d = 0; d < depth; d += LANES) {
            vec square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) square[i] = load(queries + i * depth + d);
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++) band->queries[d + i][v] = square[i];
        }
        band->total[v] = splat(1);
    }
    memset(band->sums, 0, size * sizeof band->sums[0]);
}

static void finish_band(const struct task *task, const struct band *band, int first, int count) {
    for (int v = 0; v < divide_up(count, LANES); v++) {
        const int filled = min_int(LANES, count - v * LANES);
        const vec inverse = task->value_scale / band->total[v];
        float *heads[LANES];
        for (int i = 0; i < filled; i++)
            heads[i] = head_of(task, task->operation->out, first + v * LANES + i);
        for (int d = 0; d < task->size; d += LANES) {
            vec square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) square[i] = band->sums[d + i][v] * inverse;
            transpose(square);
            for (int i = 0; i < filled; i++) store_within(heads[i], d, task->size, square[i]);
        }
    }
}

/* Chunks end at the same positions for any task, so that the batch changes no query's bits. */
INLINE int end_of_chunk(int first, int context) {
    return min_int(round_up(first + 1, KEY_CHUNK), context);
}

void prefill(const struct task *task) {
    struct band *bands = task->space->bands;
    const int first_query = task->first_query, queries = task->queries;
    const int context = last_seen_by(task, first_query + queries - 1) + 1;
    for (int q = 0; q < queries; q += BAND)
        start_band(task, &bands[q / BAND], first_query + q, min_int(BAND, queries - q));
    const int start = first_seen(task, position_of(task, first_query));
    struct ahead ahead = {
        .slots_per_tile = divide_up(BAND_ROWS, divide_up(queries, BAND)),
        .slot_bytes = task->size * size_of(task->step->cache_dtype),
    };
    locate(task, start, end_of_chunk(start, context), 0, &ahead.chunk);
    for (int first = start; first < context; first = end_of_chunk(first, context)) {
        const int end = end_of_chunk(first, context);
        stage_chunk(task, &ahead.chunk);
        locate(task, end, end_of_chunk(end, context), 0, &ahead.chunk);
        ahead.fetched = 0;
        for (struct band *band = bands; band < bands + divide_up(queries, BAND); band++) {
            int seen = min_int(end, band->last_seen[BAND_VECTORS - 1][LANES - 1] + 1);
            if (seen <= first || end <= first_seen(task, band->positions[0][0])) continue;
            if (in_fixed_point(task)) update_band(task, band, first, seen - first, &ahead, 1);
            else update_band(task, band, first, seen - first, &ahead, 0);
        }
    }
    for (int q = 0; q < queries; q += BAND)
        finish_band(task, &bands[q / BAND], first_query + q, min_int(BAND, queries - q));
}
