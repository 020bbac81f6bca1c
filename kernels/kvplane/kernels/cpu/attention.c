/* Causal attention over the paged cache, a chunk of keys at a time, with a running softmax.
 *
 * A task serves queries of one row that share a KV head. It widens each chunk once for all of
 * them, which also hides the block size and the dtype from the arithmetic. Scores are in base 2.
 * A paired prefill sums over two dimensions at a time for scores, and two keys for the output.
 */
#include <float.h>
#include <math.h>

#include "pool.h"
#include "step.h"

#define KEY_CHUNK 64
#define HEAD_PADDING 16

/* A prefill puts one query in each lane, so its softmax needs no sums across lanes. */
#define BAND_VECTORS 3
#define BAND (BAND_VECTORS * LANES)
#define BAND_ROWS (REGISTERS == 32 ? 8 : 4)
#define TASK_QUERIES 192

/* A decode has too few queries for that, and spreads each head over the lanes. */
#define DECODE_HEADS 8
#define DECODE_KEYS (KEY_CHUNK / 2)

struct band {
    vec queries[MAX_HEAD_SIZE][BAND_VECTORS], sums[MAX_HEAD_SIZE][BAND_VECTORS];
    vec peak[BAND_VECTORS], total[BAND_VECTORS];
    ivec positions[BAND_VECTORS];
};

struct decoding_head {
    vec query[MAX_HEAD_SIZE / LANES], sums[MAX_HEAD_SIZE / LANES], total;
    float peak;
};

struct workspace {
    _Alignas(CACHE_LINE) float keys[KEY_CHUNK * MAX_HEAD_SIZE];
    float values[KEY_CHUNK * MAX_HEAD_SIZE];
    struct band bands[TASK_QUERIES / BAND];
    struct decoding_head heads[DECODE_HEADS];
};

size_t attention_workspace_bytes(void) { return sizeof(struct workspace); }

/* A row's queries for one KV head are numbered by token, then by head within the group. */
struct task {
    const struct job *job;
    struct workspace *space;
    const int32_t *block_table;
    int first_token, kv_head, group, size, padded_size;
    int first_query, queries, window;
    float scale, value_scale;
};

/* The common head sizes get code of their own, with the size as a constant. */
#define WITH_HEAD_SIZE(task, update, ...)                                   \
    ((task)->padded_size == 64    ? update((task)->space, __VA_ARGS__, 64)  \
     : (task)->padded_size == 128 ? update((task)->space, __VA_ARGS__, 128) \
     : (task)->padded_size == 256 ? update((task)->space, __VA_ARGS__, 256) \
                                  : update((task)->space, __VA_ARGS__, (task)->padded_size))

INLINE int position_of(const struct task *task, int query) {
    return task->job->step->positions[task->first_token + query / task->group];
}

INLINE int first_seen(const struct task *task, int position) {
    return max_int(0, position - task->window + 1);
}

INLINE float *head_of(const struct task *task, const struct buffer *buffer, int query) {
    int head = task->kv_head * task->group + query % task->group;
    return row_of(buffer, task->first_token + query / task->group) + head * task->size;
}

INLINE void widen_slots(enum dtype dtype, float *to, const char *from, int slots, int size) {
    int padded = round_up(size, HEAD_PADDING);
    if (size == padded) {
        for (int i = 0; i < slots * size; i += LANES)
            store(to + i, load_as(dtype, from + i * size_of(dtype)));
        return;
    }
    for (int slot = 0; slot < slots; slot++) {
        for (int i = 0; i < padded; i += LANES) {
            int count = max_int(0, min_int(LANES, size - i));
            const char *source = from + (slot * size + i) * size_of(dtype);
            store(to + slot * padded + i, load_some_as(dtype, source, count));
        }
    }
}

/* The slots that follow one another in memory from a position on, and before `end`. */
INLINE int run_at(const struct task *task, int values, int at, int end, const char **run) {
    int block_size = task->job->step->block_size, slot = at % block_size;
    int block = task->block_table[at / block_size * task->job->step->groups];
    *run = cached(task->job, values, block, task->kv_head, slot);
    return min_int(block_size - slot, end - at);
}

static void widen_chunk(const struct task *task, int values, int first, int end) {
    float *to = values ? task->space->values : task->space->keys;
    for (int at = first, slots; at < end; at += slots, to += slots * task->padded_size) {
        const char *run;
        slots = run_at(task, values, at, end, &run);
        switch ((enum dtype)task->job->step->cache_dtype) {
        case FLOAT32: widen_slots(FLOAT32, to, run, slots, task->size); break;
        case BFLOAT16: widen_slots(BFLOAT16, to, run, slots, task->size); break;
        case FLOAT16: widen_slots(FLOAT16, to, run, slots, task->size); break;
        case FLOAT8: widen_slots(FLOAT8, to, run, slots, task->size); break;
        }
    }
}

