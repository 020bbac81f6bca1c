/* A mixture of experts, as ordinary products on rows that are sorted by expert.
 *
 * A *visit* is one token at one of its experts, and a *group* is up to a block of one expert's
 * visits. The groups are run in *waves*, so that the memory between the products does not grow with
 * the step. A token's experts are added in the order of their numbers, so its result depends
 * neither on the threads nor on the rows beside it.
 */
#include "pool.h"
#include "project.h"
#include "routing.h"

#define WAVE_ROWS 512 /* at least, and otherwise a block for each thread */
#define PANELS_PER_TASK 4
#define TOKENS_ROUTED_AT_ONCE 4

struct visit {
    int32_t token;
    float weight;
};

struct group {
    int32_t expert, first, rows; /* `first` counts from the first visit of the wave */
};

/* A thread's own copy of a group's inputs. Staging them on the way saves a barrier. */
struct desk {
    _Alignas(CACHE_LINE) const struct group *group; /* whose they are, or NULL */
    char *staged;
};

/* One of an expert's two products. */
struct stage {
    struct project product; /* with the first expert's matrix */
    const struct matrix *matrices;
    struct method method;
};

struct mixture {
    const struct experts *operation;
    const struct step *step;
    int tokens;
    int group_rows, wave_rows; /* at most */
    struct stage gate_up, down;
    struct choice *choices; /* by token */
    struct visit *visits;   /* by expert, and then by token */
    int32_t *ends;          /* of each expert's visits */
    struct group *groups;   /* of the present wave, like the next two */
    struct buffer inner, outputs;
    struct desk *desks;
};

struct wave {
    const struct mixture *mixture;
    const struct visit *visits;
    int rows, groups;
};

/* One stage of one wave. */
struct pass {
    const struct wave *wave;
    const struct stage *stage;
    int panels_per_task, tasks_per_group;
};

static struct stage stage_of(const struct matrix *matrices, struct project product) {
    product.matrix = matrices[0];
    int is_plain = matrices[0].format.code == PLAIN;
    return (struct stage){
        .product = product,
        .matrices = matrices,
        .method = is_plain ? plain_method(matrices) : quantised_method(matrices),
    };
}

INLINE size_t row_bytes(const struct method *method) {
    return method->slices * method->slice_bytes;
}

INLINE size_t block_bytes(const struct method *method) {
    return (method->block_rows + 1) * row_bytes(method);
}

/* Room that is handed out from front to back. Without a start, it is only measured. */
struct room {
    char *start;
    size_t used;
};

static void *take(struct room *room, size_t bytes) {
    void *taken = room->start ? room->start + room->used : NULL;
    room->used += bytes + -bytes % CACHE_LINE;
    return taken;
}

static struct buffer take_buffer(struct room *room, int rows, int width) {
    int stride = round_up(width, PANEL) + LANES; /* A power of two would crowd the cache's sets. */
    float *data = take(room, (size_t)rows * stride * sizeof(float));
    return (struct buffer){.data = data, .width = width, .stride = stride};
}

static void lay_out(struct mixture *mixture, struct room *room) {
    const struct experts *experts = mixture->operation;
    struct project gate_up = {
        .x = experts->x,
        .out = &mixture->inner,
        .norm = experts->norm,
        .activation = experts->activation,
    };
    struct project down = {.x = &mixture->inner, .out = &mixture->outputs};
    mixture->gate_up = stage_of(experts->gate_up, gate_up);
    mixture->down = stage_of(experts->down, down);
    const struct method *first = &mixture->gate_up.method, *second = &mixture->down.method;
    const int visits = mixture->tokens * experts->routing.chosen, threads = pool_size();
    mixture->group_rows = min_int(first->block_rows, second->block_rows);
    mixture->wave_rows = min_int(visits, max_int(WAVE_ROWS, threads * mixture->group_rows));

    mixture->choices = take(room, visits * sizeof(struct choice));
    mixture->visits = take(room, visits * sizeof(struct visit));
    mixture->ends = take(room, experts->count * sizeof(int32_t));
    mixture->groups = take(room, mixture->wave_rows * sizeof(struct group));
    mixture->inner = take_buffer(room, mixture->wave_rows, experts->inner_width);
    mixture->outputs = take_buffer(room, mixture->wave_rows, experts->out->width);
    mixture->desks = take(room, threads * sizeof(struct desk));
    size_t first_bytes = block_bytes(first), second_bytes = block_bytes(second);
    for (int thread = 0; thread < threads; thread++) {
        char *staged = take(room, first_bytes > second_bytes ? first_bytes : second_bytes);
        if (staged) mixture->desks[thread].staged = staged;
    }
}

