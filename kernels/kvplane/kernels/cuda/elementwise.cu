// Kernels for rows of any width, in 16 or 32 bits. Such rows need not be aligned, so a thread takes
// numbers that lie a block apart, and a warp's accesses are to neighbours.

// Some columns of one row. Only one of the pointers is given.
struct Stretch {
    Global<Half> halves;
    Global<float> floats;
    Index start;
    int width;

    INLINE float at(int column) const {
        return floats.given() ? floats.load(start + column) : widen(halves.load(start + column));
    }

    // The thread's part of a run of VECTOR numbers for each thread, with zeros past the end.
    INLINE Floats load(int run) const {
        Floats x = {};
        if (floats.given()) each(run, [&](int i, Index index) { x[i] = floats.load(index); });
        else each(run, [&](int i, Index index) { x[i] = widen(halves.load(index)); });
        return x;
    }

    INLINE void store(int run, Floats x) const {
        if (floats.given()) each(run, [&](int i, Index index) { floats.store(index, x[i]); });
        else each(run, [&](int i, Index index) { halves.store(index, Half(pack(x[i], 0))); });
    }

    INLINE int runs() const { return (width + blockDim.x * VECTOR - 1) / (blockDim.x * VECTOR); }

    // Every thread of the block must call this, once, and gets the whole sum.
    INLINE float sum_of_squares() const {
        float squares = 0;
        for (int run = 0; run < runs(); run++) {
            Floats x = load(run);
#pragma unroll
            for (int i = 0; i < VECTOR; i++) squares += x[i] * x[i];
        }
        squares = sum_over<WARP>(squares);
        if (blockDim.x == WARP) return squares;
        float(&by_warp)[WARP] = shared<float[WARP]>(shared_start());
        if (lane_id() == 0) by_warp[threadIdx.x / WARP] = squares;
        __syncthreads();  // every warp's squares are in
        return sum_over<WARP>(lane_id() * WARP < blockDim.x ? by_warp[lane_id()] : 0);
    }

    template <class Visit> INLINE void each(int run, Visit visit) const {
#pragma unroll
        for (int i = 0; i < VECTOR; i++) {
            const int column = (run * VECTOR + i) * blockDim.x + threadIdx.x;
            if (column < width) visit(i, start + column);
        }
    }
};

INLINE Stretch own_row(Global<Half> halves, Global<float> floats, int width) {
    return {halves, floats, Index(blockIdx.x) * width, width};
}

// out *= activation(gate). Grid: rows, runs of columns.
KERNEL(ROW_THREADS, 1) apply_gate(const ApplyingGate p) {
    const Stretch gate = own_row(p.gate_halves, p.gate_floats, p.gate_width);
    const Stretch out = own_row(p.out_halves, p.out_floats, p.width);
    Floats x = out.load(blockIdx.y), gates = gate.load(blockIdx.y);
    const float first = gate.at(0);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
        const float z = p.gate_width == 1 ? first : gates[i];
        if (p.activation == SIGMOID) x[i] = times_sigmoid(x[i], z);
        else x[i] *= silu_or_gelu(z, p.activation == GELU);
    }
    out.store(blockIdx.y, x);
}

// out *= factor, and with a cap out = cap * tanh(out / cap). Grid: rows, runs of columns.
KERNEL(ROW_THREADS, 1) scale_and_cap(const Scaling p) {
    const Stretch out = own_row(p.out_halves, p.out_floats, p.width);
    Floats x = out.load(blockIdx.y);
    const float factor = p.cap ? p.factor / p.cap : p.factor;
#pragma unroll
    for (int i = 0; i < VECTOR; i++) x[i] = p.cap ? p.cap * tanhf(x[i] * factor) : x[i] * factor;
    out.store(blockIdx.y, x);
}

// Grid: rows.
KERNEL(NORM_THREADS, 1) mean_square(const Squaring p) {
    const float squares = own_row(p.x_halves, p.x_floats, p.width).sum_of_squares();
    if (threadIdx.x == 0) p.out.store(blockIdx.x, squares / p.size);
}

// Normalises in place, by the row's `mean_squares` if those are given. Grid: rows, stretches.
KERNEL(NORM_THREADS, 1) normalise_stretches(const NormalisingStretches p) {
    const int column = blockIdx.y * p.size;
    const Stretch out = {p.out_halves, p.out_floats, Index(blockIdx.x) * p.width + column, p.size};
    const Stretch weight = {{}, p.weight, column, p.size};
    const float mean =
        p.mean_squares.given() ? p.mean_squares.load(blockIdx.x) : out.sum_of_squares() / p.size;
    const float factor = rsqrtf(mean + p.epsilon);
    for (int run = 0; run < out.runs(); run++) {
        Floats x = out.load(run), weights = weight.load(run);
#pragma unroll
        for (int i = 0; i < VECTOR; i++) x[i] *= factor * weights[i];
        out.store(run, x);
    }
}
