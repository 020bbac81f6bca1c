/* Operations that take each row by itself. Some run on into its padding, which nothing reads. */
#include <math.h>

#include "operations.h"
#include "pool.h"

float inverse_rms(const float *row, int width, float epsilon) {
    return 1.0f / sqrtf(dot(row, row, width) / width + epsilon);
}

INLINE void weigh(float *restrict row, int width, float factor, const float *weight) {
    for (int i = 0; i < width; i++) row[i] = row[i] * factor * weight[i];
}

void apply_norm(float *row, int width, const struct norm *norm) {
    if (norm->weight) weigh(row, width, inverse_rms(row, width, norm->epsilon), norm->weight);
}

static void add_row(const void *argument, int row, int thread) {
    const struct add *operation = argument;
    const float *x = row_of(operation->x, row), *weight = operation->norm.weight;
    float *restrict out = row_of(operation->out, row);
    int width = operation->x->width;
    if (!weight) {
        for (int i = 0; i < width; i++) out[i] += x[i];
        return;
    }
    float factor = inverse_rms(x, width, operation->norm.epsilon);
    for (int i = 0; i < width; i++) out[i] += x[i] * factor * weight[i];
}

void add(const struct add *operation, const struct step *step) {
    parallel_for(add_row, operation, rows_in(step, operation->out));
}

INLINE vec activate(vec x, enum activation activation) {
    return activation == SIGMOID ? sigmoid(x) : activation == GELU ? gelu(x) : silu(x);
}

static void gate_row(const void *argument, int row, int thread) {
    const struct gate *operation = argument;
    const float *gates = row_of(operation->gate, row);
    float *out = row_of(operation->out, row);
    for (int i = 0; i < operation->out->width; i += LANES) {
        vec x = operation->gate->width == 1 ? splat(*gates) : load(gates + i);
        store(out + i, load(out + i) * activate(x, operation->activation));
    }
}

void gate(const struct gate *operation, const struct step *step) {
    parallel_for(gate_row, operation, rows_in(step, operation->out));
}

static void scale_row(const void *argument, int row, int thread) {
    const struct scale *operation = argument;
    const float factor = operation->factor, cap = operation->cap;
    float *out = row_of(operation->out, row);
    for (int i = 0; i < operation->out->width; i += LANES) {
        vec x = load(out + i) * factor;
        store(out + i, cap ? cap * hyperbolic_tangent(x / cap) : x);
    }
}

void scale(const struct scale *operation, const struct step *step) {
    parallel_for(scale_row, operation, rows_in(step, operation->out));
}

static void mean_square_of_row(const void *argument, int row, int thread) {
    const struct mean_square *operation = argument;
    const float *x = row_of(operation->x, row);
    *row_of(operation->out, row) = dot(x, x, operation->x->width) / operation->size;
}

void mean_square(const struct mean_square *operation, const struct step *step) {
    parallel_for(mean_square_of_row, operation, rows_in(step, operation->out));
}

static void normalise_row(const void *argument, int row, int thread) {
    const struct normalise *operation = argument;
    const int size = operation->size;
    float *out = row_of(operation->out, row);
    for (int first = 0; first < operation->out->width; first += size) {
        float mean = operation->mean_square ? *row_of(operation->mean_square, row)
                                            : dot(out + first, out + first, size) / size;
        float factor = 1.0f / sqrtf(mean + operation->norm.epsilon);
        weigh(out + first, size, factor, operation->norm.weight + first);
    }
}

void normalise(const struct normalise *operation, const struct step *step) {
    parallel_for(normalise_row, operation, rows_in(step, operation->out));
}

void keep_sampled(const struct keep_sampled *operation, const struct step *step) {
    const struct buffer *x = operation->x, *out = operation->out;
    for (int i = 0; i < step->samples; i++)
        memcpy(row_of(out, i), row_of(x, step->sampled[i]), x->width * sizeof(float));
}