size_t experts_workspace_bytes(const struct experts *operation, int tokens) {
    struct room room = {0};
    lay_out(&(struct mixture){.operation = operation, .tokens = tokens}, &room);
    return room.used;
}

INLINE struct place place_of_token(const struct mixture *mixture, int token) {
    const struct method *method = &mixture->gate_up.method;
    char *start = (char *)mixture->step->staged + token * row_bytes(method);
    return (struct place){.start = start, .apart = method->slice_bytes};
}

/* It also stages each token, after which `out` may be written even if it is `x`. */
static void route_task(const void *argument, int task, int thread) {
    const struct mixture *mixture = argument;
    const struct experts *experts = mixture->operation;
    const struct stage *gate_up = &mixture->gate_up;
    int end = min_int((task + 1) * TOKENS_ROUTED_AT_ONCE, mixture->tokens);
    for (int token = task * TOKENS_ROUTED_AT_ONCE; token < end; token++) {
        struct choice *choices = mixture->choices + token * experts->routing.chosen;
        route(experts, row_of(experts->logits, token), choices);
        gate_up->method.stage(&gate_up->product, token, place_of_token(mixture, token));
        if (!experts->accumulate)
            memset(row_of(experts->out, token), 0, experts->out->stride * sizeof(float));
    }
}

static void sort_by_expert(const struct mixture *mixture) {
    const struct experts *experts = mixture->operation;
    const int chosen = experts->routing.chosen;
    int32_t *next = memset(mixture->ends, 0, experts->count * sizeof(int32_t));
    for (int i = 0; i < mixture->tokens * chosen; i++) next[mixture->choices[i].expert]++;
    for (int expert = 0, before = 0; expert < experts->count; expert++) {
        int count = next[expert];
        next[expert] = before;
        before += count;
    }
    for (int token = 0; token < mixture->tokens; token++) {
        for (int i = 0; i < chosen; i++) {
            struct choice choice = mixture->choices[token * chosen + i];
            mixture->visits[next[choice.expert]++] = (struct visit){token, choice.weight};
        }
    }
}

/* In words, which is faster than a call for each slice. */
static void copy_row(const struct method *method, struct place from, struct place to) {
    const size_t bytes = method->slice_bytes, word = 16;
    for (int slice = 0; slice < method->slices; slice++) {
        const char *source = from.start + slice * from.apart;
        char *target = to.start + slice * to.apart;
        ROLLED for (size_t at = 0; at + word < bytes; at += word)
            memcpy(target + at, source + at, word);
        memcpy(target + bytes - word, source + bytes - word, word);
    }
}

static void stage_group(const struct pass *pass, struct block block) {
    const struct mixture *mixture = pass->wave->mixture;
    const struct stage *stage = pass->stage;
    for (int i = 0; i < block.rows; i++) {
        struct place place = stage->method.place_in(&stage->product.matrix, block, i);
        if (stage == &mixture->gate_up) {
            int token = pass->wave->visits[block.first + i].token;
            copy_row(&stage->method, place_of_token(mixture, token), place);
        } else {
            stage->method.stage(&stage->product, block.first + i, place);
        }
    }
}