/* Blocks are scattered, so the hardware cannot guess the next one. */
static void prefetch_chunk(const struct task *task, int values, int first, int end) {
    size_t slot_bytes = task->size * size_of(task->job->step->cache_dtype);
    for (int at = first, slots; at < end; at += slots) {
        const char *run;
        slots = run_at(task, values, at, end, &run);
        for (size_t i = 0; i < slots * slot_bytes; i += CACHE_LINE) __builtin_prefetch(run + i);
        __asm__ volatile(""); /* or the compiler drops the function as having no effect */
    }
}

/* Turns widened keys into pairs of dimensions, and widened values into pairs of keys. */
static void pair_chunk(struct workspace *space, int keys, int size) {
    for (int i = 0; i < keys * size; i += LANES)
        store_as(BFLOAT16, (uint16_t *)space->keys + i, load(space->keys + i));
    for (int k = 0; k < keys; k += 2) {
        for (int d = 0; d < size; d += LANES) {
            const float *first = space->values + k * size + d;
            vec second = k + 1 < keys ? load(first + size) : splat(0);
            store(space->values + k / 2 * size + d, pair_up(load(first), second));
        }
    }
}

/* out[r] = out[r] * keep + the sum over i of scalars[r * row_step + i * depth_step] * vectors[i].
 * Without `keep`, out starts from zero. */
INLINE void multiply_band(vec out[][BAND_VECTORS], const vec *keep, const float *scalars,
                          int row_step, int depth_step, vec vectors[][BAND_VECTORS], int depth,
                          int paired) {
    vec sums[BAND_ROWS][BAND_VECTORS];
    UNROLL for (int r = 0; r < BAND_ROWS; r++)
        UNROLL for (int v = 0; v < BAND_VECTORS; v++)
            sums[r][v] = keep ? out[r][v] * keep[v] : splat(0);
    for (int i = 0; i < depth; i++, scalars += depth_step) {
        vec loaded[BAND_VECTORS];
        UNROLL for (int v = 0; v < BAND_VECTORS; v++) loaded[v] = in_register(vectors[i][v]);
        UNROLL for (int r = 0; r < BAND_ROWS; r++)
            UNROLL for (int v = 0; v < BAND_VECTORS; v++)
                sums[r][v] = add_product(paired, sums[r][v], loaded[v], scalars + r * row_step);
    }
    UNROLL for (int r = 0; r < BAND_ROWS; r++)
        UNROLL for (int v = 0; v < BAND_VECTORS; v++) out[r][v] = sums[r][v];
}

INLINE void update_band(const struct workspace *space, struct band *band, int first_key, int keys,
                        int window, int paired, int size) {
    const int words = size >> paired;
    vec scores[KEY_CHUNK][BAND_VECTORS], peak[BAND_VECTORS], keep[BAND_VECTORS];
    for (int k = 0; k < keys; k += BAND_ROWS)
        multiply_band(scores + k, NULL, space->keys + k * words, words, 1, band->queries, words,
                      paired);

    const vec hidden = splat(-INFINITY);
    for (int k = max_int(0, band->positions[0][0] + 1 - first_key); k < keys; k++)
        UNROLL for (int v = 0; v < BAND_VECTORS; v++)
            scores[k][v] = choose(band->positions[v] < first_key + k, hidden, scores[k][v]);
    int last_hidden = band->positions[BAND_VECTORS - 1][LANES - 1] - window;
    for (int k = 0; k < keys && first_key + k <= last_hidden; k++)
        UNROLL for (int v = 0; v < BAND_VECTORS; v++) {
            ivec behind = band->positions[v] - window >= first_key + k;
            scores[k][v] = choose(behind, hidden, scores[k][v]);
        }

    UNROLL for (int v = 0; v < BAND_VECTORS; v++) peak[v] = band->peak[v];
    for (int k = 0; k < keys; k++)
        UNROLL for (int v = 0; v < BAND_VECTORS; v++) peak[v] = larger(scores[k][v], peak[v]);
    for (int v = 0; v < BAND_VECTORS; v++) {
        vec total = {0};
        for (int k = 0; k < keys; k++) total += scores[k][v] = power_of_two(scores[k][v] - peak[v]);
        keep[v] = power_of_two(band->peak[v] - peak[v]);
        band->total[v] = band->total[v] * keep[v] + total;
        band->peak[v] = peak[v];
    }

    for (int k = 0; paired && k < keys; k += 2)
        UNROLL for (int v = 0; v < BAND_VECTORS; v++)
            scores[k / 2][v] = pair_up(scores[k][v], k + 1 < keys ? scores[k + 1][v] : splat(0));
    const int depth = (keys + paired) >> paired;
    for (int d = 0; d < size; d += BAND_ROWS)
        multiply_band(band->sums + d, keep, space->values + d, 1, size, scores, depth, paired);
}

