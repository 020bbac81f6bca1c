/* Packs a quantised weight, multiplies rows by it, and writes the products and then the weight.
 *
 * It reads cases until its input ends. Each is a struct shape, the planes in order, and the rows.
 */
#include <stdio.h>
#include <stdlib.h>

#include "pool.h"
#include "project.h"
#include "quantised.h"

struct shape {
    struct format format;
    int32_t rows, outputs, inputs, row_bytes[PLANE_COUNT];
};

static void *read_bytes(size_t count) {
    void *bytes = count ? malloc(count) : NULL;
    if (count && fread(bytes, count, 1, stdin) != 1) exit(1);
    return bytes;
}

/* The inputs are whole strips, and the outputs whole panels. */
static void run(struct shape shape) {
    struct planes planes = {.outputs = shape.outputs};
    struct matrix matrix = {
        .panel_count = shape.outputs / PANEL, .padded_inputs = shape.inputs, .format = shape.format,
    };
    for (int i = 0; i < PLANE_COUNT; i++) {
        size_t row_bytes = shape.row_bytes[i];
        planes.each[i] = (struct plane){read_bytes(shape.outputs * row_bytes), row_bytes};
        matrix.panel_bytes += PANEL * row_bytes;
    }
    matrix.panels = malloc(matrix.panel_count * matrix.panel_bytes);
    pack_quantised(&matrix, &planes);

    size_t x_bytes = shape.rows * shape.inputs * sizeof(float);
    size_t out_bytes = shape.rows * shape.outputs * sizeof(float);
    struct buffer x = {read_bytes(x_bytes), shape.inputs, shape.inputs, 0};
    struct buffer out = {malloc(out_bytes), shape.outputs, shape.outputs, 0};
    struct project product = {&x, &out, .matrix = matrix};
    struct step step = {.staged = malloc(x_bytes)};
    project_quantised(&product, &step, shape.rows);
    fwrite(out.data, out_bytes, 1, stdout);
    for (int row = 0; row < shape.outputs; row++) {
        dequantise_row(&matrix, row, 1, shape.inputs, x.data);
        fwrite(x.data, sizeof(float), shape.inputs, stdout);
    }
}

int main(void) {
    pool_start(1);
    for (struct shape shape; fread(&shape, sizeof shape, 1, stdin);) run(shape);
}
