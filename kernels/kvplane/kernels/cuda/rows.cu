// The kernels between the matrix products. Each makes one pass over memory in 128-bit accesses.

// Grid: tokens, runs of columns.
KERNEL(ROW_THREADS, 1) embed(const Embedding p) {
    const int column = own_column();
    if (column >= p.width) return;
    const int id = p.token_ids.load(blockIdx.x);
    const int row = (id < 0 ? p.drawn.load(-1 - id) : id) - p.first_id;
    Floats x = {};
    if (0 <= row && row < p.rows) x = widened(p.table.load<Halves>(Index(row) * p.width + column));
#pragma unroll
    for (int i = 0; i < VECTOR; i++) x[i] *= p.scale;
    p.out.store(Index(blockIdx.x) * p.width + column, x);
}

// out = activation(gate) * up. Grid: rows, runs of columns.
KERNEL(ROW_THREADS, 1) activate(const Gating p) {
    const int column = own_column();
    if (column >= p.width) return;
    const Index row = Index(blockIdx.x) * p.width;
    Floats gate = widened(p.gate_up.load<Halves>(2 * row + column));
    Floats up = widened(p.gate_up.load<Halves>(2 * row + p.width + column));
#pragma unroll
    for (int i = 0; i < VECTOR; i++) up[i] *= silu_or_gelu(gate[i], p.gelu);
    p.out.store(row + column, narrowed(up));
}

// A thread's vectors of one row.
template <class Vector> struct RowPart {
    Vector vectors[NORM_VECTORS] = {};

    template <class Visit> INLINE void each(int width, Visit visit) {
#pragma unroll
        for (int i = 0; i < NORM_VECTORS; i++) {
            const int column = (i * blockDim.x + threadIdx.x) * VECTOR;
            if (column < width) visit(vectors[i], i, column);
        }
    }

    template <class T> INLINE void load(Global<T> row, int width) {
        if (!row.given()) return;
        each(width, [&](Vector &x, int, int column) { x = row.template load<Vector>(column); });
    }

    // Each call in a kernel has its own `turn`, and so its own shared memory.
    INLINE void normalise(const RowPart &weights, float epsilon, int width, int turn) {
        float squares = 0;
        each(width, [&](Floats &x, int, int) { squares += sum_of_squares(x); });
        squares = sum_over<WARP>(squares);
        float(&by_warp)[WARP] = shared<float[2][WARP]>(shared_start())[turn];
        if (lane_id() == 0) by_warp[threadIdx.x / WARP] = squares;
        __syncthreads();  // every warp's sum is in
        squares = sum_over<WARP>(lane_id() * WARP < blockDim.x ? by_warp[lane_id()] : 0);
        const float factor = rsqrtf(squares / width + epsilon);
        each(width, [&](Floats &x, int i, int) { x = scaled(x, factor, weights.vectors[i]); });
    }
};

// residual += addend, or its norm; then out = norm(residual). Either half may be left out.
// Grid: rows.
KERNEL(NORM_THREADS, 1) add_and_normalise(const Normalising p) {
    const Index row = Index(blockIdx.x) * p.width;
    // The loads come before any use of them: at batch 1 this kernel is all latency.
    RowPart<Floats> residual, weight, addend, addend_weight;
    RowPart<Halves> narrow_addend;
    weight.load(p.weight, p.width);
    residual.load(p.residual + row, p.width);
    if (p.addend.given()) {
        narrow_addend.load(p.addend + row, p.width);
        addend_weight.load(p.addend_weight, p.width);
        addend.each(p.width, [&](Floats &x, int i, int) { x = widened(narrow_addend.vectors[i]); });
        if (p.addend_weight.given()) addend.normalise(addend_weight, p.addend_epsilon, p.width, 0);
        residual.each(p.width, [&](Floats &x, int i, int column) {
#pragma unroll
            for (int j = 0; j < VECTOR; j++) x[j] += addend.vectors[i][j];
            p.residual.store(row + column, x);
        });
    }
    if (!p.out.given()) return;
    residual.normalise(weight, p.epsilon, p.width, 1);
    residual.each(p.width, [&](Floats &x, int, int column) {
        p.out.store(row + column, narrowed(x));
    });
}

// Either cache may be pinned host memory. A plane is one layer's keys or values.
// Grid: copies, planes.
KERNEL(ROW_THREADS, 1) copy_blocks(const Copying p) {
    constexpr int AT_ONCE = 4, STRIDE = ROW_THREADS * VECTOR;  // loads in flight, to fill the bus
    const Index from = Index(blockIdx.y) * p.source_blocks + p.copies.load(2 * blockIdx.x);
    const Index to = Index(blockIdx.y) * p.target_blocks + p.copies.load(2 * blockIdx.x + 1);
    const Global<Half> source = p.source + from * p.halves, target = p.target + to * p.halves;
    for (int first = threadIdx.x * VECTOR; first < p.halves; first += AT_ONCE * STRIDE) {
        Halves vectors[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i * STRIDE < p.halves) vectors[i] = source.load<Halves>(first + i * STRIDE);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i * STRIDE < p.halves) target.store(first + i * STRIDE, vectors[i]);
    }
}