/* Lanes past the last query repeat it. */
static void start_band(const struct task *task, struct band *band, int first, int count) {
    memset(band->queries, 0, task->padded_size * sizeof band->queries[0]);
    memset(band->sums, 0, task->padded_size * sizeof band->sums[0]);
    for (int lane = 0; lane < BAND; lane++) {
        int query = first + min_int(lane, count - 1);
        const float *from = head_of(task, task->job->operation->x, query);
        for (int d = 0; d < task->size; d++)
            band->queries[d][lane / LANES][lane % LANES] = from[d] * task->scale;
        band->positions[lane / LANES][lane % LANES] = position_of(task, query);
    }
    for (int d = 0; in_pairs(task->job->step->cache_dtype) && d < task->padded_size; d += 2)
        for (int v = 0; v < BAND_VECTORS; v++)
            band->queries[d / 2][v] = pair_up(band->queries[d][v], band->queries[d + 1][v]);
    for (int v = 0; v < BAND_VECTORS; v++) {
        band->peak[v] = splat(-FLT_MAX); /* finite, as a window may hide all of a lane's chunk */
        band->total[v] = splat(0);
    }
}

static void finish_band(const struct task *task, const struct band *band, int first, int count) {
    for (int lane = 0; lane < count; lane++) {
        float *to = head_of(task, task->job->operation->out, first + lane);
        float inverse = task->value_scale / band->total[lane / LANES][lane % LANES];
        for (int d = 0; d < task->size; d++)
            to[d] = band->sums[d][lane / LANES][lane % LANES] * inverse;
    }
}

static void prefill(const struct task *task) {
    struct band *bands = task->space->bands;
    const int paired = in_pairs(task->job->step->cache_dtype);
    int first_query = task->first_query, queries = task->queries;
    int context = position_of(task, first_query + queries - 1) + 1;
    for (int q = 0; q < queries; q += BAND)
        start_band(task, &bands[q / BAND], first_query + q, min_int(BAND, queries - q));
    int start = first_seen(task, position_of(task, first_query));
    for (int first = start; first < context; first += KEY_CHUNK) {
        int end = min_int(first + KEY_CHUNK, context);
        for (int values = 0; values < 2; values++) widen_chunk(task, values, first, end);
        if (paired) pair_chunk(task->space, end - first, task->padded_size);
        for (struct band *band = bands; band < bands + divide_up(queries, BAND); band++) {
            int seen = min_int(end, band->positions[BAND_VECTORS - 1][LANES - 1] + 1);
            if (seen <= first || end <= first_seen(task, band->positions[0][0])) continue;
            if (paired) WITH_HEAD_SIZE(task, update_band, band, first, seen - first, task->window, 1);
            else WITH_HEAD_SIZE(task, update_band, band, first, seen - first, task->window, 0);
        }
    }
    for (int q = 0; q < queries; q += BAND)
        finish_band(task, &bands[q / BAND], first_query + q, min_int(BAND, queries - q));
}

INLINE void update_head(const struct workspace *space, struct decoding_head *head, int keys,
                        int size) {
    float scores[DECODE_KEYS], peak = head->peak;
    for (int k = 0; k < keys; k++) {
        vec products = {0};
        UNROLL for (int d = 0; d < size; d += LANES)
            products += head->query[d / LANES] * load(space->keys + k * size + d);
        scores[k] = sum_lanes(products);
        peak = scores[k] > peak ? scores[k] : peak;
    }
    for (int k = keys; k < DECODE_KEYS; k++) scores[k] = -INFINITY;

    vec keep = power_of_two(splat(head->peak - peak));
    head->peak = peak;
    head->total *= keep;
    for (int k = 0; k < DECODE_KEYS; k += LANES) {
        vec weights = power_of_two(load(scores + k) - peak);
        store(scores + k, weights);
        head->total += weights;
    }

    const int common = size == 64 || size == 128 || size == 256;
    const int vectors = (common ? min_int(64, 8 * LANES) : HEAD_PADDING) / LANES;
    for (int d = 0; d < size / LANES; d += vectors) {
        vec sums[8];
        UNROLL for (int v = 0; v < vectors; v++) sums[v] = head->sums[d + v] * keep;
        for (int k = 0; k < keys; k++)
            UNROLL for (int v = 0; v < vectors; v++)
                sums[v] += load(space->values + k * size + (d + v) * LANES) * scores[k];
        UNROLL for (int v = 0; v < vectors; v++) head->sums[d + v] = sums[v];
    }
}

