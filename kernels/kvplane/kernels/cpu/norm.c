/* RMS normalisation, where no product's staging does it on the way. */
#include <math.h>

#include "pool.h"
#include "step.h"

float inverse_rms(const float *row, int width, float epsilon) {
    vec squares = {0};
    for (int i = 0; i < width; i += LANES) {
        vec x = load_padded(row, i, width);
        squares += x * x;
    }
    return 1.0f / sqrtf(sum_lanes(squares) / width + epsilon);
}

void normalise(float *restrict row, int width, const struct norm *norm) {
    float scale = inverse_rms(row, width, norm->epsilon);
    for (int i = 0; i < width; i++) row[i] = row[i] * scale * norm->weight[i];
}

static void add_row(const void *argument, int row, int thread) {
    const struct operation *operation = ((const struct job *)argument)->operation;
    const float *x = row_of(operation->x, row), *weight = operation->norm.weight;
    float *restrict out = row_of(operation->out, row);
    int width = operation->x->width;
    if (!weight) {
        for (int i = 0; i < width; i++) out[i] += x[i];
        return;
    }
    float scale = inverse_rms(x, width, operation->norm.epsilon);
    for (int i = 0; i < width; i++) out[i] += x[i] * scale * weight[i];
}

void add(const struct job *job) {
    parallel_for(add_row, job, rows_in(job->step, job->operation->x));
}