static void multiply_task(const void *argument, int task, int thread) {
    const struct pass *pass = argument;
    const struct mixture *mixture = pass->wave->mixture;
    const struct group *group = &mixture->groups[task / pass->tasks_per_group];
    struct desk *desk = &mixture->desks[thread];
    struct block block = {.staged = desk->staged, .first = group->first, .rows = group->rows};
    if (desk->group != group) stage_group(pass, block);
    desk->group = group;

    struct project product = pass->stage->product;
    product.matrix = pass->stage->matrices[group->expert];
    int panel = task % pass->tasks_per_group * pass->panels_per_task;
    int panels = min_int(pass->panels_per_task, product.matrix.panel_count - panel);
    pass->stage->method.multiply(&product, block, panel, panels);
}

static void multiply_wave(const struct wave *wave, const struct stage *stage) {
    const int panel_count = stage->product.matrix.panel_count;
    int panels = panels_per_task(PANELS_PER_TASK, wave->groups * panel_count, pool_size());
    struct pass pass = {
        .wave = wave,
        .stage = stage,
        .panels_per_task = panels,
        .tasks_per_group = divide_up(panel_count, panels),
    };
    for (int thread = 0; thread < pool_size(); thread++) wave->mixture->desks[thread].group = NULL;
    parallel_for(multiply_task, &pass, wave->groups * pass.tasks_per_group);
}

INLINE int adding_tasks(const struct mixture *mixture) {
    return min_int(mixture->tokens, pool_size());
}

/* Each task has tokens of its own, so no two write to one row. */
static void add_task(const void *argument, int task, int thread) {
    const struct wave *wave = argument;
    const struct mixture *mixture = wave->mixture;
    const struct buffer *out = mixture->operation->out;
    const int tasks = adding_tasks(mixture), width = out->width;
    for (int row = 0; row < wave->rows; row++) {
        struct visit visit = wave->visits[row];
        if (visit.token % tasks != task) continue;
        const float *from = row_of(&mixture->outputs, row);
        float *to = row_of(out, visit.token);
        for (int i = 0; i < width; i += LANES)
            store(to + i, multiply_add(load(from + i), splat(visit.weight), load(to + i)));
    }
}

/* Runs the wave, and begins the next. */
static void run_wave(struct wave *wave) {
    const struct mixture *mixture = wave->mixture;
    multiply_wave(wave, &mixture->gate_up);
    multiply_wave(wave, &mixture->down);
    parallel_for(add_task, wave, adding_tasks(mixture));
    *wave = (struct wave){.mixture = mixture, .visits = wave->visits + wave->rows};
}

/* An expert's groups are about equal, and but for the last are whole tiles. */
static int next_group_rows(const struct mixture *mixture, int left) {
    int even = divide_up(left, divide_up(left, mixture->group_rows));
    int unit = mixture->gate_up.method.rows_at_once;
    return min_int(round_up(even, unit), min_int(left, mixture->group_rows));
}

void mix_experts(const struct experts *operation, const struct step *step) {
    struct mixture mixture = {
        .operation = operation, .step = step, .tokens = rows_in(step, operation->x),
    };
    if (mixture.tokens == 0) return;
    lay_out(&mixture, &(struct room){.start = step->experts_workspace});
    parallel_for(route_task, &mixture, divide_up(mixture.tokens, TOKENS_ROUTED_AT_ONCE));
    sort_by_expert(&mixture);

    struct wave wave = {.mixture = &mixture, .visits = mixture.visits};
    for (int expert = 0, done = 0; expert < operation->count; expert++) {
        while (done < mixture.ends[expert]) {
            int rows = next_group_rows(&mixture, mixture.ends[expert] - done);
            if (wave.rows + rows > mixture.wave_rows) run_wave(&wave);
            mixture.groups[wave.groups++] = (struct group){expert, wave.rows, rows};
            wave.rows += rows;
            done += rows;
        }
    }
    run_wave(&wave);
}