static void decode(const struct task *task) {
    struct workspace *space = task->space;
    int context = position_of(task, 0) + 1, size = task->padded_size;
    int start = first_seen(task, context - 1);
    for (int values = 0; values < 2; values++)
        prefetch_chunk(task, values, start, min_int(start + DECODE_KEYS, context));
    for (int q = 0; q < task->queries; q++) {
        struct decoding_head *head = &space->heads[q];
        const float *query = head_of(task, task->job->operation->x, task->first_query + q);
        memset(head->query, 0, size * sizeof(float));
        memcpy(head->query, query, task->size * sizeof(float));
        for (int v = 0; v < size / LANES; v++) {
            head->query[v] *= task->scale;
            head->sums[v] = splat(0);
        }
        head->peak = -INFINITY;
        head->total = splat(0);
    }
    for (int first = start; first < context; first += DECODE_KEYS) {
        int end = min_int(first + DECODE_KEYS, context);
        int ahead = min_int(DECODE_KEYS, context - end);
        for (int values = 0; values < 2; values++) widen_chunk(task, values, first, end);
        for (int q = 0; q < task->queries; q++) {
            /* A part of the next chunk before each head, so that fetching overlaps arithmetic. */
            int from = end + ahead * q / task->queries, to = end + ahead * (q + 1) / task->queries;
            for (int values = 0; values < 2; values++) prefetch_chunk(task, values, from, to);
            WITH_HEAD_SIZE(task, update_head, &space->heads[q], end - first);
        }
    }
    for (int q = 0; q < task->queries; q++) {
        struct decoding_head *head = &space->heads[q];
        float *out = head_of(task, task->job->operation->out, task->first_query + q);
        float inverse = task->value_scale / sum_lanes(head->total);
        for (int v = 0; v < size / LANES; v++) head->sums[v] *= inverse;
        memcpy(out, head->sums, task->size * sizeof(float));
    }
}

INLINE int tokens_in(const struct step *step, int row) {
    return step->row_offsets[row + 1] - step->row_offsets[row];
}

static int queries_per_task(const struct job *job, int row) {
    const struct step *step = job->step;
    int kv_heads = job->operation->heads.kv;
    int group = job->operation->heads.query / kv_heads;
    /* Tasks shrink until every thread has one. */
    int parts = divide_up(pool_size(), step->rows * kv_heads);
    int queries = divide_up(tokens_in(step, row) * group, parts);
    if (tokens_in(step, row) == 1) return min_int(queries, DECODE_HEADS);
    return min_int(round_up(queries, BAND), TASK_QUERIES);
}

static int row_of_task(const struct step *step, int index) {
    int low = 0, high = step->rows;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (step->task_offsets[middle] <= index) low = middle;
        else high = middle;
    }
    return low;
}

static void attend_some(const void *argument, int index, int thread) {
    const struct job *job = argument;
    const struct step *step = job->step;
    const struct heads heads = job->operation->heads;
    int row = row_of_task(step, index), within_row = index - step->task_offsets[row];
    int group = heads.query / heads.kv, queries = tokens_in(step, row) * group;
    int per_task = queries_per_task(job, row), parts = divide_up(queries, per_task);
    /* Later queries see more keys. They go first, so that the last tasks are short. */
    int first_query = (parts - 1 - within_row % parts) * per_task;
    struct task task = {
        .job = job,
        .space = (struct workspace *)step->workspaces + thread,
        .block_table = step->block_tables + step->table_offsets[row] + job->operation->group,
        .first_token = step->row_offsets[row],
        .kv_head = within_row / parts,
        .group = group,
        .size = heads.size,
        .padded_size = round_up(heads.size, HEAD_PADDING),
        .first_query = first_query,
        .queries = min_int(per_task, queries - first_query),
        .window = job->operation->window ? job->operation->window : INT32_MAX,
        .scale = LOG2_E * job->operation->scale * job->operation->cache_scales[0],
        .value_scale = job->operation->cache_scales[1],
    };
    if (tokens_in(step, row) == 1) decode(&task);
    else prefill(&task);
}

void attend(const struct job *job) {
    const struct step *step = job->step;
    const struct heads heads = job->operation->heads;
    step->task_offsets[0] = 0;
    for (int row = 0; row < step->rows; row++) {
        int queries = tokens_in(step, row) * (heads.query / heads.kv);
        int tasks = heads.kv * divide_up(queries, queries_per_task(job, row));
        step->task_offsets[row + 1] = step->task_offsets[row] + tasks;
    }
    parallel_for(attend_some, job, step->task_offsets[step->rows]);
}
