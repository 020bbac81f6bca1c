// What the kernels of a recurrent layer share: a row's work, and where its state lies in the pool.

constexpr int QUAD = 4;  // floats in a 128-bit access

struct alignas(16) Quad {
    float values[QUAD];
    INLINE float &operator[](int i) { return values[i]; }
};

struct RowWork {
    int first;   // token
    int source;  // the table of the state that the row resumes, or -1 if it starts from zeros
    int first_stop, end_stop;  // places in `tables`, and equal in padding
};

// The state after the token before `end` goes to `table`. A row's last stop has its own table.
struct Stop {
    int end, table;
};

constexpr int STOP_WORDS = sizeof(Stop) / sizeof(int);

// Where in the pool one of the layer's lines starts.
INLINE Index line_start(const Recurring &p, int table, int own_line) {
    const unsigned line = p.first_line + own_line, page = line / p.page_lines;
    const unsigned entry = page / p.planes, plane = page - entry * p.planes;
    const Index place = Index(plane) * p.blocks + p.tables.load(table + entry);
    return place * p.page_floats + (line - page * p.page_lines) * VALUE_SIZE;
}

INLINE int key_channels(const Recurring &p) { return p.key_heads * KEY_SIZE; }

INLINE int channels(const Recurring &p) { return 2 * key_channels(p) + p.value_heads * VALUE_SIZE; }

// What `convolve` leaves for `scan`: queries, keys and values, then a Quad for each value head.
INLINE Global<float> prepared(const Recurring &p, int token) {
    return p.prepared + Index(token) * (channels(p) + p.value_heads * QUAD);
}

constexpr int DECAY = 0, STRENGTH = 1;  // in a value head's Quad
